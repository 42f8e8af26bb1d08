use crate::create_seeded_config;
use firesteel::{Context, Result, TextOptions};
use proptest::prelude::*;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use tempfile::{TempDir, tempdir};

pub fn create_directory_with(files: &[(&str, &[u8])]) -> TempDir {
    let directory = tempdir().unwrap();
    for (name, content) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
    }
    directory
}

fn read_lines(path: impl AsRef<Path>, min_partitions: usize) -> Result<Vec<String>> {
    Context::local(2)
        .text_file_with(path, TextOptions { min_partitions: Some(min_partitions), ..Default::default() })
        .collect()
}

fn split_lines(text: &str) -> Vec<String> {
    text.replace("\r\n", "\n").replace('\r', "\n").lines().map(String::from).collect()
}

pub fn compress_gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(text.as_bytes()).and_then(|()| encoder.finish()).unwrap()
}

proptest! {
    #![proptest_config(create_seeded_config(150))]

    #[test]
    fn lines_are_the_same_at_any_partition_count(texts in ["[a🔥\r\n]{0,14}"; 2], bom: bool, partitions in 1..60_usize) {
        let first = format!("{}{}", if bom { "\u{feff}" } else { "" }, texts[0]);
        let directory = create_directory_with(&[("1", first.as_bytes()), ("2", texts[1].as_bytes())]);
        prop_assert_eq!(read_lines(directory.path(), partitions)?, texts.map(|text| split_lines(&text)).concat());
    }
}

#[test]
fn lines_and_terminators_may_span_read_buffers() -> Result<()> {
    for length in (128 << 10) - 2..=(128 << 10) + 1 {
        let text = format!("{}\r\n\r{}\rend", "a".repeat(length), "b".repeat(400_000));
        let directory = create_directory_with(&[("long", text.as_bytes())]);
        for partitions in [1, 2, 7] {
            assert!(
                read_lines(directory.path(), partitions)? == split_lines(&text),
                "{length} bytes, {partitions} partitions"
            );
        }
    }
    Ok(())
}

#[test]
fn compressed_and_utf16_files_are_decoded() -> Result<()> {
    let utf16: Vec<u8> = "\u{feff}é\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big_endian: Vec<u8> = "\u{feff}é\rb\r".encode_utf16().flat_map(u16::to_be_bytes).collect();
    // The member boundary falls inside a multi-byte character.
    let compress_members =
        |compress: fn(&[u8]) -> Vec<u8>| [compress(b"\xc3"), compress(b""), compress(b"\xa9\nb")].concat();
    let bzip2 = |bytes: &[u8]| {
        let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
    };
    let directory = create_directory_with(&[
        ("empty.gz", b""),
        ("two-members.GZ", &[compress_gzip("\u{feff}é\n"), compress_gzip("b\n")].concat()),
        ("a.bz2", &compress_members(bzip2)),
        ("a.zst", &compress_members(|bytes| zstd::encode_all(bytes, 0).unwrap())),
        ("big-endian.zst", &zstd::encode_all(&big_endian[..], 0)?),
        ("notepad.txt", &utf16),
    ]);
    assert_eq!(read_lines(directory.path(), 50)?, ["é", "b"].repeat(5));
    Ok(())
}

#[test]
fn inputs_are_read_in_order_and_existing_paths_are_literal() -> Result<()> {
    let names = ["d/b.log", "d/a.log", "d/c.txt", "d/_SUCCESS", "d/.hidden", "run[1].txt", "run1.txt", "x,y"];
    let directory = create_directory_with(&names.map(|name| (name, name.as_bytes())));
    let read = |pattern: &str| read_lines(pattern.replace('@', directory.path().to_str().unwrap()), 1);
    assert_eq!(read("@/d")?, ["d/a.log", "d/b.log", "d/c.txt"]);
    assert_eq!(read("file://@/*/*.log")?, ["d/a.log", "d/b.log"]);
    assert_eq!(read("@/d/{c,a}.*,@/run?.txt,@/d/_SUCCESS")?, ["d/a.log", "d/c.txt", "run1.txt", "d/_SUCCESS"]);
    assert_eq!([read("@/run[1].txt")?, read("@/x,y")?], [["run[1].txt"], ["x,y"]]);
    Ok(())
}

#[test]
fn unreadable_input_error_names_path_and_cause() {
    let directory = create_directory_with(&[
        ("latin1.txt", b"one\r\ntwo\rcaf\xe9\n"),
        ("cut.gz", &compress_gzip("text")[..15]),
        ("cut.zst", &zstd::encode_all(&b"some text"[..], 0).unwrap()[..12]),
        ("plain.bz2", b"text"),
        ("d/sub/f", b""),
        ("wide", b"\xff\xfe\0\0a\0\0\0"),
    ]);
    let cases = [
        ("missing.txt", "no file or directory matches"),
        ("*.csv", "no file or directory matches"),
        ("latin1.txt", "line 3 (byte 12) is not UTF-8; specify the file's encoding, or enable lossy"),
        ("cut.gz", ""),
        ("cut.zst", ""),
        ("plain.bz2", ""),
        ("wide", "this is UTF-32"),
        ("d", "/sub: the input contains this subdirectory"),
    ];
    for (name, cause) in cases {
        let path = directory.path().join(name);
        for error in [1, 5].map(|partitions| read_lines(&path, partitions).unwrap_err().to_string()) {
            assert!(error.contains(path.to_str().unwrap()) && error.contains(cause), "{error}");
        }
    }
}

#[test]
fn closure_error_reports_the_same_lines_for_every_line_terminator() {
    for terminator in ["\n", "\r", "\r\n"] {
        let directory = create_directory_with(&[("numbers", ["1", "2", "x", ""].join(terminator).as_bytes())]);
        let options = TextOptions { min_partitions: Some(1), ..Default::default() };
        let lines = Context::local(1).text_file_with(directory.path(), options);
        let error = lines.try_map(|line| Ok(line.parse::<u8>()?)).count().unwrap_err().to_string();
        assert!(error.contains(" to 3 of "), "{terminator:?}: {error}");
    }
}

#[test]
fn file_modified_between_actions_fails_the_second() -> Result<()> {
    let directory = create_directory_with(&[("log", b"one\n")]);
    let lines = Context::local(1).text_file(directory.path());
    assert_eq!(lines.count()?, 1);
    fs::write(directory.path().join("log"), "one\ntwo\n")?;
    assert!(lines.count().unwrap_err().to_string().contains("log: the file changed"));
    Ok(())
}

#[test]
fn save_is_atomic_and_does_not_overwrite() -> Result<()> {
    let (temp_directory, numbers) = (tempdir()?, Context::local(2).parallelize_into(1..=2, 3));
    let list_names = |directory: &Path| {
        let mut names =
            Vec::from_iter(fs::read_dir(directory).unwrap().map(|entry| PathBuf::from(entry.unwrap().file_name())));
        names.sort();
        names
    };
    let output_directory = temp_directory.path().join("out");
    numbers.filter(|n| *n < 2 || panic!("too large")).save_as_text_file(&output_directory).unwrap_err();
    assert!(!output_directory.exists());

    assert_eq!(numbers.save_as_text_file(&output_directory)?, 2);
    assert_eq!(
        list_names(&output_directory),
        ["_SUCCESS", "part-00000", "part-00001", "part-00002"].map(PathBuf::from)
    );
    assert!(
        numbers
            .map(|n| n * 10)
            .save_as_text_file(&output_directory)
            .unwrap_err()
            .to_string()
            .contains("exists already")
    );
    assert_eq!(read_lines(&output_directory, 1)?, ["1", "2"]);
    Ok(())
}
