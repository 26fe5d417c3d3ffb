//! The lines of an explanation. Each has its kind, so the terminal and the report can lay it out in their own ways.

use std::fmt;

#[derive(Clone, Debug, PartialEq)]
pub enum Line {
    Text(String),
    /// The start of a sentence that the next line ends.
    Lead(String),
    Heading(String),
    /// A launch, a thread and a place in the code.
    Place(String),
    /// One of a numbered list: a link of a chain, or a frame of a stack.
    Numbered(usize, String),
    /// Source or machine code for the line above, with its indentation at a terminal.
    Code(usize, String),
    /// More about the line above, likewise.
    Detail(usize, String),
    Gap,
}

impl Line {
    pub fn code(text: String) -> Line {
        Line::Code(6, text)
    }

    pub fn detail(text: String) -> Line {
        Line::Detail(4, text)
    }

    pub fn is_indented(&self) -> bool {
        matches!(self, Line::Code(..) | Line::Detail(..))
    }
}

impl<T: Into<String>> From<T> for Line {
    fn from(text: T) -> Line {
        Line::Text(text.into())
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Line::Text(text) | Line::Lead(text) | Line::Heading(text) | Line::Place(text) => {
                f.write_str(text)
            }
            Line::Numbered(number, text) => write!(f, "#{number:<2} {text}"),
            Line::Code(indent, text) | Line::Detail(indent, text) => write!(f, "{:indent$}{text}", ""),
            Line::Gap => Ok(()),
        }
    }
}
