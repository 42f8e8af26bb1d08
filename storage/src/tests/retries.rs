//! A directory on a disk is renamed away, and the retry hook renames it back. No test depends on timing.

use super::*;
use crate::glob::expand_glob;
use crate::listing::append_candidate_files;
use std::fs;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};

const RENAMED_DIRECTORY: &str = "renamed";

/// Returns a fixture whose retry hook renames `RENAMED_DIRECTORY` to `directory`.
fn create_restoring_fixture(directory: &str) -> Fixture {
    let fixture = Fixture::on_disk();
    let [source, target] = [RENAMED_DIRECTORY, directory].map(|name| fixture.root.join(name));
    let restore_directory = Box::leak(Box::new(move || fs::rename(&source, &target).unwrap()));
    Fixture { registry: FileSystemRegistry::new(restore_directory), ..fixture }
}

fn rename_away(fixture: &Fixture, directory: &str) {
    fs::rename(fixture.root.join(directory), fixture.root.join(RENAMED_DIRECTORY)).unwrap();
}

#[test]
fn listing_is_retried() {
    let fixture = create_restoring_fixture("a,b");
    fixture.write_file("a,b/file", "");
    rename_away(&fixture, "a,b");
    assert_eq!(fixture.list_names("@/a,b"), ["a,b/file"]);

    let fixture = create_restoring_fixture("input");
    fixture.write_file("input/file", "");
    for input in ["@/input", "@/input/file", "@/input/*", "@/in*/file"] {
        rename_away(&fixture, "input");
        assert_eq!(fixture.list_names(input), ["input/file"]);
    }
}

#[test]
fn rename_during_a_glob_omits_no_file_silently() {
    for pattern in ["input/*/file", "input/*"] {
        let fixture = Fixture::on_disk();
        fixture.write_file("input/day/file", "");
        let file_system = fixture.get_file_system();
        let candidate = expand_glob(&*file_system, &fixture.root.join(pattern)).unwrap().remove(0);
        rename_away(&fixture, "input");
        let error = append_candidate_files(&*file_system, candidate, &mut Vec::new()).unwrap_err();
        assert_eq!(error.kind, ErrorKind::MissingPath);
    }
}

#[test]
fn mistyped_path_is_retried_only_briefly() {
    static RETRY_COUNT: AtomicUsize = AtomicUsize::new(0);
    let registry = FileSystemRegistry::new(&|| _ = RETRY_COUNT.fetch_add(1, Ordering::Relaxed));
    let fixture = Fixture { registry, ..Fixture::on_disk() };
    assert_fails_with(fixture.list_files("@/mistyped"), "no file or directory matches");
    // Ten delays add up to at least 0.84 s, and the entire backoff has more than 20.
    assert!((1..=10).contains(&RETRY_COUNT.load(Ordering::Relaxed)), "{RETRY_COUNT:?}");
}

#[test]
fn each_step_of_a_save_is_retried() {
    let fixture = create_restoring_fixture("parent");
    let (job, config) = fixture.start_save("parent/out", CREATE_NEW).unwrap();
    rename_away(&fixture, "parent");
    let file = fixture.write_task_file(&config, create_attempt(0, 0), "", "flint");
    rename_away(&fixture, "parent");
    let rename_once = Once::new();
    let guard = || {
        rename_once.call_once(|| rename_away(&fixture, "parent"));
        Ok(())
    };
    job.commit(&[file], &guard).unwrap();
    assert_eq!(fixture.read_files("@/parent/out"), ["flint"]);
}
