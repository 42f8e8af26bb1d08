use super::*;

test_on_each_file_system!(
    commit_publishes_only_the_accepted_attempts,
    task_may_write_many_files,
    compressed_files_round_trip,
    overwrite_replaces_only_earlier_output,
    dropped_job_leaves_earlier_output,
    rejected_commit_leaves_earlier_output,
    second_of_two_concurrent_saves_fails,
);

fn commit_publishes_only_the_accepted_attempts(fixture: &Fixture) {
    let (job, config) = fixture.start_save("out", CREATE_NEW).unwrap();
    let first = fixture.write_task_file(&config, create_attempt(9, 0), ".txt", "flint");
    fixture.write_task_file(&config, create_attempt(1, 1), ".txt", "speculative");
    let second = fixture.write_task_file(&config, create_attempt(2, 1), ".txt", "steel");
    assert!(fixture.list_files("@/out").is_err());

    job.commit(&[first.clone(), second.clone()], &|| Ok(())).unwrap();
    assert_eq!(fixture.read_files("@/out"), ["flint", "steel"]);
    assert_eq!(fixture.list_stored_names("out"), [SUCCESS_FILE, &first.name, &second.name]);
    assert_eq!(fixture.list_stored_names(""), ["out"]);
}

fn task_may_write_many_files(fixture: &Fixture) {
    let (job, config) = fixture.start_save("out", CREATE_NEW).unwrap();
    let files = [".a", ".b"].map(|suffix| fixture.write_task_file(&config, create_attempt(0, 0), suffix, suffix));
    job.commit(&files, &|| Ok(())).unwrap();
    assert_eq!(fixture.read_files("@/out"), [".a", ".b"]);
}

fn compressed_files_round_trip(fixture: &Fixture) {
    for (compression, extension) in [(Compression::Gzip, "gz"), (Compression::Bzip2, "bz2"), (Compression::Zstd, "zst")]
    {
        let (job, config) = fixture.start_save("out", OVERWRITE).unwrap();
        let mut writer =
            TaskFileWriter::create(&fixture.registry, &config, create_attempt(0, 0), ".csv", Some(compression))
                .unwrap();
        writer.write_all(b"flint").unwrap();
        job.commit(&[writer.finish().unwrap()], &|| Ok(())).unwrap();
        assert_eq!(fixture.read_files(&format!("@/out/part-00000*.csv.{extension}")), ["flint"]);
    }
}

fn overwrite_replaces_only_earlier_output(fixture: &Fixture) {
    fixture.save_texts("out", OVERWRITE, &["1", "2", "3"]).unwrap();
    assert_fails_with(fixture.save_texts("out", CREATE_NEW, &["4"]), "/out: this path exists already");
    fixture.save_texts("out", OVERWRITE, &["5"]).unwrap();
    assert_eq!(fixture.read_files("@/out"), ["5"]);
    assert_eq!(fixture.list_stored_names("out").len(), 2);

    for name in ["out/readme", "file", "no-success/part-00000"] {
        fixture.write_file(name, "keep");
    }
    for path in ["out", "file", "no-success"] {
        assert_fails_with(fixture.save_texts(path, OVERWRITE, &["6"]), "is not an earlier save");
    }
    assert_eq!(fixture.read_files("@/*"), ["keep", "keep", "5", "keep"]);
}

fn dropped_job_leaves_earlier_output(fixture: &Fixture) {
    fixture.save_texts("out", CREATE_NEW, &["old"]).unwrap();
    let (job, config) = fixture.start_save("out", OVERWRITE).unwrap();
    fixture.write_task_file(&config, create_attempt(0, 0), "", "new");
    assert_eq!(fixture.read_files("@/out,@/out/part-*"), ["old", "old"]);

    drop(job);
    assert_eq!(fixture.read_files("@/out"), ["old"]);
    assert_eq!(fixture.list_stored_names("out").len(), 2);
    assert_eq!(fixture.list_stored_names(""), ["out"]);
}

fn rejected_commit_leaves_earlier_output(fixture: &Fixture) {
    fixture.save_texts("out", CREATE_NEW, &["old"]).unwrap();
    let (job, config) = fixture.start_save("out", OVERWRITE).unwrap();
    let file = fixture.write_task_file(&config, create_attempt(0, 0), "", "new");
    let error = job.commit(&[file], &|| Err("the driver was replaced".into())).unwrap_err();
    assert_eq!((error.kind, &*error.message), (ErrorKind::CommitRejected, "the driver was replaced"));
    assert_eq!(fixture.read_files("@/out"), ["old"]);
    assert_eq!(fixture.list_stored_names("out").len(), 2);
}

