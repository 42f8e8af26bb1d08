//! Stores uploads with their owners, and deletes unused ones. No file is accessed while the state is locked.
//!
//! For each tenant that has sent an upload, `upload-owners` in the state directory has an empty file `HASH.TENANT`.

use super::SharedState;
use crate::master::state::{ADMINISTRATOR, MasterState, UploadOwner};
use firesteel_protocol::{ProgramHash, StateDirectory};
use parking_lot::Mutex;
use std::fs::{self, File};
use std::time::{Duration, Instant};
use std::{io, path::PathBuf, sync::Arc};
use tokio::task::spawn_blocking;

/// A cleanup scans every upload, so it runs at most once in this interval, however many uploads arrive.
pub(super) const CLEANUP_INTERVAL: Duration = Duration::from_secs(10);

pub struct UploadOwnerFiles {
    directory: PathBuf,
    /// Held while an owner is added or removed, so that a cleanup cannot remove the owner of an upload that has just
    /// been sent again.
    update_lock: Mutex<()>,
    next_cleanup_at: Mutex<Instant>,
}

impl UploadOwnerFiles {
    pub fn in_home(home: &StateDirectory) -> Self {
        Self {
            directory: home.path().join("upload-owners"),
            update_lock: Mutex::new(()),
            next_cleanup_at: Mutex::new(Instant::now()),
        }
    }

    fn get_path(&self, owner: &UploadOwner) -> PathBuf {
        self.directory.join(format!("{}.{}", owner.hash, owner.tenant))
    }

    pub fn list_owners(&self) -> impl Iterator<Item = UploadOwner> + use<> {
        fs::read_dir(&self.directory).into_iter().flatten().flatten().filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            let (hash, tenant) = name.split_once('.')?;
            Some(UploadOwner { hash: hash.into(), tenant: tenant.into() })
        })
    }
}

impl SharedState {
    /// Stores an upload from `tenant`, and records that tenant as an owner of it.
    pub async fn store_program<E>(
        self: &Arc<Self>,
        tenant: &str,
        content: impl futures_util::Stream<Item = Result<bytes::Bytes, E>>,
    ) -> anyhow::Result<ProgramHash>
    where
        E: std::error::Error + Send + Sync + 'static,
    {
        self.clean_up_uploads_if_due(Instant::now()).await;
        let hash = self.programs.store(content).await?;
        if tenant != ADMINISTRATOR {
            let shared = self.clone();
            let owner = UploadOwner { hash: hash.to_string(), tenant: tenant.into() };
            spawn_blocking(move || shared.store_upload_owner(owner)).await??;
        }
        Ok(hash)
    }

    fn store_upload_owner(&self, owner: UploadOwner) -> io::Result<()> {
        let files = &self.upload_owner_files;
        fs::create_dir_all(&files.directory)?;
        let update_guard = files.update_lock.lock();
        File::create(files.get_path(&owner))?;
        self.lock().state.add_upload_owner(owner);
        drop(update_guard);
        File::open(&files.directory)?.sync_all()
    }

    pub(super) async fn clean_up_uploads_if_due(self: &Arc<Self>, now: Instant) {
        {
            let mut next_cleanup_at = self.upload_owner_files.next_cleanup_at.lock();
            if now < *next_cleanup_at {
                return;
            }
            *next_cleanup_at = now + CLEANUP_INTERVAL;
        }
        let shared = self.clone();
        let _ = spawn_blocking(move || shared.clean_up_uploads()).await;
    }

    /// Deletes the unused uploads, and the owners of all uploads that no longer exist.
    fn clean_up_uploads(&self) {
        self.programs.remove_unused(&self.read(MasterState::list_needed_programs));
        let files = &self.upload_owner_files;
        for owner in files.list_owners() {
            let _update_guard = files.update_lock.lock();
            if !self.programs.contains(&owner.hash) {
                let _ = fs::remove_file(files.get_path(&owner));
                self.lock().state.remove_upload_owner(&owner);
            }
        }
    }
}
