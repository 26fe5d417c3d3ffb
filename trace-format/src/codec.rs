//! Values to bytes and back. The only module that knows that the encoding is bincode.

use bincode::config::{Config, standard};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// No value, and no frame, is larger. It also caps what a damaged length can make a reader allocate.
pub const LIMIT: usize = 1 << 30;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DecodeError(bincode::error::DecodeError);

fn config() -> impl Config {
    standard().with_limit::<{ 4 * LIMIT }>()
}

/// Appends `value` to `out`.
pub fn encode(value: &impl Serialize, out: &mut Vec<u8>) {
    bincode::serde::encode_into_std_write(value, out, config()).expect("writing to a vector cannot fail");
}

/// Takes one value from the front of `bytes`.
pub fn decode<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T, DecodeError> {
    let (value, used) = bincode::serde::decode_from_slice(bytes, config()).map_err(DecodeError)?;
    *bytes = &bytes[used..];
    Ok(value)
}
