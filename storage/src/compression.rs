//! The compression formats that apply to an entire file.

use serde::{Deserialize, Serialize};
use std::io::{self, Read, Write};
use std::path::Path;

/// A compression format. Readers detect it from the file extension, and read all concatenated members of a file.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, Debug)]
#[non_exhaustive]
pub enum Compression {
    /// `.gz`, which most tools read.
    Gzip,
    /// `.bz2`, which is slow.
    Bzip2,
    /// `.zst`, which is by far the fastest.
    Zstd,
}

impl Compression {
    pub(crate) fn from_path(path: &Path) -> Option<Self> {
        let matches_extension = |compression: &Self| {
            path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(&compression.extension()[1..]))
        };
        [Self::Gzip, Self::Bzip2, Self::Zstd].into_iter().find(matches_extension)
    }

    pub(crate) fn extension(self) -> &'static str {
        match self {
            Self::Gzip => ".gz",
            Self::Bzip2 => ".bz2",
            Self::Zstd => ".zst",
        }
    }

    pub(crate) fn create_decoder(self, file: Box<dyn Read>) -> io::Result<Box<dyn Read>> {
        Ok(match self {
            Self::Gzip => Box::new(flate2::read::MultiGzDecoder::new(file)),
            Self::Bzip2 => Box::new(bzip2::read::MultiBzDecoder::new(file)),
            Self::Zstd => Box::new(zstd::Decoder::new(file)?),
        })
    }
}

/// Writes to an output file, with optional compression.
pub(crate) enum Compressor<W: Write> {
    Plain(W),
    Gzip(flate2::write::GzEncoder<W>),
    Bzip2(bzip2::write::BzEncoder<W>),
    Zstd(zstd::Encoder<'static, W>),
}

impl<W: Write> Compressor<W> {
    pub fn new(compression: Option<Compression>, file: W) -> io::Result<Self> {
        Ok(match compression {
            None => Self::Plain(file),
            Some(Compression::Gzip) => Self::Gzip(flate2::write::GzEncoder::new(file, Default::default())),
            Some(Compression::Bzip2) => Self::Bzip2(bzip2::write::BzEncoder::new(file, Default::default())),
            Some(Compression::Zstd) => {
                let mut encoder = zstd::Encoder::new(file, zstd::DEFAULT_COMPRESSION_LEVEL)?;
                encoder.include_checksum(true)?;
                Self::Zstd(encoder)
            }
        })
    }

    pub fn finish(self) -> io::Result<W> {
        match self {
            Self::Plain(file) => Ok(file),
            Self::Gzip(encoder) => encoder.finish(),
            Self::Bzip2(encoder) => encoder.finish(),
            Self::Zstd(encoder) => encoder.finish(),
        }
    }

    pub fn get_writer(&mut self) -> &mut dyn Write {
        match self {
            Self::Plain(file) => file,
            Self::Gzip(encoder) => encoder,
            Self::Bzip2(encoder) => encoder,
            Self::Zstd(encoder) => encoder,
        }
    }
}
