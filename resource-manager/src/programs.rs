//! Stores uploaded programs, each in a file named by its hash. Daemons that share a state directory share these files.

use bytes::Bytes;
use firesteel_protocol::{MAX_UPLOAD_BYTES, ProgramHash, ProgramHasher, Size, StateDirectory};
use futures_util::{Stream, StreamExt};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::time::{Duration, SystemTime};
use std::{collections::BTreeSet, fs, io::Write, path::PathBuf, pin::pin};

/// An upload exceeded [`MAX_UPLOAD_BYTES`].
#[derive(Debug, thiserror::Error)]
#[error("the upload is larger than {}; strip it, or put it on the agents and name its path", Size(MAX_UPLOAD_BYTES as u64))]
pub struct UploadTooLarge;

pub struct ProgramStore(PathBuf);

impl ProgramStore {
    pub fn in_state_directory(state_directory: &StateDirectory) -> Self {
        Self(state_directory.path().join("programs"))
    }

    /// Returns the path of the program `hash`, if it is stored. Updates its modification time, which records its last
    /// use.
    pub fn find(&self, hash: &ProgramHash) -> Option<PathBuf> {
        let path = self.0.join(hash.to_string());
        let file = fs::File::open(&path).ok()?;
        let _ = file.set_modified(SystemTime::now());
        Some(path)
    }

    /// Returns whether the program whose hash is `name` is stored. Unlike [`find`](Self::find), this records no use.
    pub fn contains(&self, name: &str) -> bool {
        self.0.join(name).exists()
    }

    /// Removes programs that have been unused for a day. Beyond the most recently used 4 GiB, also removes those that
    /// have been unused for a minute. The programs in `required_hashes` are always kept.
    pub fn remove_unused(&self, required_hashes: &BTreeSet<String>) {
        const KEEP_BYTES: u64 = 4 << 30;
        let read_entry = |entry: fs::DirEntry| {
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?.elapsed().unwrap_or_default(), metadata.len(), entry))
        };
        let mut programs = Vec::from_iter(fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(read_entry));
        programs.sort_by_key(|(idle_time, ..)| *idle_time);
        let mut kept_bytes = 0;
        for (idle_time, size_bytes, entry) in programs {
            kept_bytes += size_bytes;
            let max_idle_time = Duration::from_secs(if kept_bytes > KEEP_BYTES { 60 } else { 24 * 3600 });
            if idle_time > max_idle_time && !required_hashes.contains(&*entry.file_name().to_string_lossy()) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    /// Streams `content` to a temporary file, and renames that to its hash once it is complete.
    pub async fn store<E>(&self, content: impl Stream<Item = Result<Bytes, E>>) -> anyhow::Result<ProgramHash>
    where
        E: std::error::Error + Send + Sync + 'static,
    {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let (mut file, mut hasher, mut length) =
            (tempfile::NamedTempFile::new_in(&self.0)?, ProgramHasher::default(), 0);
        let mut content = pin!(content);
        while let Some(chunk) = content.next().await.transpose()? {
            length += chunk.len();
            anyhow::ensure!(length <= MAX_UPLOAD_BYTES, UploadTooLarge);
            hasher.write_all(&chunk)?;
            file.write_all(&chunk)?;
        }
        file.as_file().set_permissions(fs::Permissions::from_mode(0o555))?;
        let hash = hasher.finish();
        // The file is synced, because the record of an app that refers to it survives a power failure.
        let file = tokio::task::spawn_blocking(|| file.as_file().sync_all().map(|()| file)).await??;
        // The file is closed before the rename, because Linux does not execute a file that is open for writing.
        file.into_temp_path().persist(self.0.join(hash.to_string()))?;
        fs::File::open(&self.0)?.sync_all()?;
        Ok(hash)
    }
}
