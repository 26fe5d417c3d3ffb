//! Finds the constants, enumerators and template parameters that a source file declares under one name.
//!
//! nvcc leaves these out of its debug information, so only the source shows that one hides a variable. This follows
//! braces and statements, and is no C++ parser: it expands no macros, and does not look into base classes.

use std::ops::RangeInclusive;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Constant {
    pub line: u32,
    pub reach: Reach,
    pub is_enumerator: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// It belongs to a block or a template, and is seen on these lines.
    Lines(RangeInclusive<u32>),
    /// It belongs to this class or namespace, such as `a::b::`.
    Path(String),
}

/// A word or a sign, and its line.
type Token<'a> = (&'a str, u32);

#[derive(Default)]
struct Scope<'a> {
    /// `None` in a function.
    path: Option<String>,
    /// Of a plain `enum`, whose names belong to the scope around it.
    is_enumeration: bool,
    /// Those that are seen until its closing brace, as indices.
    constants: Vec<usize>,
    /// The tokens since its last `;`.
    statement: Vec<Token<'a>>,
}

pub(crate) fn find(source: &str, name: &str) -> Vec<Constant> {
    let (mut found, mut outer) = (Vec::<Constant>::new(), Vec::<Scope>::new());
    let mut scope = Scope { path: Some(String::new()), ..Scope::default() };
    for token @ (text, line) in tokens(source) {
        match text {
            ";" => {
                declarator(&scope.statement, name)
                    .into_iter()
                    .for_each(|line| scope.declare(line, false, &mut found));
                scope.statement.clear();
            }
            "{" => {
                let (parameter, head) = template_parameter(&scope.statement, name);
                let mut inner = scope.inner(head);
                if let Some(line) = parameter {
                    inner.constants.push(found.len());
                    found.push(Constant { line, reach: Reach::Lines(line..=u32::MAX), is_enumerator: false });
                }
                // As in `const int n{4};`, or where the initialiser has braces.
                let braced = [head, &[token]].concat();
                declarator(&braced, name).into_iter().for_each(|line| scope.declare(line, false, &mut found));
                scope.statement.clear();
                outer.push(std::mem::replace(&mut scope, inner));
            }
            "}" if let Some(around) = outer.pop() => {
                let closed = std::mem::replace(&mut scope, around);
                for &index in &closed.constants {
                    found[index].reach = Reach::Lines(found[index].line..=line);
                }
                let mut items = closed.statement.split(|it| it.0 == ",").filter_map(<[_]>::first);
                if let Some(&(_, line)) = items.find(|it| closed.is_enumeration && it.0 == name) {
                    scope.declare(line, true, &mut found);
                }
            }
            _ => scope.statement.push(token),
        }
    }
    found
}

impl<'a> Scope<'a> {
    fn declare(&mut self, line: u32, is_enumerator: bool, found: &mut Vec<Constant>) {
        self.constants.extend(self.path.is_none().then_some(found.len()));
        let reach = self.path.clone().map_or(Reach::Lines(line..=u32::MAX), Reach::Path);
        found.push(Constant { line, reach, is_enumerator });
    }

    /// The scope that a brace opens after `head`.
    fn inner(&self, head: &[Token<'a>]) -> Scope<'a> {
        let words: Vec<_> =
            outside_brackets(head).map(|index| head[index].0).take_while(|&it| it != ":").collect();
        let has = |keywords: &[&str]| words.iter().position(|word| keywords.contains(word));
        let class = has(&["struct", "class", "union"])
            .filter(|_| words.last() != Some(&"(") && has(&["="]).is_none());
        let names = match (has(&["namespace"]), class) {
            (Some(at), _) => Some(words[at + 1..].iter().filter(|it| is_word(it)).copied().collect()),
            (_, Some(at)) => {
                let before_arguments = words[at + 1..].iter().take_while(|&&it| it != "<");
                Some(Vec::from_iter(
                    before_arguments.filter(|&&it| is_word(it) && it != "final").last().copied(),
                ))
            }
            _ => (words == ["extern"]).then(Vec::new),
        };
        let path = self
            .path
            .clone()
            .zip(names)
            .map(|(path, names)| names.iter().fold(path, |path, it| path + it + "::"));
        Scope { path, is_enumeration: has(&["enum"]).is_some() && class.is_none(), ..Scope::default() }
    }
}

/// The indices of the tokens that are in no round or square brackets. The opening ones count.
fn outside_brackets(tokens: &[Token]) -> impl Iterator<Item = usize> {
    let mut depth = 0_usize;
    (0..tokens.len()).filter(move |&index| {
        let before = depth;
        match tokens[index].0 {
            "(" | "[" => depth += 1,
            ")" | "]" => depth = depth.saturating_sub(1),
            _ => {}
        }
        before == 0
    })
}

/// The line on which a statement declares `name` as a constant.
fn declarator(statement: &[Token], name: &str) -> Option<u32> {
    let (mut is_constant, mut is_initialiser) = (false, false);
    let text = |index: usize| statement.get(index).map_or("", |it| it.0);
    let index = outside_brackets(statement).find(|&index| {
        match text(index) {
            "const" | "constexpr" => is_constant |= !is_initialiser,
            "=" => is_initialiser = true,
            "," => is_initialiser = false,
            _ => {}
        }
        let is_declared = ["=", "{", "["].contains(&text(index + 1)) && text(index.wrapping_sub(1)) != "::";
        is_constant && !is_initialiser && text(index) == name && is_declared
    });
    index.map(|index| statement[index].1)
}

/// The line of a template's parameter `name`, and what follows the lists of parameters.
fn template_parameter<'a, 'b>(mut head: &'b [Token<'a>], name: &str) -> (Option<u32>, &'b [Token<'a>]) {
    let mut found = None;
    while let Some(start) = head.windows(2).position(|pair| (pair[0].0, pair[1].0) == ("template", "<")) {
        let (list, mut depth) = (&head[start + 1..], 0);
        let end = outside_brackets(list).find(|&index| {
            depth += i32::from(list[index].0 == "<") - i32::from(list[index].0 == ">");
            let is_named = |[before, own, after]: &[Token; 3]| {
                own.0 == name
                    && (is_word(before.0) || ["*", "&", "."].contains(&before.0))
                    && ",>=".contains(after.0)
            };
            if depth == 1 && list[index.saturating_sub(1)..].first_chunk().is_some_and(is_named) {
                found = Some(list[index].1);
            }
            depth == 0
        });
        head = &list[end.map_or(list.len(), |end| end + 1)..];
    }
    (found, head)
}

