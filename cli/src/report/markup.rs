//! Builds HTML and SVG. Only literals and other [`Markup`] go in as they are, so text from a trace stays text.

use std::fmt::{self, Display};

use crate::output::text::plain;

#[derive(Clone, Default)]
pub struct Markup(String);

/// What may fill a place in [`markup!`].
pub trait Filling {
    fn filled(&self) -> String;
}

/// Like `format!` with `{}` alone, but each value is escaped unless it is [`Markup`].
macro_rules! markup {
    ($template:literal $(, $value:expr)* $(,)?) => {{
        #[allow(unused_imports)]
        use $crate::report::markup::Filling as _;
        $crate::report::markup::Markup::trusted(format!(concat!($template) $(, ($value).filled())*))
    }};
}
pub(super) use markup;

impl Markup {
    pub fn trusted(markup: String) -> Self {
        Markup(markup)
    }

    pub fn push(&mut self, more: Markup) {
        self.0 += &more.0;
    }
}

impl Display for Markup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl FromIterator<Markup> for Markup {
    fn from_iter<I: IntoIterator<Item = Markup>>(parts: I) -> Self {
        Markup(parts.into_iter().map(|part| part.0).collect())
    }
}

impl Filling for Markup {
    fn filled(&self) -> String {
        self.0.clone()
    }
}

impl Filling for str {
    fn filled(&self) -> String {
        let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
        entities.into_iter().fold(plain(self), |text, (sign, entity)| text.replace(sign, entity))
    }
}

/// A coordinate.
impl Filling for f64 {
    fn filled(&self) -> String {
        format!("{}", (self * 10.0).round() / 10.0)
    }
}

impl Filling for u64 {
    fn filled(&self) -> String {
        self.to_string()
    }
}

impl Filling for usize {
    fn filled(&self) -> String {
        self.to_string()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_cannot_leave_an_element_or_an_attribute() {
        let (text, inner) = ("\"'><b>&\x1b", markup!("<i>{}</i>", 1.25));
        let escaped = "&quot;&#39;&gt;&lt;b&gt;&amp;\\u{1b}";
        assert_eq!(
            markup!("<p title=\"{}\">{}</p>", text, inner).to_string(),
            format!("<p title=\"{escaped}\"><i>1.3</i></p>")
        );
    }
}
