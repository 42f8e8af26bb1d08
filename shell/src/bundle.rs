//! The shell's one program file, which reaches agents as any app's does.
//!
//! It is a copy of the `firesteel` command, followed by std and the host as shared libraries, each with its length
//! after it. The command only loads those: it was built by another compiler, and shares no Rust value with them.

use firesteel::Library;
use firesteel_protocol::ProgramHash;
use std::fs::{self, File};
use std::io::{self, Write};
use std::{convert::Infallible, os::unix::fs::FileExt, path::Path};

/// The hidden subcommand that calls [`run`].
pub const COMMAND: &str = "shell-host";

/// The source of the host's library.
pub const HOST_SOURCE: &str =
    "#[unsafe(no_mangle)] pub extern \"C\" fn firesteel_host() -> ! { firesteel_shell::serve() }";

/// Writes a bundle of the running command.
pub fn write(path: &Path, std: &Path, host: &Path) -> io::Result<()> {
    fs::copy(ProgramHash::SELF_PATH, path)?;
    // An installed command may be read-only.
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    let mut bundle = File::options().append(true).open(path)?;
    for library in [host, std] {
        let length = io::copy(&mut File::open(library)?, &mut bundle)?;
        bundle.write_all(&length.to_le_bytes())?;
    }
    bundle.sync_all()
}

/// Becomes the host, or one of its executors. The running program must be a bundle.
#[expect(unsafe_code, reason = "it loads the libraries that `write` appended")]
pub fn run() -> io::Result<Infallible> {
    let bundle = File::open(ProgramHash::SELF_PATH)?;
    let mut end = bundle.metadata()?.len();
    let mut take_last = |length: u64| {
        end = end.checked_sub(length).ok_or_else(|| io::Error::other("this is not a shell; run `firesteel shell`"))?;
        let mut bytes = vec![0; length as usize];
        bundle.read_exact_at(&mut bytes, end).map(|()| bytes)
    };
    let mut open_last = || {
        let length = u64::from_le_bytes(take_last(8)?.try_into().expect("it is as long as was asked"));
        // SAFETY: these are the compiler's std and our host, which links to it.
        unsafe { Library::open(&take_last(length)?) }
    };
    let (_std, host) = (open_last()?, open_last()?);
    // SAFETY: `HOST_SOURCE` gives it this type.
    let serve = unsafe { host.get_function::<extern "C" fn() -> !>(c"firesteel_host")? };
    serve()
}
