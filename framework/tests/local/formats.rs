//! JSON Lines, whole files, binary records, and compressed saves.

use crate::files::{compress_gzip, create_directory_with};
use firesteel::{Compression, Context, JsonOptions, Result, SaveOptions, TextOptions};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
struct Event {
    user: Option<String>,
    spans: Vec<Span>,
}

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
struct Span {
    seconds: f64,
}

#[test]
fn bad_json_line_is_reported_with_its_location_or_skipped() -> Result<()> {
    let sc = Context::local(2);
    let cases = [
        (
            r#"{"spans": [{"seconds": 1}, {"seconds": "2"}]}"#,
            "line 4, column 42, field `spans[1].seconds`: invalid type: string",
        ),
        (r#"{"user": "a"}"#, "line 4, column 13: missing field `spans`"),
        (r#"{"spans": []} x"#, "line 4, column 15: trailing characters"),
        ("{", "line 4, column 1: EOF while parsing an object (each line must hold one complete record"),
    ];
    for ((line, expected), partitions) in cases.into_iter().flat_map(|case| [(case, 1), (case, 50)]) {
        let content = format!("\u{feff}{{\"spans\": []}}\r\n\r\n \r{line}\n{{\"spans\": []}}");
        let directory = create_directory_with(&[("events.jsonl", content.as_bytes())]);
        let mut options = JsonOptions {
            text: TextOptions { min_partitions: Some(partitions), ..Default::default() },
            ..Default::default()
        };
        let error =
            sc.json_lines_file_with::<Event>(directory.path(), options.clone()).count().unwrap_err().to_string();
        assert!(error.contains(&format!("events.jsonl: {expected}")), "{error}");
        let skipped = options.skip_bad_records.insert(sc.accumulator()).clone();
        assert_eq!((sc.json_lines_file_with::<Event>(directory.path(), options).count()?, skipped.value()), (2, 1));
    }
    Ok(())
}

#[test]
fn every_format_round_trips_with_every_compression() -> Result<()> {
    let (sc, temp_directory) = (Context::local(2), tempfile::tempdir()?);
    let event = |n: u32| Event {
        user: n.is_multiple_of(2).then(|| "a\r\nb".into()),
        spans: vec![Span { seconds: 1.0 / f64::from(n) }],
    };
    let events = Vec::from_iter((1..300).map(event));
    // The last partition is empty.
    let rdd = sc.parallelize_into(events.clone(), 2).union(&sc.parallelize([]));
    let compressions = [
        (None, ""),
        (Some(Compression::Gzip), ".gz"),
        (Some(Compression::Bzip2), ".bz2"),
        (Some(Compression::Zstd), ".zst"),
    ];
    for (compression, extension) in compressions {
        let (options, directory) = (SaveOptions { compression, overwrite: true }, temp_directory.path().join("out"));
        assert_eq!(rdd.save_as_json_lines_file_with(&directory, options)?, 299);
        assert!(
            directory.join(format!("part-00002.jsonl{extension}")).exists()
                && sc.json_lines_file::<Event>(&directory).collect()? == events
        );
        rdd.save_as_object_file_with(&directory, options)?;
        assert!(
            directory.join(format!("part-00002{extension}")).exists()
                && sc.object_file::<Event>(&directory).collect()? == events
        );
        rdd.map(|event| event.spans[0].seconds).save_as_text_file_with(&directory, options)?;
        assert_eq!(sc.text_file(&directory).take(2)?, ["1", "0.5"]);
    }
    Ok(())
}

#[test]
fn rdd_without_partitions_saves_only_the_success_file() -> Result<()> {
    let (sc, temp_directory) = (Context::local(1), tempfile::tempdir()?);
    let directory = temp_directory.path().join("a/b");
    sc.empty_rdd::<u8>().save_as_object_file(&directory)?;
    assert_eq!(std::fs::read_dir(&directory)?.count(), 1);
    assert_eq!(
        [
            sc.object_file::<u8>(&directory).count()?,
            sc.text_file(&directory).count()?,
            sc.csv_file::<u8>(&directory).count()?
        ],
        [0; 3]
    );
    Ok(())
}

#[test]
fn whole_file_readers_keep_boms_and_empty_files() -> Result<()> {
    let directory =
        create_directory_with(&[("a", "\u{feff}x\r\n".as_bytes()), ("b", b""), ("c.gz", &compress_gzip("y"))]);
    let (sc, name) = (Context::local(2), |name| directory.path().join(name).display().to_string());
    let expected = [(name("a"), "\u{feff}x\r\n".into()), (name("b"), String::new()), (name("c.gz"), "y".into())];
    assert_eq!(sc.whole_text_files(directory.path()).collect()?, expected);
    assert_eq!(sc.binary_files(directory.path()).values().collect()?[1..], [vec![], compress_gzip("y")]);
    Ok(())
}

#[test]
fn binary_records_are_intact_across_splits() -> Result<()> {
    let (sc, bytes) = (Context::local(2), Vec::from_iter(0..210_u8));
    let directory = create_directory_with(&[("a", &bytes[..140]), ("b", &bytes[140..])]);
    for length in [1, 7, 70] {
        assert_eq!(sc.binary_records(directory.path(), length).collect()?, Vec::from_iter(bytes.chunks(length)));
    }
    let error = sc.binary_records(directory.path(), 4).count().unwrap_err().to_string();
    assert!(error.contains("/b: the file size of 70 bytes is not a multiple of the record length 4"), "{error}");
    Ok(())
}

#[test]
fn small_files_are_grouped_into_few_tasks() -> Result<()> {
    let (sc, directory) = (Context::local(2), tempfile::tempdir()?);
    (0..10_000).try_for_each(|n| std::fs::write(directory.path().join(format!("{n:05}")), format!("{n}\n")))?;
    assert_eq!(sc.json_lines_file::<i32>(&directory).collect()?, Vec::from_iter(0..10_000));
    assert_eq!([sc.text_file(&directory).count()?, sc.whole_text_files(&directory).count()?], [10_000; 2]);
    assert_eq!(sc.metrics()?.tasks, 3 * 32);
    Ok(())
}
