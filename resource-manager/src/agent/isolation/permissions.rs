//! Checks of what file permissions allow to other users.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Returns whether every user can traverse the ancestors of `path`, and read and execute `path` itself.
pub fn is_world_executable(path: &Path) -> bool {
    let has_mode_bits = |path: &Path, bits| fs::metadata(path).is_ok_and(|file| file.mode() & bits == bits);
    let is_reachable = |path: &Path| path.ancestors().skip(1).all(|directory| has_mode_bits(directory, 0o001));
    has_mode_bits(path, 0o005)
        && is_reachable(path)
        && path.canonicalize().is_ok_and(|canonical_path| is_reachable(&canonical_path))
}
