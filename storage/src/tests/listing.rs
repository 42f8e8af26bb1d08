use super::*;
use std::{fs, os::unix};

test_on_each_file_system!(
    directory_lists_its_visible_files_in_path_order,
    glob_matches_each_component,
    existing_path_is_literal,
    list_items_keep_their_order,
    invalid_input_error_names_path_and_cause,
);

fn write_empty_files(fixture: &Fixture, names: &[&str]) {
    for name in names {
        fixture.write_file(name, "");
    }
}

fn directory_lists_its_visible_files_in_path_order(fixture: &Fixture) {
    write_empty_files(fixture, &["d/b", "d/a b", "d/B", "d/_SUCCESS", "d/.hidden", "d/_logs/x", "dd/c", "e/_SUCCESS"]);
    assert_eq!(fixture.list_names("@/d"), ["d/B", "d/a b", "d/b"]);
    assert_eq!(fixture.list_names("@//d/"), ["d/B", "d/a b", "d/b"]);
    assert_eq!(fixture.list_names("@/d/b"), ["d/b"]);
    assert_eq!(fixture.list_names("@/d/_SUCCESS"), ["d/_SUCCESS"]);
    assert_eq!(fixture.list_names("@/e"), [""; 0]);
}

fn glob_matches_each_component(fixture: &Fixture) {
    write_empty_files(fixture, &["a/1.log", "a/2.txt", "a/_3.log", "b/1.log", "c/2.txt", "_d/1.log", "top.log"]);
    assert_eq!(fixture.list_names("@/*/*.log"), ["a/1.log", "b/1.log"]);
    assert_eq!(fixture.list_names("@/*/2.txt"), ["a/2.txt", "c/2.txt"]);
    assert_eq!(fixture.list_names("@/{c,b}"), ["b/1.log", "c/2.txt"]);
    assert_eq!(fixture.list_names("@/[ac]/?.t*"), ["a/2.txt", "c/2.txt"]);
    assert_eq!(fixture.list_names("@/*.log"), ["top.log"]);
}

fn existing_path_is_literal(fixture: &Fixture) {
    write_empty_files(fixture, &["run[1]/a", "run1/a", "x,y", "p,q/a", "open[", "x"]);
    assert_eq!(fixture.list_names("@/run[1]"), ["run[1]/a"]);
    assert_eq!(fixture.list_names("@/run[1]/*"), ["run[1]/a"]);
    assert_eq!(fixture.list_names("@/x,y"), ["x,y"]);
    assert_eq!(fixture.list_names("@/p,q"), ["p,q/a"]);
    assert_eq!(fixture.list_names("@/open["), ["open["]);
}

fn list_items_keep_their_order(fixture: &Fixture) {
    write_empty_files(fixture, &["a", "b", "c"]);
    assert_eq!(fixture.list_names("@/c,@/{b,a},@/c"), ["c", "a", "b", "c"]);
    // This list is longer than any path or key.
    assert_eq!(fixture.list_names(&["@/a"; 1000].join(",")), ["a"; 1000]);
}

fn invalid_input_error_names_path_and_cause(fixture: &Fixture) {
    write_empty_files(fixture, &["d/a", "d/sub/b"]);
    let cases = [
        ("@/missing", "/missing: no file or directory matches"),
        ("@/d/a,@/*/*.csv", "/*/*.csv: no file or directory matches"),
        ("@/d", "/d/sub: the input contains this subdirectory"),
        ("@/d/[a", "/d/[a: error parsing glob"),
        ("@/d/a,", "an input path is empty"),
        ("ftp://host/a", "the scheme ftp:// is not supported"),
        ("s3:/bucket/a", "with two slashes"),
        ("s3:///a", "no valid bucket name"),
    ];
    for (input, expected) in cases {
        assert_fails_with(fixture.list_files(input), expected);
    }
}

#[test]
fn one_list_may_mix_file_systems_and_schemes() {
    let store = Fixture::in_object_store();
    store.write_file("a", "object");
    let disk = Fixture::on_disk();
    disk.write_file("b", "file");
    let input = format!("s3a://bucket/root/a,file://{}/b,S3://bucket/*/a", disk.root.display());
    assert_eq!(store.read_files(&input), ["object", "file", "object"]);
}

#[test]
fn special_files_and_dangling_links_fail_only_if_they_match() {
    let fixture = Fixture::on_disk();
    fixture.write_file("a.txt", "");
    unix::fs::symlink("a.txt", fixture.root.join("b.txt")).unwrap();
    unix::fs::symlink("missing", fixture.root.join("dangling")).unwrap();
    unix::fs::symlink("/dev/null", fixture.root.join("null")).unwrap();
    fs::create_dir(fixture.root.join("empty")).unwrap();
    assert_eq!(fixture.list_names("@/*.txt,@/empty"), ["a.txt", "b.txt"]);
    assert_fails_with(fixture.list_files("@/n*"), "/null: this is a pipe or device");
    assert_fails_with(fixture.list_files("@/*"), "/dangling: No such file or directory");
}
