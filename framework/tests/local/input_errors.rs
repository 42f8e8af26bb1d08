//! Files that cannot be read for a moment, and the input that the error of a closure names.

use firesteel::{Context, Data, Rdd, Result};
use std::{fs, ops::RangeInclusive, thread, time::Duration};

#[test]
fn job_waits_for_an_input_directory_that_is_renamed_away() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let [input, moved] = ["input", "moved"].map(|name| directory.path().join(name));
    fs::create_dir(&input)?;
    fs::write(input.join("lines"), "line\n".repeat(1000))?;
    let lines = Context::local(2).text_file(&input);
    lines.num_partitions()?;

    fs::rename(&input, &moved)?;
    let job = lines.count_async();
    thread::sleep(Duration::from_millis(300));
    fs::rename(&moved, &input)?;
    assert_eq!(job.join()?, 1000);
    Ok(())
}

#[test]
fn first_listing_waits_for_an_input_directory_that_is_renamed_away() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let [input, moved] = ["input", "moved"].map(|name| directory.path().join(name));
    fs::create_dir(&moved)?;
    fs::write(moved.join("lines"), "line\n".repeat(1000))?;
    let lines = Context::local(2).text_file(&input);

    let job = thread::spawn(move || lines.count());
    thread::sleep(Duration::from_millis(100));
    fs::rename(&moved, &input)?;
    assert_eq!(job.join().unwrap()?, 1000);
    Ok(())
}

/// Returns the first line of the error of `rdd.count()`, from the input that it names on.
fn get_reported_input<T: Data>(rdd: Rdd<T>) -> String {
    let error = rdd.count().unwrap_err().to_string();
    let (_, input) = error.lines().next().unwrap().split_once("while processing ").unwrap_or_else(|| panic!("{error}"));
    input.trim_end_matches(')').into()
}

#[track_caller]
fn parse_range(input: &str, unit: &str, file_name: &str) -> RangeInclusive<usize> {
    match Vec::from_iter(input.split(' '))[..] {
        [found_unit, first, "to", last, "of", path] if found_unit == unit && path.ends_with(file_name) => {
            first.parse().unwrap()..=last.parse().unwrap()
        }
        _ => panic!("expected {unit} of {file_name}, found {input}"),
    }
}

#[test]
fn closure_error_names_the_file_and_lines() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("numbers");
    let text = String::from_iter((1..=5000).map(|number| format!("{number}\n")));
    fs::write(&path, &text)?;
    let sc = Context::local(2);
    let inputs = [
        get_reported_input(sc.text_file(&path).map(|line| assert!(line != "4321"))),
        get_reported_input(sc.text_file(&path).try_map(|line| Ok(line.replace("4321", "x").parse::<u32>()?))),
        get_reported_input(sc.json_lines_file::<u32>(&path).map(|number| assert!(*number != 4321))),
        get_reported_input(sc.csv_file::<(u32,)>(&path).map(|(number,)| assert!(*number != 4321))),
    ];
    for input in inputs {
        let lines = parse_range(&input, "lines", "numbers");
        assert!(lines.contains(&4321) && lines.count() < 200, "{input}");
    }

    // These closures run after the file has been read, so the error names the whole split.
    let cached = sc.text_file(&path).cache();
    cached.count()?;
    let inputs = [
        get_reported_input(cached.map(|line| assert!(line != "4321"))),
        get_reported_input(sc.text_file(&path).map_partitions(|lines| [assert!(!lines.contains(&"4321".into()))])),
    ];
    for input in inputs {
        assert!(parse_range(&input, "bytes", "numbers").contains(&text.find("4321").unwrap()), "{input}");
    }
    Ok(())
}

#[test]
fn closure_error_names_one_of_the_small_files_that_share_a_partition() -> Result<()> {
    let directory = tempfile::tempdir()?;
    for number in 100..500 {
        fs::write(directory.path().join(format!("file-{number}")), format!("{number}\n"))?;
    }
    let sc = Context::local(2);
    let inputs = [
        get_reported_input(sc.text_file(&directory).map(|line| assert!(line != "321"))),
        get_reported_input(sc.json_lines_file::<u32>(&directory).map(|number| assert!(*number != 321))),
        get_reported_input(sc.csv_file::<(u32,)>(&directory).map(|(number,)| assert!(*number != 321))),
        get_reported_input(sc.whole_text_files(&directory).map(|(_, text)| assert!(text != "321\n"))),
        get_reported_input(sc.binary_files(&directory).map(|(_, bytes)| assert!(bytes != b"321\n"))),
        get_reported_input(sc.binary_records(&directory, 4).map(|bytes| assert!(bytes != b"321\n"))),
    ];
    assert!(inputs.iter().all(|input| input.ends_with("/file-321") && !input.contains("files, from")), "{inputs:#?}");
    Ok(())
}
