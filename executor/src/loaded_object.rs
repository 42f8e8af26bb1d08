//! The ELF objects that are loaded in this process, and the conversion between their functions' addresses and offsets.
//!
//! They are listed with `dl_iterate_phdr`. `dladdr` gives an object's base but not its extent, searches a symbol table
//! on every call, and fails in a statically linked program.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// An executable or a shared library. It is mapped as one unit, so an offset identifies the same function in every
/// process that has loaded the same file.
pub struct LoadedObject {
    /// `None` for the executable.
    path: Option<PathBuf>,
    base_address: usize,
    /// The offsets of the executable segments.
    code_ranges: Vec<Range<usize>>,
}

impl LoadedObject {
    /// Returns the object that contains this crate's code.
    pub fn get_current() -> &'static Self {
        static CURRENT: LazyLock<LoadedObject> = LazyLock::new(|| {
            let address = (list_objects as *const ()).addr();
            let object = list_objects().into_iter().find(|object| object.find_offset(address).is_some());
            object.expect("running code belongs to a loaded object")
        });
        &CURRENT
    }

    /// Returns the library that was loaded by exactly the string `path`.
    pub fn find_by_path(path: &OsStr) -> Option<Self> {
        list_objects().into_iter().find(|object| object.get_path().is_some_and(|own_path| own_path.as_os_str() == path))
    }

    /// Returns the path by which a library was loaded, or `None` for the executable.
    pub fn get_path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// Returns the offset of the function at `address`, or `None` if that is outside this object's code.
    pub fn find_offset(&self, address: usize) -> Option<usize> {
        address.checked_sub(self.base_address).filter(|offset| self.contains_offset(*offset))
    }

    /// Returns the address of the function at `offset`, or `None` if that is outside this object's code.
    pub fn find_address(&self, offset: usize) -> Option<usize> {
        self.contains_offset(offset).then(|| self.base_address + offset)
    }

    fn contains_offset(&self, offset: usize) -> bool {
        self.code_ranges.iter().any(|range| range.contains(&offset))
    }
}

#[expect(unsafe_code, reason = "a call into the dynamic loader")]
fn list_objects() -> Vec<LoadedObject> {
    unsafe extern "C" fn add_object(info: *mut libc::dl_phdr_info, _size: usize, objects: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid `info`, and `objects` is the vector below, which nothing else is using.
        let (info, objects) = unsafe { (&*info, &mut *objects.cast::<Vec<LoadedObject>>()) };
        // SAFETY: `dlpi_phdr` points to `dlpi_phnum` program headers.
        let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        let code_segments =
            headers.iter().filter(|header| header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_X != 0);
        // The first object is the executable.
        let is_library = !objects.is_empty() && !info.dlpi_name.is_null();
        // SAFETY: a name that is not null is a C string.
        let name = is_library.then(|| unsafe { CStr::from_ptr(info.dlpi_name) });
        objects.push(LoadedObject {
            path: name.map(|name| OsStr::from_bytes(name.to_bytes()).into()),
            base_address: info.dlpi_addr as usize,
            code_ranges: code_segments
                .map(|header| header.p_vaddr as usize..(header.p_vaddr + header.p_memsz) as usize)
                .collect(),
        });
        0
    }

    let mut objects = Vec::<LoadedObject>::new();
    // SAFETY: `add_object` expects a pointer to this type, and is called only during this call.
    unsafe { libc::dl_iterate_phdr(Some(add_object), (&raw mut objects).cast()) };
    objects
}
