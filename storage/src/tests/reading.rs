use super::*;
use std::io::Read;

test_on_each_file_system!(
    read_starts_at_its_range_and_may_pass_its_end,
    changed_file_is_not_read,
    splits_cover_each_file_once,
);

fn read_starts_at_its_range_and_may_pass_its_end(fixture: &Fixture) {
    // In an object store this takes a multipart upload, and several range requests. The period is a prime, so bytes
    // from a wrong offset differ.
    let contents = Vec::from_iter(0..251_u8).repeat(150_000);
    fixture.write_file("large", &contents);
    let file = &fixture.list_files("@/large").unwrap()[0];
    let length = contents.len() as u64;
    for range in [0..0, 0..length, 7..300, 1000..(21 << 20), length - 1..u64::MAX, length..length] {
        let mut bytes = Vec::new();
        fixture.registry.open_range(file, range.clone()).unwrap().read_to_end(&mut bytes).unwrap();
        assert!(bytes == contents[range.start as usize..], "{range:?}");
    }
}

fn changed_file_is_not_read(fixture: &Fixture) {
    fixture.write_file("log", "flint");
    let file = &fixture.list_files("@/log").unwrap()[0];
    fixture.write_file("log", "flint and steel");
    let error = fixture.registry.open_range(file, 0..5).and_then(io::read_to_string).unwrap_err();
    assert!(error.to_string().starts_with("the file changed"), "{error}");
}

fn splits_cover_each_file_once(fixture: &Fixture) {
    for (name, length) in [("a", 10), ("b", 10), ("c", 180), ("d.gz", 50)] {
        fixture.write_file(name, "x".repeat(length));
    }
    let may_split = |file: &InputFile| Ok(file.detect_compression().is_none());
    let plan = SplitPlan::from_files(fixture.list_files("@").unwrap(), 4, &may_split).unwrap();
    let prefix = format!("{}/", fixture.root.display());
    let describe_partition = |splits: &Vec<FileSplit>| {
        Vec::from_iter(splits.iter().map(FileSplit::describe)).join(", ").replace(&prefix, "")
    };
    assert_eq!(
        Vec::from_iter(plan.partitions.iter().map(describe_partition)),
        ["a, b, bytes 0 to 80 of c", "bytes 80 to 180 of c", "d.gz"]
    );
    assert_eq!(plan.estimated_bytes, 400);
}
