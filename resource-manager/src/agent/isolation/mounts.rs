//! Building a tenant's mount namespace.

use super::syscalls::set_mount_attributes;
use super::view::FilesystemView;
use anyhow::Context;
use firesteel_protocol::Size;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{Access, CWD, FileType, Mode, OFlags, ResolveFlags, access, fstat, openat2};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags,
    UnmountFlags, fsconfig_create, fsconfig_set_string, fsmount, fsopen, mount, mount_change, move_mount, open_tree,
    unmount,
};
use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

pub const SHM_DIRECTORY: &str = "/dev/shm";
const DEVICES: &[&str] = &["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const DEVICE_SYMLINKS: &[(&str, &str)] = &[
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];
/// The system directories that may contain secrets, each with the maximum depth of the search for private files.
const PRIVATE_FILE_SEARCHES: &[(&str, usize)] = &[("/etc", 16), ("/usr/local/etc", 16), ("/usr/local", 2)];

/// A mount that is not attached yet.
struct DetachedMount {
    target: PathBuf,
    descriptor: OwnedFd,
    /// Whether the mount is an empty tmpfs, which becomes read-only after the mount points below it are created.
    is_placeholder: bool,
}

/// Opens `path` with `O_PATH`. A symbolic link in `path` is an error, because a tenant may have just created it.
fn open_without_symlinks(path: &Path) -> io::Result<OwnedFd> {
    Ok(openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

impl DetachedMount {
    fn bind(source: &Path, target: &Path, attributes: MountAttrFlags) -> anyhow::Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE
            | OpenTreeFlags::AT_EMPTY_PATH;
        let descriptor = open_without_symlinks(source).and_then(|source| Ok(open_tree(source, "", flags)?));
        let descriptor = descriptor.with_context(|| format!("cannot mount {}", source.display()))?;
        set_mount_attributes(descriptor.as_fd(), attributes | MountAttrFlags::MOUNT_ATTR_NOSUID, true)?;
        Ok(Self { target: target.into(), descriptor, is_placeholder: false })
    }

    fn create(filesystem: &str, target: &Path, options: &[(&str, &str)]) -> anyhow::Result<Self> {
        let create_mount = || {
            let context = fsopen(filesystem, FsOpenFlags::FSOPEN_CLOEXEC)?;
            for (key, value) in options {
                fsconfig_set_string(&context, *key, *value)?;
            }
            fsconfig_create(&context)?;
            fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_NOSUID)
        };
        let descriptor =
            create_mount().with_context(|| format!("cannot mount {filesystem} on {}", target.display()))?;
        Ok(Self { target: target.into(), descriptor, is_placeholder: false })
    }

    fn create_placeholder(target: &Path) -> anyhow::Result<Self> {
        Ok(Self { is_placeholder: true, ..Self::create("tmpfs", target, &[("mode", "755")])? })
    }

    /// Returns a mount that covers `path` with an empty directory, or with a file that cannot be opened.
    fn create_mask(path: &Path) -> anyhow::Result<Self> {
        if path.is_dir() {
            return Self::create_placeholder(path);
        }
        Self::bind(Path::new("/dev/null"), path, MountAttrFlags::MOUNT_ATTR_RDONLY | MountAttrFlags::MOUNT_ATTR_NODEV)
    }

    fn attach(&self) -> io::Result<()> {
        if !self.target.exists() {
            if FileType::from_raw_mode(fstat(&self.descriptor)?.st_mode).is_dir() {
                fs::create_dir_all(&self.target)?;
            } else {
                create_parent_directory(&self.target)?;
                File::create_new(&self.target)?;
            }
        }
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        Ok(move_mount(&self.descriptor, "", open_without_symlinks(&self.target)?, "", flags)?)
    }
}

fn create_parent_directory(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Appends to `private_paths` the entries below `directory` that this user can read but that are not world-readable.
fn find_private_paths(directory: &Path, max_depth: usize, private_paths: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|file_type| file_type.is_symlink()) {
            continue;
        }
        let Ok(metadata) = entry.metadata() else { continue };
        let (public_bits, required_access) =
            if metadata.is_dir() { (0o005, Access::EXEC_OK) } else { (0o004, Access::READ_OK) };
        if metadata.mode() & public_bits != public_bits {
            private_paths.extend(Some(entry.path()).filter(|path| access(path, required_access).is_ok()));
        } else if metadata.is_dir() && max_depth > 1 {
            find_private_paths(&entry.path(), max_depth - 1, private_paths);
        }
    }
}

