//! Readable names for mangled symbols.

use cpp_demangle::{DemangleOptions, Symbol};

/// The whole signature: `bin_particles(Domain const*)`. A symbol that is not mangled stays as it is.
pub fn full_name(symbol: &str) -> String {
    demangle(symbol, &DemangleOptions::new()).unwrap_or_else(|| symbol.to_owned())
}

/// The name with its namespaces, and without return type, template arguments or parameters.
pub fn short_name(symbol: &str) -> String {
    match demangle(symbol, &DemangleOptions::new().no_params().no_return_type()) {
        Some(name) => without_arguments(&name),
        None => symbol.to_owned(),
    }
}

/// The symbol of the function that declares the static variable with this symbol and name.
pub(super) fn function_around(symbol: &str, name: &str) -> Option<String> {
    let (function, _) = symbol.strip_prefix("_ZZ")?.rsplit_once(&format!("E{}{name}", name.len()))?;
    Some(format!("_Z{function}"))
}

/// nvcc gives some types a mangled name.
pub(super) fn type_name(name: &str) -> String {
    if name.is_empty() { "{...}".to_owned() } else { full_name(name) }
}

fn demangle(symbol: &str, options: &DemangleOptions) -> Option<String> {
    // ptxas calls a kernel's private copy of a function `$KERNEL$FUNCTION`, and numbers its clones.
    let mangled = symbol.rsplit('$').find(|part| part.starts_with("_Z"))?;
    let name = Symbol::new(mangled).ok()?.demangle_with_options(options).ok()?;
    // nvcc puts functions with internal linkage in a namespace that is named after the file.
    match name.split_once("_INTERNAL_").and_then(|(head, rest)| Some((head, rest.split_once("::")?.1))) {
        Some((head, rest)) => Some(format!("{head}{rest}")),
        None => Some(name),
    }
}

/// Drops `<…>` everywhere, and the `(…)` of enclosing functions and lambdas.
fn without_arguments(name: &str) -> String {
    const ANONYMOUS: &str = "(anonymous namespace)";
    let (mut kept, mut depth, mut rest) = (String::new(), 0usize, name);
    while let Some(next) = rest.chars().next() {
        let mut taken = next.len_utf8();
        if depth == 0 && rest.starts_with(ANONYMOUS) {
            taken = ANONYMOUS.len();
            kept.push_str(ANONYMOUS);
        } else if depth == 0 && kept.ends_with("operator") && "<>(-".contains(next) {
            let operators = ["<<=", ">>=", "<=>", "->*", "<<", ">>", "<=", ">=", "->", "()"];
            taken = operators.iter().find(|operator| rest.starts_with(**operator)).map_or(1, |op| op.len());
            kept.push_str(&rest[..taken]);
        } else if "<(".contains(next) {
            depth += 1;
        } else if ">)".contains(next) {
            depth = depth.saturating_sub(1);
        } else if depth == 0 {
            kept.push(next);
        }
        rest = &rest[taken..];
    }
    kept.replace(" const::", "::").trim_end_matches(" const").trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_keep_namespaces_only() {
        for (symbol, name) in [
            ("_Z13bin_particlesPK6Domain", "bin_particles"),
            ("ampere_sgemm_128x64_nn", "ampere_sgemm_128x64_nn"),
            ("i", "i"),
            ("_ZN2at6native6kernelILi4ESt4pairIifEEEviT0_", "at::native::kernel"),
            ("_ZN12_GLOBAL__N_14stepEv", "(anonymous namespace)::step"),
            ("_ZNK3VecIfEclEi", "Vec::operator()"),
            ("_ZNK3VecIfEltERKS0_", "Vec::operator<"),
            ("_ZZ4mainENKUliE_clEi", "main::{lambda#1}::operator()"),
            ("_ZN34_INTERNAL_1a2b3c4d_4_a_cu_5e6f7a8b9atomicAddEPjj", "atomicAdd"),
            ("$_Z4scanPf$_Z6helperf", "helper"),
        ] {
            assert_eq!(short_name(symbol), name);
        }
    }

    #[test]
    fn full_names_have_parameters() {
        assert_eq!(full_name("_Z13bin_particlesPK6Domain"), "bin_particles(Domain const*)");
        assert_eq!(full_name("_Zbroken"), "_Zbroken");
    }
}
