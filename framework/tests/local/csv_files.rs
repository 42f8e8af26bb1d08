use crate::create_seeded_config;
use crate::files::{compress_gzip, create_directory_with};
use firesteel::{Compression, Context, CsvOptions, CsvSaveOptions, Data, Result, SaveOptions, TextOptions};
use proptest::prelude::*;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
struct Item {
    item_name: String,
    price: f64,
    stock: Option<u32>,
    is_new: bool,
}

fn create_items() -> [Item; 2] {
    let item = |name: &str, price, stock, is_new| Item { item_name: name.into(), price, stock, is_new };
    [item("flint", 1.5, Some(3), true), item("stéel", -0.25, None, false)]
}

fn create_options(partitions: usize) -> CsvOptions {
    CsvOptions { text: TextOptions { min_partitions: Some(partitions), ..Default::default() }, ..Default::default() }
}

fn read_path<T: Data>(path: &Path, options: CsvOptions) -> Result<Vec<T>> {
    Context::local(2).csv_file_with(path, options).collect()
}

fn read_content<T: Data>(content: impl AsRef<[u8]>, options: CsvOptions) -> Result<Vec<T>> {
    read_path(create_directory_with(&[("items.csv", content.as_ref())]).path(), options)
}

#[test]
fn csv_dialects_give_the_same_records() -> Result<()> {
    let clean = "item_name,price,stock,is_new\nflint,1.5,3,true\nstéel,-0.25,,false\n";
    let variants = [
        clean.into(),
        clean.trim_end().into(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace('\n', "\r"),
        clean.replace(',', "\t"),
        clean.replace(',', "|"),
        clean.replace(',', ", "),
clean.replace(',', ", ").replace("price", "\"price\"").replace("1.5", "\"1.5\""),
        clean.replace(',', ";").replace('.', ","),
        format!("sep=;\n{}", clean.replace(',', ";")),
        clean.replace('\n', ",,\n"),
        format!("\n{}", clean.replace('\n', "\n\n,,,\n  \n\"\",\"\",\"\",\"\"\n")),
        format!("\"Stock\" list, 2024\nprice\n\n{clean}"),
        "Is New,,STOCK,note,Price,ItemName\nTRUE,0, 3 ,\"a,\nb\",1.5,flint\nFalse,1,,,-.25,stéel\n".into(),
        "\u{feff}\"item_name\",\"price\",\"stock\",\"is_new\"\n\"flint\",\"1.5\",\"3\",\"1\"\n\"stéel\",\"-25e-2\",\"\",\"0\"".into(),
    ];
    for variant in &variants {
        for partitions in [1, 4, 500] {
            assert_eq!(
                read_content::<Item>(variant, create_options(partitions))?,
                create_items(),
                "{variant:?} in {partitions}"
            );
        }
    }
    let utf16: Vec<u8> = variants[2].encode_utf16().flat_map(u16::to_le_bytes).collect();
    let directory = create_directory_with(&[
        ("a", &utf16),
        ("b.csv.gz", &compress_gzip(clean)),
        ("c", variants[13].as_bytes()),
        ("d", b""),
        ("e", b"price"),
    ]);
    assert_eq!(
        read_path::<Item>(directory.path(), create_options(9))?,
        [create_items(), create_items(), create_items()].concat()
    );
    Ok(())
}

#[test]
fn tuples_maps_and_flattened_structs_are_deserialized() -> Result<()> {
    #[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
    enum Level {
        Warn,
    }
    #[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
    struct FlattenedRecord {
        level: Level,
        #[serde(flatten)]
        rest: BTreeMap<String, serde_json::Value>,
    }
    let header = |header| CsvOptions { header: Some(header), ..Default::default() };
    assert_eq!(
        read_content::<(u8, (char, Option<u8>))>("1;a;\n2;b;3\n", Default::default())?,
        [(1, ('a', None)), (2, ('b', Some(3)))]
    );
    assert_eq!(read_content::<Vec<u8>>("sep=;\na;b\n1;2\n3;4\n5\n", header(true))?, [vec![1, 2], vec![3, 4], vec![5]]);
    assert_eq!(read_content::<Item>("flint,1.5,3,true", header(false))?, create_items()[..1]);
    let rest = serde_json::from_str(r#"{"code": "007", "n": -2}"#).unwrap();
    assert_eq!(
        read_content::<FlattenedRecord>("code\tlevel\tn\n007\tWARN\t-2\n", Default::default())?,
        [FlattenedRecord { level: Level::Warn, rest }]
    );
    let european = CsvOptions {
        separator: Some(';'),
        decimal_comma: true,
        missing_values: vec!["NA".into()],
        ..Default::default()
    };
    assert_eq!(read_content::<(f64, Option<u8>)>("1,234;NA", european)?, [(1.234, None)]);
    Ok(())
}

#[test]
fn data_is_distinguished_from_header_sep_line_and_bom() -> Result<()> {
    #[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
    struct Contact {
        email: String,
        phone: Option<String>,
    }
    let contacts = read_content::<Contact>("email,first,second\na@x,post,post\nb@x,email,phone\n", Default::default())?;
    assert_eq!(contacts, ["a@x", "b@x"].map(|email| Contact { email: email.into(), phone: None }));
    for partitions in 1..20 {
        let rows = read_content::<Vec<String>>("sep=;\r\na,b;1\n\u{feff}c,d;2\n", create_options(partitions))?;
        assert_eq!(rows, [["a,b", "1"], ["\u{feff}c,d", "2"]]);
    }
    Ok(())
}

#[test]
fn flattened_fields_read_digits_and_empty_cells_by_type() -> Result<()> {
    #[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
    struct Row<Rest> {
        id: u8,
        #[serde(flatten)]
        rest: BTreeMap<char, Rest>,
    }
    let content = "id,a,b\n1,12,\n";
    assert_eq!(
        read_content(content, Default::default()).ok(),
        Some(vec![Row { id: 1, rest: [('a', Some(12)), ('b', None)].into() }])
    );
    let texts = [('a', "12".to_string()), ('b', String::new())].into();
    assert_eq!(read_content::<Row<String>>(content, Default::default())?, [Row { id: 1, rest: texts }]);
    Ok(())
}

#[test]
fn bad_row_is_reported_with_its_location_or_skipped() -> Result<()> {
    let start = "item_name,price,stock,is_new\r\n\"two\nlines\",1,,true\r\n\r\n";
    let cases = [
        ("a,cheap,,true", "line 5, field `price`: \"cheap\" is not a valid f64"),
        ("a,,,true", "line 5, field `price`: the cell is empty, but the field is not an Option"),
        ("a,\"1,234\",,true", "line 5, field `price`: the comma in \"1,234\" may group thousands"),
        ("a,1,-1,true", "line 5, field `stock`: \"-1\" is not a valid u32"),
        ("a,1,", "line 5: the row has 3 cells, but the header has 4"),
        ("a,b,1,,true", "line 5: the row has 5 cells"),
        ("\"Big\" Joe,1,,true", "line 5: a quoted cell continues after its closing quote"),
    ];
    for ((row, expected), partitions) in cases.into_iter().flat_map(|case| [(case, 1), (case, 40)]) {
        let content = format!("{start}{row}\r\nlast,1,,true\r\n");
        let error = read_content::<Item>(&content, create_options(partitions)).unwrap_err().to_string();
        assert!(error.contains(&format!("items.csv: {expected}")) && error.contains("skip_bad_records"), "{error}");

        let (sc, directory) = (Context::local(2), create_directory_with(&[("items.csv", content.as_bytes())]));
        let skipped = sc.accumulator();
        let options = CsvOptions { skip_bad_records: Some(skipped.clone()), ..create_options(partitions) };
        let valid_items = sc.csv_file_with::<Item>(directory.path(), options);
        assert_eq!((valid_items.count()?, valid_items.sort_by(|item| item.price).count()?, skipped.value()), (2, 2, 1));
    }
    Ok(())
}

#[test]
fn file_level_errors_are_never_skipped() {
    let header = "item_name,price,stock,is_new\n";
    let cases = [
        (format!("{header}a,1,,true\nb,1,,\"true\nc,1,,true\n"), "line 3: a quoted cell is not closed"),
        (format!("{header}\"a,1,,true\n\"b\",1,,true\n"), "line 2: a quoted cell is not closed"),
        (
            "item_name,cost,is_new\na,1,true\n".into(),
            "no column is named `price`; rename the field, or make it an Option; the header has item_name, cost",
        ),
        ("flint,1.5,3,true\nprice,2,3,true\n".into(), "no header names any of the fields item_name, price"),
        ("Price,PRICE,item_name\n1,2,a\n".into(), "columns \"Price\" and \"PRICE\" both match field `price`"),
    ];
    for ((content, expected), partitions) in cases.iter().flat_map(|case| [(case, 1), (case, 40)]) {
        let options =
            CsvOptions { skip_bad_records: Some(Context::local(1).accumulator()), ..create_options(partitions) };
        let error = read_content::<Item>(content, options).unwrap_err().to_string();
        assert!(error.contains(&format!("items.csv: {expected}")), "{error}");
    }
    let ambiguous = read_content::<Vec<String>>("a;1,5\nb;2,5\n", Default::default()).unwrap_err().to_string();
    assert!(ambiguous.contains("by ',' or by ';'; set `separator`"), "{ambiguous}");
}

#[test]
fn quoted_cell_may_span_partitions() -> Result<()> {
    let cell = "1,\"x\"\n".repeat(60_000);
    let content = format!("0,a\n1,\"{}\"\n2,b\n", cell.replace('"', "\"\""));
    assert!(read_content::<(u8, String)>(content, create_options(3))? == [(0, "a".into()), (1, cell), (2, "b".into())]);
    Ok(())
}

#[test]
fn save_escapes_formulas_and_keeps_columns_of_skipped_fields() -> Result<()> {
    #[derive(Serialize, Deserialize, Clone)]
    struct Note {
        #[serde(skip_serializing_if = "Option::is_none")]
        id: Option<i8>,
        text: String,
    }
    let (sc, temp_directory) = (Context::local(2), tempfile::tempdir()?);
    let notes = ["=1+1", "@SUM(A1)", "-2+3", "'=x", "@name", "-5"].map(|text| Note { id: None, text: text.into() });
    sc.parallelize_into(notes, 1).save_as_csv_file(temp_directory.path().join("notes"))?;
    let expected = ["id,text", ",'=1+1", ",'@SUM(A1)", ",'-2+3", ",''=x", ",@name", ",-5"];
    assert_eq!(sc.text_file(temp_directory.path().join("notes")).collect()?, expected);

    let uneven = sc
        .parallelize_into([BTreeMap::from([('a', 1)]), [('b', 2)].into()], 1)
        .save_as_csv_file(temp_directory.path().join("uneven"));
    let nested = sc.parallelize([BTreeMap::from([('a', [1])])]).save_as_csv_file(temp_directory.path().join("nested"));
    assert!(
        uneven.unwrap_err().to_string().contains("names differ")
            && nested.unwrap_err().to_string().contains("has a nested type")
    );
    Ok(())
}

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
struct SpecialCharacterRecord {
    first: String,
    second: String,
    number: Option<f64>,
}

proptest! {
    #![proptest_config(create_seeded_config(ProptestConfig::default().cases))]

    #[test]
    fn arbitrary_text_round_trips_at_any_partition_count(
        rows in prop::collection::vec((["[aé,;\"'= \t\r\n-]{0,5}"; 2], prop::option::of(prop::num::f64::NORMAL)), 0..12),
        separator in prop::sample::select(&[',', ';', '\t'][..]),
        compression in prop::option::weighted(0.2, Just(Compression::Zstd)),
        partitions in (1..3_usize, 1..80_usize),
    ) {
        let records = Vec::from_iter(rows.into_iter().map(|([first, second], number)| SpecialCharacterRecord { first, second, number }));
        let directory = tempfile::tempdir()?;
        let options = CsvSaveOptions { separator: Some(separator), save: SaveOptions { compression, overwrite: false }, ..Default::default() };
        Context::local(2).parallelize_into(records.clone(), partitions.0).save_as_csv_file_with(directory.path().join("out"), options)?;
        prop_assert_eq!(&read_path::<SpecialCharacterRecord>(&directory.path().join("out"), create_options(partitions.1))?, &records);

        let unnamed_rows = Vec::from_iter(records.into_iter().map(|record| [record.first, record.second][..partitions.0].to_vec()));
        Context::local(2).parallelize(unnamed_rows.clone()).save_as_csv_file(directory.path().join("unnamed"))?;
        prop_assert_eq!(read_path::<Vec<String>>(&directory.path().join("unnamed"), create_options(partitions.1))?, unnamed_rows);
    }

    #[test]
    fn arbitrary_input_gives_the_same_result_at_any_partition_count(content in "[ab,\"\r\n]{0,40}", partitions in 2..40_usize) {
        let read_rows = |partitions| read_content::<Vec<String>>(&content, create_options(partitions)).map_err(|error| error.to_string());
        match (read_rows(1), read_rows(partitions)) {
            (Err(unsplit), Err(split)) => prop_assert!(unsplit.contains("quoted cell") && split.contains("quoted cell"), "{} / {}", unsplit, split),
            (unsplit, split) => prop_assert_eq!(unsplit, split),
        }
    }
}