fn is_word(text: &str) -> bool {
    text.starts_with(|c: char| c.is_alphanumeric() || c == '_')
}

/// Without comments, literal texts and the preprocessor's lines.
fn tokens(source: &str) -> impl Iterator<Item = Token<'_>> {
    let (mut rest, mut line) = (source, 1);
    // The length up to and with the first `end` that no backslash escapes.
    let until = |text: &str, end: char| {
        let mut is_escaped = false;
        let mut ends = text.char_indices().skip(1).filter(|&(_, c)| c != '\r').filter(|&(_, c)| {
            let was_escaped = std::mem::replace(&mut is_escaped, false);
            is_escaped = c == '\\' && !was_escaped;
            !was_escaped && (c == end || c == '\n')
        });
        ends.next().map_or(text.len(), |(at, _)| at + 1)
    };
    std::iter::from_fn(move || {
        loop {
            let first = rest.chars().next()?;
            let (len, counts) = match first {
                '/' if rest.starts_with("/*") => {
                    (rest[2..].find("*/").map_or(rest.len(), |at| at + 4), false)
                }
                '/' if rest.starts_with("//") => (until(rest, '\n'), false),
                '#' => (until(rest, '\n'), false),
                '"' | '\'' => (until(rest, first), false),
                _ if is_word(rest) => {
                    // A number may have apostrophes between its digits.
                    let is_inside =
                        |c: char| c.is_alphanumeric() || c == '_' || c == '\'' && first.is_ascii_digit();
                    (rest.find(|c| !is_inside(c)).unwrap_or(rest.len()), true)
                }
                _ if ["::", "=="].iter().any(|it| rest.starts_with(it)) => (2, true),
                _ => (first.len_utf8(), !first.is_whitespace()),
            };
            let (text, start) = (&rest[..len], line);
            (rest, line) = (&rest[len..], line + text.matches('\n').count() as u32);
            if counts {
                return Some((text, start));
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reaches(source: &str) -> Vec<Reach> {
        find(source, "n").into_iter().map(|it| it.reach).collect()
    }

    #[test]
    fn declarations_are_told_from_uses() {
        for source in [
            "void f() { const int m = k * n[0], j = n; }",
            "void f(const int *p, int k = n) { const bool b = n == 1; n = 2; }",
            "void f() { g(\"const int n = 1;\"); /* const int n = 1; */ } // const int n = 1;",
            "#define X \\\r\n const int n = 1;\n",
            "template <int m = n, class T = A<n>> void f() { }",
            "template <int n> void f(); enum class E { n }; enum { m = n };",
            "}}{{ template < ( \" ' /*",
        ] {
            assert_eq!(reaches(source), [], "{source}");
        }
        for source in [
            "void f() {\nconst int k = g(1, 2), n{1'000};\n}",
            "struct S f() {\nstatic constexpr float n[] = {1, 2};\n}",
            "\ntemplate <class T = A<B>, unsigned n = (1 > 2)> struct S {\n};",
            "auto f = [] { enum : int { k,\nn = 2 };\n};",
        ] {
            assert_eq!(reaches(source), [Reach::Lines(2..=3)], "{source}");
        }
        let nested = "namespace a::b { namespace { struct __align__(8) S final : B<1> { static const int n = 1; }; } }";
        assert_eq!(reaches(nested), [Reach::Path("a::b::S::".into())]);
    }
}
