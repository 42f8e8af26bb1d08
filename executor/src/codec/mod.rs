//! The binary encoding of records and of messages between drivers and executors.
//!
//! Each value is a one-byte tag and a fixed-width or length-prefixed body. The tags make the format self-describing, so
//! that `untagged`, `flatten`, `skip_serializing_if` and `serde_json::Value` round-trip. The fixed widths let a number
//! be encoded with one copy. A field or variant name is written once in a stream, and is referenced by index after
//! that. Checkpoints use this encoding, so a change to it needs a new version of their format.

mod decode;
mod encode;
mod primitive_decoder;
mod primitive_encoder;
#[cfg(test)]
mod tests;

pub use decode::Decoder;
pub use encode::Encoder;

use serde::{Serialize, de::DeserializeOwned};
use std::fmt::Display;

/// A value could not be encoded, or the bytes do not decode as the requested type.
// Boxed twice to be one word wide: every record's `Result` carries it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(Box<Box<str>>);

impl Error {
    /// Creates an error with `message`.
    #[cold]
    pub fn new(message: impl Display) -> Self {
        Self(Box::new(message.to_string().into()))
    }
}

impl serde::ser::Error for Error {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(message)
    }
}

impl serde::de::Error for Error {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(message)
    }
}

type Result<T> = std::result::Result<T, Error>;

/// Encodes one value.
pub fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>> {
    let mut encoder = Encoder::default();
    encoder.push(value)?;
    Ok(encoder.into_bytes())
}

/// Decodes one value, which must consume all of `bytes`.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let mut decoder = Decoder::new(bytes);
    let value = decoder.decode_next()?;
    if decoder.is_empty() { Ok(value) } else { Err(Error::new("unexpected trailing bytes after the value")) }
}

/// A length below this value is encoded as one byte. Any other length is this marker, followed by a `u64`.
const LONG_LENGTH_MARKER: u8 = u8::MAX;

mod tag {
    pub const UNIT: u8 = 0;
    pub const BOOL: u8 = 1;
    pub const U8: u8 = 2;
    pub const U16: u8 = 3;
    pub const U32: u8 = 4;
    pub const U64: u8 = 5;
    pub const U128: u8 = 6;
    pub const I8: u8 = 7;
    pub const I16: u8 = 8;
    pub const I32: u8 = 9;
    pub const I64: u8 = 10;
    pub const I128: u8 = 11;
    pub const F32: u8 = 12;
    pub const F64: u8 = 13;
    pub const CHAR: u8 = 14;
    pub const STR: u8 = 15;
    pub const BYTES: u8 = 16;
    pub const NONE: u8 = 17;
    pub const SOME: u8 = 18;
    pub const SEQ: u8 = 19;
    pub const MAP: u8 = 20;
    /// A count, then that many names, each with its value.
    pub const STRUCT: u8 = 21;
    pub const UNIT_VARIANT: u8 = 22;
    /// A name, then one value.
    pub const VARIANT: u8 = 23;
}
