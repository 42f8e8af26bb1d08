//! Tests of the crate's interface. Most run on both the local disk and an in-memory object store.

/// Runs each of the named functions, which take a [`Fixture`], as one test for each file system.
macro_rules! test_on_each_file_system {
    ($($name:ident),* $(,)?) => {
        mod on_disk {
            $(#[test]
            fn $name() {
                super::$name(&super::Fixture::on_disk());
            })*
        }

        mod in_object_store {
            $(#[test]
            fn $name() {
                super::$name(&super::Fixture::in_object_store());
            })*
        }
    };
}

mod commit;
mod listing;
mod reading;
mod retries;

use crate::object::ObjectFileSystem;
use crate::*;
use object_store::memory::InMemory;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tempfile::TempDir;

const CREATE_NEW: OutputOptions = OutputOptions { overwrite: false, durability: Durability::Synced };
const OVERWRITE: OutputOptions = OutputOptions { overwrite: true, durability: Durability::Cached };

/// An empty directory on one file system. The methods take names relative to it.
struct Fixture {
    registry: FileSystemRegistry,
    root: PathBuf,
    _temp_directory: Option<TempDir>,
}

impl Fixture {
    fn on_disk() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self {
            registry: FileSystemRegistry::new(&|| ()),
            root: directory.path().into(),
            _temp_directory: Some(directory),
        }
    }

    fn in_object_store() -> Self {
        let registry = FileSystemRegistry::new(&|| panic!("only the store's client should retry"));
        registry.register_file_system(Arc::new(ObjectFileSystem {
            root: "s3://bucket/".into(),
            store: Arc::new(InMemory::new()),
            convert_error: io::Error::other,
        }));
        Self { registry, root: "s3://bucket/root".into(), _temp_directory: None }
    }

    fn get_file_system(&self) -> Arc<dyn FileSystem> {
        self.registry.locate_path(&self.root).unwrap().file_system
    }

    fn write_file(&self, name: &str, contents: impl AsRef<[u8]>) {
        let file_system = self.get_file_system();
        let path = self.root.join(name);
        file_system.create_directory(path.parent().unwrap()).unwrap();
        let mut writer = file_system.create_file(&path, Durability::Cached).unwrap();
        writer.write_all(contents.as_ref()).unwrap();
        writer.finish().unwrap();
    }

    /// Lists `input`, in which each `@` stands for the fixture's directory.
    fn list_files(&self, input: &str) -> Result<Vec<InputFile>> {
        list_input_files(&self.registry, Path::new(&input.replace('@', self.root.to_str().unwrap())))
    }

    fn list_names(&self, input: &str) -> Vec<String> {
        let get_name = |file: &InputFile| file.path().strip_prefix(&self.root).unwrap().to_str().unwrap().into();
        self.list_files(input).unwrap().iter().map(get_name).collect()
    }

    fn read_files(&self, input: &str) -> Vec<String> {
        let read_file = |file: &InputFile| io::read_to_string(self.registry.open_decompressed(file).unwrap()).unwrap();
        self.list_files(input).unwrap().iter().map(read_file).collect()
    }

    /// Returns all children of `directory`, including hidden and uncommitted ones.
    fn list_stored_names(&self, directory: &str) -> Vec<String> {
        let listing = self.get_file_system().list_directory(&self.root.join(directory)).unwrap();
        listing.unwrap_or_default().into_keys().map(|name| name.into_string().unwrap()).collect()
    }

    fn start_save(&self, directory: &str, options: OutputOptions) -> Result<(OutputJob, OutputConfig)> {
        let mut job = OutputJob::new(&self.registry, &self.root.join(directory), options)?;
        let config = job.set_up()?;
        Ok((job, config))
    }

    fn write_task_file(&self, config: &OutputConfig, attempt: TaskAttempt, suffix: &str, text: &str) -> PendingFile {
        let mut writer = TaskFileWriter::create(&self.registry, config, attempt, suffix, None).unwrap();
        writer.write_all(text.as_bytes()).unwrap();
        writer.finish().unwrap()
    }

    /// Saves one part file for each of `texts`.
    fn save_texts(&self, directory: &str, options: OutputOptions, texts: &[&str]) -> Result<()> {
        let (job, config) = self.start_save(directory, options)?;
        let mut files = Vec::new();
        for (partition, text) in texts.iter().enumerate() {
            files.push(self.write_task_file(&config, create_attempt(partition as u64, partition), "", text));
        }
        job.commit(&files, &|| Ok(()))
    }
}

fn create_attempt(id: u64, partition: usize) -> TaskAttempt {
    TaskAttempt { id, partition, partition_count: 10 }
}

#[track_caller]
fn assert_fails_with<T>(result: Result<T>, expected: &str) {
    let Err(error) = result else { panic!("expected an error that contains {expected:?}") };
    assert!(error.to_string().contains(expected), "expected {expected:?}, found: {error}");
}
