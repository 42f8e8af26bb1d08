//! Downloads an app's uploads from the master, and copies the files of `submit --file` into the app's directory.

use crate::agent::AgentState;
use crate::agent::sandbox::{copy_program, create_directory, list_missing_parents};
use anyhow::{Context, ensure};
use backon::Retryable;
use firesteel_protocol::{ClientError, ProgramHash, RETRY_BACKOFF, mesos::CommandInfo};
use std::path::{Path, PathBuf};
use std::{fs, io, sync::atomic::Ordering, time::Duration};

/// Longer than for other requests, because each attempt may transfer a large file.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);
/// The total of the delays between the attempts of one download.
const MAX_TOTAL_RETRY_DELAY: Duration = Duration::from_secs(30);

impl AgentState {
    /// Returns the local path of the upload `hash`, which belongs to `command`. Downloads it first if necessary.
    pub async fn fetch_upload(&self, hash: &ProgramHash, command: &CommandInfo) -> anyhow::Result<PathBuf> {
        if self.programs.find(hash).is_none() {
            // Only an agent that does not share the master's state directory gets here, so it can download again any
            // upload that this call removes.
            self.programs.remove_unused(
                &command.program.iter().chain(command.files.values()).map(ToString::to_string).collect(),
            );
            // The master rejects the agent's token until the agent has re-registered.
            let is_transient =
                |error: &ClientError| error.is_transient() || matches!(error, ClientError::Unauthorized(_));
            let backoff = RETRY_BACKOFF.with_max_delay(MAX_RETRY_DELAY).with_total_delay(Some(MAX_TOTAL_RETRY_DELAY));
            let download = (|| self.download_upload(hash)).retry(backoff).sleep(tokio::time::sleep).when(|error| {
                !self.is_stopping.load(Ordering::Relaxed) && error.downcast_ref().is_some_and(is_transient)
            });
            download.await.with_context(|| format!("cannot download upload {hash} to the agent"))?;
        }
        self.programs.find(hash).with_context(|| format!("upload {hash} has been removed"))
    }

    /// Downloads the upload `hash`. There is no total timeout, provided that bytes keep arriving.
    async fn download_upload(&self, hash: &ProgramHash) -> anyhow::Result<()> {
        let master = self.master.lock().clone();
        let response = master.download(&format!("/api/programs/{hash}")).await?;
        let chunks = futures_util::stream::try_unfold((master, response), |(master, mut response)| async move {
            let chunk = master.read_chunk(&mut response).await?;
            Ok::<_, ClientError>(chunk.map(|chunk| (chunk, (master, response))))
        });
        ensure!(
            self.programs.store(chunks).await? == *hash,
            "the downloaded content does not have the expected hash {hash}"
        );
        Ok(())
    }

    /// Copies the files of `command` into `files_directory`. Returns the command's working directory, or `None` if one
    /// of the files is missing there or has different content.
    pub async fn stage_files(&self, command: &CommandInfo, files_directory: PathBuf) -> anyhow::Result<Option<String>> {
        let mut directory = command.working_directory.clone();
        for (name, hash) in &command.files {
            let copy_path = files_directory.join(name);
            if !copy_path.exists() {
                let upload_path = self.fetch_upload(hash, command).await?;
                list_missing_parents(
                    files_directory.parent().expect("the files directory is inside the app's directory"),
                    &format!("files/{name}"),
                )
                .try_for_each(|directory| create_directory(&directory, 0o755))?;
                let copy_task = tokio::task::spawn_blocking(move || copy_atomically(&upload_path, &copy_path));
                copy_task.await?.with_context(|| format!("cannot copy {name}"))?;
            }
            if let Some(original) = directory.as_ref().map(|directory| Path::new(directory).join(name))
                && !self.file_hashes.get_hash(&original).await.is_ok_and(|actual_hash| actual_hash == *hash)
            {
                directory = None;
            }
        }
        Ok(directory)
    }
}

/// Copies `source` to `target` through a temporary file, because another process of the app may be starting
/// concurrently.
pub fn copy_atomically(source: &Path, target: &Path) -> io::Result<()> {
    let temporary_path = target.with_file_name(uuid::Uuid::new_v4().simple().to_string());
    copy_program(source, &temporary_path).and_then(|()| fs::rename(temporary_path, target))
}
