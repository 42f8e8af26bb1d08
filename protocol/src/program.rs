//! Programs are identified by a content hash, so that each is uploaded once and is never confused with a rebuilt one.

use aws_lc_rs::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use std::io::{self, BufReader, Write};
use std::{fmt, fs::File, os::unix::fs::MetadataExt, path::Path};

/// The SHA-256 of a program, in lower-case hex. It is safe as a file name.
#[derive(Serialize, Deserialize, Clone, PartialEq, Eq, Debug)]
#[serde(try_from = "String")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct ProgramHash(String);

impl ProgramHash {
    /// The path of the running binary, which is valid even if its file has since been replaced.
    pub const SELF_PATH: &str = "/proc/self/exe";

    /// Hashes a file.
    pub fn from_file(path: &Path) -> io::Result<Self> {
        let mut hasher = ProgramHasher::default();
        io::copy(&mut BufReader::with_capacity(1 << 18, File::open(path)?), &mut hasher)?;
        Ok(hasher.finish())
    }

    /// Returns a string from the metadata of `path` that changes whenever the file is modified or replaced.
    pub fn get_file_identity(path: &Path) -> io::Result<String> {
        let metadata = std::fs::metadata(path)?;
        Ok(format!(
            "{}:{}:{}:{}.{}",
            metadata.dev(),
            metadata.ino(),
            metadata.len(),
            metadata.ctime(),
            metadata.ctime_nsec()
        ))
    }
}

impl TryFrom<String> for ProgramHash {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_valid = text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        if is_valid { Ok(Self(text)) } else { Err("a program's SHA-256 is 64 lower-case hex digits") }
    }
}

impl From<ProgramHash> for String {
    fn from(hash: ProgramHash) -> Self {
        hash.0
    }
}

impl fmt::Display for ProgramHash {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Hashes a program incrementally.
// AWS-LC's SHA-256 is assembly, so it is as fast in a user's debug build, where every executor hashes 200 MB.
pub struct ProgramHasher(Context);

impl Default for ProgramHasher {
    fn default() -> Self {
        Self(Context::new(&SHA256))
    }
}

impl ProgramHasher {
    /// Returns the hash of all written bytes.
    pub fn finish(self) -> ProgramHash {
        ProgramHash(encode_hex(self.0.finish().as_ref()))
    }
}

pub(crate) fn encode_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Write for ProgramHasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
