//! Expands a glob on any file system, one path component at a time.

use crate::error::{Error, ErrorKind, Result};
use crate::file_system::FileSystem;
use crate::metadata::{FileStatus, Listing};
use globset::GlobBuilder;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// A path that matches a glob if it exists. Literal components are appended without a check, which saves requests.
pub(crate) struct Candidate {
    pub path: PathBuf,
    /// The status that the listing gave, if any.
    pub status: Option<FileStatus>,
    /// The last directory that was listed to find `path`.
    listed_directory: Option<Rc<Path>>,
}

impl Candidate {
    /// Returns whether a listing contained `path` itself.
    pub fn is_listed(&self) -> bool {
        self.listed_directory.as_deref().is_some_and(|directory| self.path.parent() == Some(directory))
    }

    /// Call this when `path` is missing. Fails if that is because the listed directory has been renamed since, in which
    /// case skipping `path` would silently omit input.
    pub fn check_listed_directory(&self, file_system: &dyn FileSystem) -> Result<()> {
        let Some(directory) = self.listed_directory.as_deref().filter(|_| file_system.has_directories()) else {
            return Ok(());
        };
        match file_system.stat(directory).map_err(|error| Error::from_io_error(directory, error))? {
            Some(_) => Ok(()),
            None => Err(Error::new(ErrorKind::MissingPath, directory, "this directory was removed during the listing")),
        }
    }
}

/// Returns whether directories and globs include the child `name`.
pub(crate) fn is_visible(name: &OsStr) -> bool {
    !matches!(name.as_encoded_bytes(), [b'_' | b'.', ..])
}

/// Returns the candidates for the absolute `pattern`, in path order. A component that names an existing child is taken
/// literally, even if it has glob characters.
pub(crate) fn expand_glob(file_system: &dyn FileSystem, pattern: &Path) -> Result<Vec<Candidate>> {
    let root = file_system.get_root();
    let mut candidates = vec![Candidate { path: root.into(), status: None, listed_directory: None }];
    for component in pattern.strip_prefix(root).expect("a resolved path should start with its file system's root") {
        candidates.retain(|candidate| matches!(candidate.status, None | Some(FileStatus::Directory)));
        let Some(glob) = component.to_str().filter(|text| text.contains(['*', '?', '[', '{'])) else {
            for candidate in &mut candidates {
                candidate.path.push(component);
                candidate.status = None;
            }
            continue;
        };
        for parent in std::mem::take(&mut candidates) {
            let Some(mut listing) = list_for_glob(file_system, &parent.path, component)? else {
                parent.check_listed_directory(file_system)?;
                continue;
            };
            retain_matches(&mut listing, glob).map_err(|error| Error::permanent(pattern, error))?;
            let directory = Rc::<Path>::from(parent.path);
            for (name, status) in listing {
                let listed_directory = Some(directory.clone());
                candidates.push(Candidate { path: directory.join(name), status, listed_directory });
            }
        }
    }
    Ok(candidates)
}

/// Lists `directory`. If it may be searched but not read, the result has only the child that is named `component`.
fn list_for_glob(file_system: &dyn FileSystem, directory: &Path, component: &OsStr) -> Result<Option<Listing>> {
    match file_system.list_committed(directory) {
        Err(error)
            if error.kind() == io::ErrorKind::PermissionDenied
                && let Ok(Some(status)) = file_system.stat(&directory.join(component)) =>
        {
            Ok(Some(Listing::from([(component.into(), Some(status))])))
        }
        listing => listing.map_err(|error| Error::from_io_error(directory, error)),
    }
}

fn retain_matches(listing: &mut Listing, glob: &str) -> Result<(), globset::Error> {
    if listing.contains_key(OsStr::new(glob)) {
        listing.retain(|name, _| name == glob);
    } else {
        let matcher = GlobBuilder::new(glob).build()?.compile_matcher();
        listing.retain(|name, _| is_visible(name) && matcher.is_match(name));
    }
    Ok(())
}