/// Returns the mounts of `view` in the order in which to attach them.
fn prepare_mounts(view: &FilesystemView, memory_limit: Size) -> anyhow::Result<Vec<DetachedMount>> {
    let writable = MountAttrFlags::empty();
    let shm_size = memory_limit.0.to_string();
    let mut mounts = vec![
        DetachedMount::create("proc", Path::new("/proc"), &[])?,
        DetachedMount::create("devpts", Path::new("/dev/pts"), &[("ptmxmode", "666")])?,
        DetachedMount::create("tmpfs", Path::new(SHM_DIRECTORY), &[("size", &shm_size)])?,
    ];
    for device in DEVICES.iter().map(Path::new).filter(|device| device.exists()) {
        mounts.push(DetachedMount::bind(device, device, writable)?);
    }
    for (path, is_writable) in &view.bind_mounts {
        let attributes = if *is_writable { writable } else { MountAttrFlags::MOUNT_ATTR_RDONLY };
        mounts.push(DetachedMount::bind(path, path, attributes)?);
    }

    for directory in &view.hidden_directories {
        // Each ancestor becomes a mount point, which cannot be renamed. Otherwise a tenant could rename an ancestor,
        // and the directory would not be masked for later processes.
        for ancestor in directory.ancestors().skip(1) {
            if view.find_mount(ancestor).is_some_and(|(mount, is_writable)| is_writable && mount != ancestor) {
                mounts.push(DetachedMount::bind(ancestor, ancestor, writable)?);
            }
        }
        if directory.ancestors().any(|ancestor| view.bind_mounts.contains_key(ancestor)) {
            mounts.push(DetachedMount::create_placeholder(directory)?);
        }
    }
    // `/proc/keys` lists the keys of the agent's user.
    let mut private_paths = Vec::from_iter(Some(PathBuf::from("/proc/keys")).filter(|path| path.exists()));
    for (directory, max_depth) in PRIVATE_FILE_SEARCHES {
        if let Ok(directory) = fs::canonicalize(directory) {
            find_private_paths(&directory, *max_depth, &mut private_paths);
        }
    }
    private_paths.retain(|path| !view.opened_paths.iter().any(|opened_path| path.starts_with(opened_path)));
    for path in &private_paths {
        mounts.push(DetachedMount::create_mask(path)?);
    }
    mounts.sort_by(|first, second| first.target.cmp(&second.target));
    Ok(mounts)
}

/// Replaces the root of this mount namespace with one that holds only `view`, `/dev` and `/proc`.
pub fn pivot_into_view(view: &FilesystemView, memory_limit: Size) -> anyhow::Result<()> {
    let mounts = prepare_mounts(view, memory_limit)?;
    // The new root needs a mount point. `/dev` can be covered, because every source below it has been cloned.
    let root = DetachedMount::create_placeholder(Path::new("/dev"))?;
    root.attach()?;
    rustix::process::fchdir(&root.descriptor)?;
    // The host's root is unmounted first, so that none of the paths used below can resolve into it.
    rustix::process::pivot_root(".", ".").context("cannot change the root directory")?;
    unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")?;

    // `/tmp` stays read-only: a result that was written to a private `/tmp` would be lost without an error.
    fs::create_dir("/tmp")?;
    for mount in &mounts {
        mount.attach().with_context(|| format!("cannot mount {}", mount.target.display()))?;
    }
    let device_symlinks = DEVICE_SYMLINKS.iter().map(|(link, target)| (Path::new(link), Path::new(target)));
    for (link, target) in view.symlinks.iter().map(|(link, target)| (&**link, &**target)).chain(device_symlinks) {
        if !link.is_symlink() {
            let created = create_parent_directory(link).and_then(|()| symlink(target, link));
            created.with_context(|| format!("cannot create the symbolic link {}", link.display()))?;
        }
    }
    for placeholder in mounts.iter().chain([&root]).filter(|mount| mount.is_placeholder) {
        set_mount_attributes(placeholder.descriptor.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY, false)?;
    }
    Ok(())
}

/// Enters mount and IPC namespaces that hide other users' processes and shared memory. Requires root, and does not
/// allocate.
pub fn unshare_proc_and_shm(shm_options: &CStr) -> io::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC)?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    mount("proc", "/proc", "proc", flags | MountFlags::NOEXEC, c"hidepid=invisible")?;
    Ok(mount("tmpfs", SHM_DIRECTORY, "tmpfs", flags, shm_options)?)
}
