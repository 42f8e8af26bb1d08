//! Parquet input and output, which need the cargo feature `parquet`.

use arrow_schema::{DataType, Field, FieldRef, Schema, TimeUnit};
use firesteel::{Compression, Context, Result, SaveOptions};
use parquet::{arrow::ArrowWriter, file::properties::WriterProperties};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, fs, path::Path, sync::Arc};

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
enum Kind {
    Flint,
    Steel,
}

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
struct Item {
    id: u64,
    kind: Kind,
    price: Option<f64>,
    parts: Vec<(String, i8)>,
    stock: BTreeMap<String, u32>,
}

#[test]
fn nested_records_round_trip_with_every_compression() -> Result<()> {
    let (sc, temp_directory) = (Context::local(2), tempfile::tempdir()?);
    let item = |id: u64| Item {
        id: u64::MAX - id,
        kind: if id.is_multiple_of(2) { Kind::Flint } else { Kind::Steel },
        price: (id > 5).then_some(id as f64 / 3.0),
        parts: vec![("é".into(), -1); id as usize % 3],
        stock: (0..id as u32 % 2).map(|n| (n.to_string(), n)).collect(),
    };
    let (items, directory) = (Vec::from_iter((0..5000).map(item)), temp_directory.path().join("out"));
    let rdd = sc.parallelize_into(items.clone(), 1).union(&sc.parallelize([]));
    for compression in [None, Some(Compression::Gzip), Some(Compression::Zstd)] {
        assert_eq!(rdd.save_as_parquet_file_with(&directory, SaveOptions { compression, overwrite: true })?, 5000);
        assert!(sc.parquet_file::<Item>(&directory).collect()? == items);
    }
    Ok(())
}

/// Writes a file as another tool might: with different column types and names, and many row groups.
fn write_sales(path: &Path) {
    let columns = [
        ("Sale ID", DataType::Int32),
        ("DAY", DataType::Date32),
        ("at", DataType::Timestamp(TimeUnit::Microsecond, None)),
        ("Total", DataType::Decimal128(9, 2)),
    ];
    let fields: Vec<FieldRef> = columns.map(|(name, data_type)| Arc::new(Field::new(name, data_type, true))).into();
    let rows = Vec::from_iter((0..1000).map(|n| (Some(n).filter(|n| *n != 700), "2024-02-29", 5_i64, "1.50")));
    let properties = WriterProperties::builder().set_max_row_group_row_count(Some(30)).build();
    let schema = Arc::new(Schema::new(fields.clone()));
    let mut writer = ArrowWriter::try_new(fs::File::create(path).unwrap(), schema, Some(properties)).unwrap();
    writer.write(&serde_arrow::to_record_batch(&fields, &rows).unwrap()).and_then(|()| writer.close()).unwrap();
}

#[test]
fn external_file_is_read_by_column_name_and_each_row_group_once() -> Result<()> {
    #[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
    struct Sale<Id> {
        total: String,
        day: String,
        sale_id: Id,
    }
    let (sc, temp_directory) = (Context::local(2), tempfile::tempdir()?);
    let path = temp_directory.path().join("sales.parquet");
    write_sales(&path);
    let sales = sc.parquet_file::<Sale<Option<u64>>>(&path);
    let sale = |n| Sale { total: "1.50".into(), day: "2024-02-29".into(), sale_id: Some(n).filter(|n| *n != 700) };
    assert!(sales.num_partitions()? > 1 && sales.collect()? == Vec::from_iter((0..1000).map(sale)));

    let error = sc.parquet_file::<Sale<u64>>(&path).count().unwrap_err().to_string();
    assert!(error.contains("sales.parquet: row 701: ") && error.contains("sale_id"), "{error}");
    let error = sc.parquet_file::<Item>(&path).count().unwrap_err().to_string();
    assert!(error.contains("no column matches any of the fields id, kind"), "{error}");
    fs::write(&path, "id,kind\n1,Flint\n")?;
    assert!(sc.parquet_file::<Item>(&path).count().unwrap_err().to_string().contains("a complete Parquet file"));
    Ok(())
}

#[test]
fn unsupported_types_are_rejected_before_any_task_runs() -> Result<()> {
    let (sc, temp_directory) = (Context::local(1), tempfile::tempdir()?);
    let directory = temp_directory.path().join("out");
    let enum_error = sc.parallelize([(1, Ok::<u8, char>(1))]).save_as_parquet_file(&directory).unwrap_err().to_string();
    let scalar_error = sc.parallelize([1]).save_as_parquet_file(&directory).unwrap_err().to_string();
    assert!(
        enum_error.contains("an enum with data") && scalar_error.contains("save a struct or a tuple"),
        "{enum_error}\n{scalar_error}"
    );
    assert_eq!(sc.metrics()?.tasks, 0);
    Ok(())
}
