//! The stored format of an output directory in an object store, and how readers find its committed files.
//!
//! Format 1: a part file is named `part-NUMBER-fsID-ATTEMPT`, followed by its usual extension, where ID is 16 hex
//! digits. `_SUCCESS` holds `{"firesteel_save": 1, "parts": [NAME, ...]}`.

use super::ObjectFileSystem;
use super::runtime::block_on;
use crate::committer::{SUCCESS_FILE, is_part_file};
use crate::metadata::{FileStatus, Listing};
use object_store::ObjectStoreExt;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, ffi::OsStr, io, path::Path};

const FORMAT_VERSION: u32 = 1;
const SAVE_ID_DIGITS: usize = 16;

#[derive(Serialize, Deserialize, PartialEq)]
pub(super) struct Manifest {
    firesteel_save: u32,
    #[serde(default)]
    parts: Vec<String>,
}

impl Manifest {
    pub fn new(parts: Vec<String>) -> Self {
        Self { firesteel_save: FORMAT_VERSION, parts }
    }

    /// Returns `None` if `directory` has no `_SUCCESS`, or one that another program wrote.
    pub fn read(file_system: &ObjectFileSystem, directory: &Path) -> io::Result<Option<Self>> {
        let key = file_system.parse_key(&directory.join(SUCCESS_FILE))?;
        let bytes = match block_on(async { file_system.store.get(&key).await?.bytes().await }) {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            bytes => bytes.map_err(file_system.convert_error)?,
        };
        match serde_json::from_slice(&bytes) {
            Ok(Self { firesteel_save: format @ 2.., .. }) => Err(io::Error::other(format!(
                "this output has format {format}, but this version reads up to {FORMAT_VERSION}; upgrade Firesteel"
            ))),
            manifest => Ok(manifest.ok()),
        }
    }

    /// Returns the first part file that this manifest names and `listing` lacks.
    pub fn find_missing_part(&self, listing: &Listing) -> Option<&String> {
        self.parts.iter().find(|part| !listing.contains_key(OsStr::new(part)))
    }

    /// Returns a predicate for the names of part files that this manifest does not name.
    pub fn match_uncommitted_parts(&self) -> impl Fn(&OsStr) -> bool {
        let parts = BTreeSet::from_iter(self.parts.iter().map(OsStr::new));
        move |name| is_part_file(name) && !parts.contains(name)
    }
}

/// Returns `-fsID-`, which follows the number in the name of each part file of the save `save_id`.
pub(super) fn format_save_infix(save_id: u64) -> String {
    format!("-fs{save_id:0SAVE_ID_DIGITS$x}-")
}

/// Returns whether `name` is that of a part file in this format.
pub(super) fn is_firesteel_part(name: &OsStr) -> bool {
    let id = name.to_str().and_then(|name| name.split('-').nth(2)?.strip_prefix("fs"));
    is_part_file(name)
        && id.is_some_and(|id| id.len() == SAVE_ID_DIGITS && id.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

/// Removes the uncommitted part files from the `listing` of `directory`. Fails if the output there is incomplete.
pub(super) fn retain_committed(
    file_system: &ObjectFileSystem,
    directory: &Path,
    listing: &mut Listing,
) -> io::Result<()> {
    let manifest = match listing.get(OsStr::new(SUCCESS_FILE)) {
        Some(Some(FileStatus::File(metadata))) if metadata.length > 0 => Manifest::read(file_system, directory)?,
        _ => None,
    };
    if let Some(manifest) = manifest {
        if let Some(missing_part) = manifest.find_missing_part(listing) {
            return Err(io::Error::other(format!(
                "the committed part file {missing_part} is missing; unless the output was just replaced, restore it or \
                 save it again"
            )));
        }
        let is_uncommitted = manifest.match_uncommitted_parts();
        listing.retain(|name, _| !is_uncommitted(name));
    } else if listing.keys().any(|name| is_firesteel_part(name)) {
        return Err(io::Error::other(
            "this save has not finished, or has lost its _SUCCESS; wait for it, or save it again",
        ));
    }
    Ok(())
}
