/// Why an image cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("malformed fatbin: {0}")]
    Fatbin(&'static str),
    #[error("malformed cubin: {0}")]
    Cubin(String),
    #[error(transparent)]
    Ptx(#[from] crate::ptx::Error),
    #[error("the image has no code for sm_{sm}, only {offered}")]
    NoCode { sm: u32, offered: String },
}

impl From<object::Error> for Error {
    fn from(error: object::Error) -> Self {
        Error::Cubin(error.to_string())
    }
}