fn second_of_two_concurrent_saves_fails(fixture: &Fixture) {
    let (job, config) = fixture.start_save("out", CREATE_NEW).unwrap();
    fixture.save_texts("out", CREATE_NEW, &["first"]).unwrap();
    let file = fixture.write_task_file(&config, create_attempt(0, 0), "", "second");
    assert_fails_with(job.commit(&[file], &|| Ok(())), "`overwrite`");
    assert_eq!(fixture.read_files("@/out"), ["first"]);
    assert_eq!(fixture.list_stored_names("out").len(), 2);
}

#[test]
fn commit_fails_if_an_object_is_missing() {
    let fixture = Fixture::in_object_store();
    let (job, config) = fixture.start_save("out", CREATE_NEW).unwrap();
    let file = fixture.write_task_file(&config, create_attempt(0, 0), "", "flint");
    let missing_file = PendingFile { name: "part-00001".into(), attempt_id: 1 };
    assert_fails_with(
        job.commit(&[file, missing_file], &|| Ok(())),
        "cannot save here: the part file part-00001 is missing",
    );
    assert_eq!(fixture.list_stored_names(""), [""; 0]);
}

#[test]
fn names_on_disk_sort_in_partition_order() {
    let fixture = Fixture::on_disk();
    let (job, config) = fixture.start_save("out", CREATE_NEW).unwrap();
    let files = [7, 100_000].map(|partition| {
        fixture.write_task_file(&config, TaskAttempt { id: 0, partition, partition_count: 100_001 }, ".csv", "")
    });
    job.commit(&files, &|| Ok(())).unwrap();
    assert_eq!(fixture.list_stored_names("out"), ["_SUCCESS", "part-000007.csv", "part-100000.csv"]);
}

#[test]
fn save_removes_the_staging_directory_of_a_killed_driver() {
    let fixture = Fixture::on_disk();
    fixture.write_file(".firesteel-saving-killed/lock", "");
    fixture.save_texts("out", CREATE_NEW, &[]).unwrap();
    assert_eq!(fixture.list_stored_names(""), ["out"]);
}

#[test]
fn object_store_output_has_format_1() {
    let fixture = Fixture::in_object_store();
    let (job, config) = fixture.start_save("out", CREATE_NEW).unwrap();
    let file = fixture.write_task_file(&config, create_attempt(42, 3), ".csv", "");
    job.commit(&[file], &|| Ok(())).unwrap();
    let expected = format!(r#"{{"firesteel_save":1,"parts":["part-00003-fs{:016x}-42.csv"]}}"#, config.save_id);
    assert_eq!(fixture.read_files("@/out/_SUCCESS"), [expected]);
}

#[test]
fn incomplete_object_store_output_is_not_read_and_may_be_saved_again() {
    let fixture = Fixture::in_object_store();
    fixture.write_file("killed/part-00000-fs0123456789abcdef-7", "old");
    for input in ["@/killed", "@/killed/part-*", "@/*"] {
        assert_fails_with(fixture.list_files(input), "/killed: this save has not finished");
    }
    fixture.save_texts("killed", CREATE_NEW, &["new"]).unwrap();
    assert_eq!(fixture.read_files("@/killed"), ["new"]);
    assert_eq!(fixture.list_stored_names("killed").len(), 2);
}

#[test]
fn manifest_is_validated_unless_another_program_wrote_it() {
    let fixture = Fixture::in_object_store();
    fixture.write_file("out/part-00000", "flint");
    fixture.write_file("out/_SUCCESS", r#"{"committer": "magic"}"#);
    assert_eq!(fixture.read_files("@/out"), ["flint"]);
    fixture.write_file("out/_SUCCESS", r#"{"firesteel_save": 1, "parts": ["part-00000", "part-00001"]}"#);
    assert_fails_with(fixture.list_files("@/out"), "the committed part file part-00001 is missing");
    fixture.write_file("out/_SUCCESS", r#"{"firesteel_save": 2}"#);
    assert_fails_with(fixture.list_files("@/out"), "this output has format 2");
}
