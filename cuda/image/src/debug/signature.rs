//! A function's parameters, as its name gives them.

/// The types between the last parentheses of a demangled name.
pub fn parameter_types(signature: &str) -> Vec<String> {
    let (mut types, mut depth, mut end) = (Vec::new(), 0, signature.len().saturating_sub(1));
    for (at, sign) in signature.char_indices().rev().take_while(|_| signature.ends_with(')')) {
        depth += i32::from(")>]}".contains(sign)) - i32::from("(<[{".contains(sign));
        if depth == 0 || depth == 1 && sign == ',' {
            types.insert(0, signature[at + 1..end].trim().to_owned());
            end = at;
        }
        if depth == 0 {
            break;
        }
    }
    types
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_are_split_outside_brackets_only() {
        let signature = "void k<f(int, int)>(float const*, Pair<int, 2>, main::{lambda(int, int)#1})";
        assert_eq!(
            parameter_types(signature),
            ["float const*", "Pair<int, 2>", "main::{lambda(int, int)#1}"]
        );
        assert!(parameter_types("ampere_sgemm").is_empty());
    }
}
