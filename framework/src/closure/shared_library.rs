//! Shared libraries that the shell compiles while its app runs. Each is sent as a broadcast of the stages that use it.
//!
//! Rust has no stable ABI, so this is sound only because:
//!
//! 1. The driver's libraries are all built by one compiler, against the one copy of this crate and of std that the
//!    process has loaded. Executors run the driver's binary, and get their libraries from the driver alone.
//! 2. No library is ever unloaded, so its functions, vtables and constants outlive every value that points to them.

use super::broadcast_scope;
use bytes::Bytes;
use firesteel_executor::{LoadedObject, codec, messages::BroadcastId};
use firesteel_scheduler::BroadcastBlock;
use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use std::error::Error;
use std::ffi::CStr;
use std::io::{self, Write};
use std::os::{fd::AsRawFd, unix::fs::MetadataExt};
use std::{fs::File, mem::ManuallyDrop, sync::Arc};
use xxhash_rust::xxh3::xxh3_64;

/// A shared object that is never unloaded.
pub struct Library {
    handle: ManuallyDrop<unix::Library>,
    object: Arc<LoadedObject>,
}

/// A library's hash, and the id of the broadcast that contains the library.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq)]
pub(super) struct LibraryId(u64, BroadcastId);

/// The content of a library's broadcast.
#[derive(Serialize, Deserialize)]
struct LibraryPayload {
    dependencies: Vec<LibraryId>,
    file: Bytes,
}

struct LoadedLibrary {
    id: LibraryId,
    object: Arc<LoadedObject>,
    /// On the driver, the broadcasts of the library's dependencies followed by its own. Empty on executors.
    blocks: Vec<Arc<BroadcastBlock>>,
    is_dependency: bool,
}

static LOADED_LIBRARIES: Mutex<Vec<LoadedLibrary>> = Mutex::new(Vec::new());

impl Library {
    /// Loads a shared object into this process only.
    ///
    /// # Safety
    /// The library's initializers run, and must be sound.
    pub unsafe fn open(bytes: &[u8]) -> io::Result<Self> {
        let mut file = File::from(memfd_create("firesteel-library", MemfdFlags::CLOEXEC)?);
        file.write_all(bytes)?;
        // The loader identifies libraries by path, and file descriptors are reused. So the path encodes the inode
        // number in redundant separators.
        let unique_separators = format!("{:b}", file.metadata()?.ino()).replace('0', "/").replace('1', "/.");
        let path = format!("/proc/self{unique_separators}/fd/{}", file.as_raw_fd());
        // SAFETY: the caller guarantees that the initializers are sound, and the finalizers never run before exit.
        let handle = unsafe { unix::Library::open(Some(path.as_str()), RTLD_NOW | RTLD_LOCAL) };
        let handle = ManuallyDrop::new(handle.map_err(convert_loader_error)?);
        let object = LoadedObject::find_by_path(path.as_ref())
            .ok_or_else(|| io::Error::other(format!("the loader does not list the library {path}")))?;
        Ok(Self { handle, object: Arc::new(object) })
    }

    /// Loads a library, and makes it available to executors. If `is_dependency` is true, later libraries may link to
    /// it.
    ///
    /// # Safety
    /// The library must be built as condition (1) in the module documentation requires.
    pub unsafe fn load_and_broadcast(file: Vec<u8>, is_dependency: bool) -> io::Result<Self> {
        // SAFETY: the caller guarantees condition (1).
        let (library, mut loaded_libraries) = (unsafe { Self::open(&file)? }, LOADED_LIBRARIES.lock());
        let dependencies = loaded_libraries.iter().filter(|loaded_library| loaded_library.is_dependency);
        let mut blocks = dependencies.clone().next_back().map_or_default(|latest| latest.blocks.clone());
        let payload = LibraryPayload {
            dependencies: dependencies.map(|loaded_library| loaded_library.id).collect(),
            file: file.into(),
        };
        let block = BroadcastBlock::new_permanent(codec::encode(&payload).map_err(io::Error::other)?.into());
        let library_id = LibraryId(xxh3_64(&payload.file), block.id);
        blocks.push(block);
        loaded_libraries.push(LoadedLibrary { id: library_id, object: library.object.clone(), blocks, is_dependency });
        Ok(library)
    }

