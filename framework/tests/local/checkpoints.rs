use crate::create_seeded_config;
use firesteel::{Context, Result};
use proptest::prelude::*;
use serde::{Deserialize, Serialize};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{collections::BTreeMap, fs, path::PathBuf};
use tempfile::TempDir;

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
enum Sample {
    Unit,
    Fields { small: (u8, u16, u32, u64, u128), signed: (i8, i16, i32, i64, i128), floats: (f32, f64) },
    Rest((), bool, char, Option<String>, Option<u8>, BTreeMap<u8, Vec<u8>>),
}

fn create_samples() -> [Sample; 3] {
    let fields = Sample::Fields { small: (1, 2, 3, 4, 5), signed: (-1, -2, -3, -4, -5), floats: (0.5, -0.25) };
    [Sample::Unit, fields, Sample::Rest((), true, '🔥', Some("é".into()), None, [(1, vec![2])].into())]
}

/// Writes a checkpoint with one part file, and returns its temporary directory and its path.
fn write_checkpoint(sc: &Context) -> Result<(TempDir, PathBuf)> {
    let temp_directory = tempfile::tempdir()?;
    sc.set_checkpoint_dir(&temp_directory)?;
    Ok((temp_directory, sc.parallelize_into(create_samples(), 1).checkpoint()?))
}

#[test]
fn checkpoint_is_computed_once_and_preserves_the_partitioner() -> Result<()> {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let (sc, temp_directory) = (Context::local(2), tempfile::tempdir()?);
    let sums = sc.parallelize(0..100).map(|n| (n % 10, *n)).reduce_by_key(|a, b| a + b);
    let sums = sums.filter(|_| CALLS.fetch_add(1, Ordering::SeqCst) < 100);
    assert!(sums.checkpoint().unwrap_err().to_string().contains("set_checkpoint_dir"));
    let earlier_child = sums.values();
    let before = earlier_child.collect()?;

    sc.set_checkpoint_dir(&temp_directory)?;
    assert_eq!(sums.checkpoint()?, sums.checkpoint()?);
    let shuffled = sc.metrics()?.shuffled_bytes;
    assert_eq!((earlier_child.collect()?, sums.values().collect()?), (before.clone(), before));
    assert_eq!(sums.join(&sums).count()?, 10);
    assert_eq!((CALLS.load(Ordering::SeqCst), sc.metrics()?.shuffled_bytes), (20, shuffled));
    Ok(())
}

fn decode_hex(hex: &str) -> Vec<u8> {
    let digits = hex.replace('\n', "");
    (0..digits.len()).step_by(2).map(|index| u8::from_str_radix(&digits[index..index + 2], 16).unwrap()).collect()
}

#[test]
fn format_2_matches_the_fixture_and_round_trips() -> Result<()> {
    let sc = Context::local(1);
    let (_temp_directory, directory) = write_checkpoint(&sc)?;
    assert_eq!(fs::read(directory.join("part-00000"))?, decode_hex(include_str!("objects-format-2.hex")));
    assert_eq!(sc.object_file::<Sample>(&directory).collect()?, create_samples());
    Ok(())
}

#[test]
fn different_type_is_rejected_despite_identical_encoding() -> Result<()> {
    mod other_app {
        #[derive(serde::Serialize, serde::Deserialize, Clone)]
        pub struct Celsius(pub f64);
    }
    #[derive(Serialize, Deserialize, Clone)]
    struct Celsius(f64);
    #[derive(Serialize, Deserialize, Clone)]
    struct Fahrenheit(f64);

    let (sc, temp_directory) = (Context::local(1), tempfile::tempdir()?);
    let [a, b] = ["a", "b"].map(|name| temp_directory.path().join(name));
    sc.parallelize([(1_u32, Celsius(1.0))]).save_as_object_file(&a)?;
    sc.parallelize_into([(2_u32, Celsius(2.0))], 2).save_as_object_file(&b)?;
    assert_eq!(sc.object_file::<(u32, other_app::Celsius)>(temp_directory.path().join("*")).keys().collect()?, [1, 2]);
    let error = sc.object_file::<(u32, Fahrenheit)>(&a).count().unwrap_err().to_string();
    assert!(error.contains("the file holds `(u32,Celsius(f64))`, not `(u32,Fahrenheit(f64))`"), "{error}");
    assert!(sc.object_file::<(u64, Celsius)>(&a).count().is_err());
    Ok(())
}

#[test]
fn missing_part_or_unknown_format_is_reported() -> Result<()> {
    let (sc, temp_directory) = (Context::local(1), tempfile::tempdir()?);
    sc.set_checkpoint_dir(&temp_directory)?;
    let directory = sc.parallelize([1, 2]).checkpoint()?;
    let get_error = || sc.object_file::<i32>(&directory).count().unwrap_err().to_string();
    fs::remove_file(directory.join("part-00001"))?;
    assert!(get_error().contains("missing or extra part files"));
    let mut part = fs::read(directory.join("part-00000"))?;
    for format in [1, 3] {
        part[8] = format;
        fs::write(directory.join("part-00000"), &part)?;
        assert!(get_error().contains(&format!("the file has format {format}")));
    }
    Ok(())
}

proptest! {
    #![proptest_config(create_seeded_config(ProptestConfig::default().cases.min(20_000)))]

    #[test]
    fn corrupt_checkpoint_error_names_the_part_file(offset: usize, xor_mask in 1..=255_u8, should_truncate: bool) {
        let sc = Context::local_within(1, 1 << 30);
        let (_temp_directory, directory) = write_checkpoint(&sc)?;
        let mut part = fs::read(directory.join("part-00000"))?;
        let offset = offset % part.len();
        if should_truncate { part.truncate(offset) } else { part[offset] ^= xor_mask }
        fs::write(directory.join("part-00000"), part)?;
        let error = sc.object_file::<Sample>(&directory).collect().unwrap_err().to_string();
        prop_assert!(error.contains("part-00000: ") && !error.contains("panicked"), "{}", error);
    }
}