    /// Returns the function with the symbol `name`.
    ///
    /// # Safety
    /// `F` must be that function's pointer type.
    pub unsafe fn get_function<F: Copy>(&self, name: &CStr) -> io::Result<F> {
        // SAFETY: the handle is never closed, and the caller guarantees the type `F`.
        unsafe { self.handle.get::<F>(name) }.map(|symbol| *symbol).map_err(convert_loader_error)
    }
}

/// Keeps the loader's own message, which is only the source of `error`.
fn convert_loader_error(error: libloading::Error) -> io::Error {
    io::Error::other(error.source().map_or_else(|| error.to_string(), ToString::to_string))
}

/// Returns the library that contains the function at `address` and the function's offset, and adds the library to the
/// broadcasts of the operator that is being serialized.
pub(super) fn find_function_offset(address: usize) -> Option<(LibraryId, usize)> {
    let loaded_libraries = LOADED_LIBRARIES.lock();
    let (library, offset) =
        loaded_libraries.iter().find_map(|library| Some((library, library.object.find_offset(address)?)))?;
    for block in &library.blocks {
        broadcast_scope::add_to_scope(block);
    }
    Some((library.id, offset))
}

/// Returns a library's code. An executor first loads the library from the broadcasts of the operator that is being
/// deserialized.
pub(super) fn get_or_load_library(library_id: LibraryId) -> Result<Arc<LoadedObject>, codec::Error> {
    load_library(library_id, &mut LOADED_LIBRARIES.lock())
        .map_err(|reason| codec::Error::new(format!("cannot load the shell's code: {reason}")))
}

fn load_library(
    library_id @ LibraryId(expected_hash, broadcast_id): LibraryId,
    loaded_libraries: &mut Vec<LoadedLibrary>,
) -> Result<Arc<LoadedObject>, Box<dyn Error>> {
    if let Some(library) = loaded_libraries.iter().rfind(|library| library.id == library_id) {
        return Ok(library.object.clone());
    }
    let block = broadcast_scope::find_in_scope(broadcast_id).ok_or("the library's broadcast was not sent")?;
    let LibraryPayload { dependencies, file } = codec::decode(block.value.bytes())?;
    let actual_hash = xxh3_64(&file);
    if actual_hash != expected_hash {
        return Err(format!("library hash mismatch: expected {expected_hash:#x}, found {actual_hash:#x}").into());
    }
    dependencies.into_iter().try_for_each(|dependency| load_library(dependency, loaded_libraries).map(drop))?;
    // SAFETY: by (1).
    let object = unsafe { Library::open(&file)? }.object;
    loaded_libraries.push(LoadedLibrary {
        id: library_id,
        object: object.clone(),
        blocks: Vec::new(),
        is_dependency: false,
    });
    Ok(object)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::Command;

    fn compile_library(source: &str) -> Vec<u8> {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("library.c"), source).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-o", "library.so", "library.c"]).current_dir(&directory);
        assert!(compiler.status().unwrap().success());
        std::fs::read(directory.path().join("library.so")).unwrap()
    }

    #[test]
    fn function_is_found_only_in_its_own_library_and_only_if_that_is_broadcast() {
        type GetNumber = extern "C" fn() -> i32;
        let file = compile_library("int get_number(void) { return 7; }");
        // SAFETY: the library has no initializer, and its function has the type `GetNumber`.
        let load_function = |library: &Library| unsafe { library.get_function::<GetNumber>(c"get_number") }.unwrap();
        // SAFETY: as above.
        let private_function = load_function(&unsafe { Library::open(&file) }.unwrap());
        // SAFETY: as above.
        let shared_function = load_function(&unsafe { Library::load_and_broadcast(file, false) }.unwrap());
        assert_eq!([private_function(), shared_function()], [7, 7]);

        assert!(find_function_offset(private_function as usize).is_none());
        assert_eq!(LoadedObject::get_current().find_offset(shared_function as usize), None);
        let (library_id, offset) = find_function_offset(shared_function as usize).unwrap();
        assert_eq!(get_or_load_library(library_id).unwrap().find_address(offset), Some(shared_function as usize));
    }

    #[test]
    fn loader_error_names_its_cause() {
        let file = compile_library("int missing(void); int call_missing(void) { return missing(); }");
        // SAFETY: the library has no initializer.
        let error = unsafe { Library::open(&file) }.err().unwrap();
        assert!(error.to_string().contains("undefined symbol: missing"), "{error}");
    }
}
