//! File readers and writers. The baselines call the usual library for each format, and the files are in the
//! page cache.

use crate::{Input, Timings, checksum_rdd, checksum_records};
use firesteel::{Compression, Rdd, Result, SaveOptions};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

const OVERWRITE: SaveOptions = SaveOptions { overwrite: true, compression: None };

#[derive(Serialize, Deserialize, Clone)]
struct Row {
    id: u64,
    name: String,
    price: f64,
}

impl std::hash::Hash for Row {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        (self.id, self.name.len(), self.price.to_bits()).hash(state);
    }
}

/// One name in ten must be quoted in CSV.
fn create_row(&(id, value): &(u64, u64)) -> Row {
    Row { id, name: format!("item{} {value}", if value % 10 == 0 { "," } else { "" }), price: id as f64 / 100.0 }
}

fn open_part_files(directory: &Path) -> impl Iterator<Item = File> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| !path.ends_with("_SUCCESS")).map(|path| File::open(path).unwrap())
}

/// Sums `get_checksum` over the lines of `bytes`, reusing one buffer for all lines.
fn sum_lines(bytes: impl Read, get_checksum: impl Fn(&str) -> u64) -> u64 {
    let (mut reader, mut line, mut sum) = (BufReader::with_capacity(1 << 16, bytes), String::new(), 0_u64);
    while reader.read_line(&mut line).unwrap() > 0 {
        sum = sum.wrapping_add(get_checksum(line.trim_end_matches('\n')));
        line.clear();
    }
    sum
}

type WriterCase<'a> = (&'a str, &'a dyn Fn(&Path) -> Result<usize>, &'a dyn Fn(BufWriter<File>, &[Row]));
type ReaderCase<'a> = (&'a str, &'a dyn Fn(&Path) -> Result<u64>, &'a dyn Fn(File) -> u64);

struct FileFixture {
    temporary_directory: tempfile::TempDir,
    rows: Rdd<Row>,
    baseline_rows: Vec<Row>,
}

impl FileFixture {
    /// Returns the output directory. If `is_selected`, first calls `save` on it, so that a reader has an input.
    fn prepare_input(&self, is_selected: bool, save: impl Fn(&Path) -> Result<usize>) -> Result<PathBuf> {
        let directory = self.temporary_directory.path().join("saved");
        if is_selected { save(&directory).map(|_| directory) } else { Ok(directory) }
    }

    fn write_baseline(&self, write: impl FnOnce(BufWriter<File>, &[Row])) -> u64 {
        write(
            BufWriter::with_capacity(1 << 16, File::create(self.temporary_directory.path().join("plain")).unwrap()),
            &self.baseline_rows,
        );
        self.baseline_rows.len() as u64
    }

    /// Times a writer, and then the reader of its output.
    fn time_writer_and_reader(
        &self,
        timings: &mut Timings,
        (save_name, save, write): WriterCase,
        (read_name, read, parse): ReaderCase,
    ) -> Result<()> {
        let directory = self.prepare_input(timings.is_selected(read_name), save)?;
        timings.time_case(save_name, &|| Ok(save(&directory)? as u64), &|| self.write_baseline(write));
        timings
            .time_case(read_name, &|| read(&directory), &|| checksum_records(open_part_files(&directory).map(parse)));
        Ok(())
    }
}

pub fn time_file_formats(timings: &mut Timings, input: &Input) -> Result<()> {
    let files = FileFixture {
        temporary_directory: tempfile::tempdir()?,
        rows: input.rdd.map(create_row).cache(),
        baseline_rows: input.records.iter().map(create_row).collect(),
    };
    let (sc, rows) = (input.rdd.context(), &files.rows);
    rows.count()?;
    time_text_files(timings, &files)?;

    let write_csv = |file, rows: &[Row]| {
        rows.iter()
            .try_fold(csv::Writer::from_writer(file), |mut out, row| out.serialize(row).map(|()| out))
            .map(drop)
            .unwrap()
    };
    let csv_options = firesteel::CsvSaveOptions { save: OVERWRITE, ..Default::default() };
    files.time_writer_and_reader(
        timings,
        ("save_as_csv_file", &|directory| rows.save_as_csv_file_with(directory, csv_options), &write_csv),
        ("csv_file", &|directory| checksum_rdd(sc.csv_file::<Row>(directory)), &|file| {
            checksum_records(csv::Reader::from_reader(file).deserialize::<Row>().flatten())
        }),
    )?;

    let write_json = |mut file: BufWriter<File>, rows: &[Row]| {
        rows.iter().for_each(|row| serde_json::to_writer(&mut file, row).map(|()| writeln!(file)).unwrap().unwrap())
    };
    let parse_json = |file| sum_lines(file, |line| checksum_records(serde_json::from_str::<Row>(line)));
    files.time_writer_and_reader(
        timings,
        ("save_as_json_lines_file", &|directory| rows.save_as_json_lines_file_with(directory, OVERWRITE), &write_json),
        ("json_lines_file", &|directory| checksum_rdd(sc.json_lines_file::<Row>(directory)), &parse_json),
    )?;

    // The baselines use their own fixed binary layout, with no checksum.
    let write_binary = |mut file: BufWriter<File>, rows: &[Row]| {
        for Row { id, name, price } in rows {
            let fields = [&id.to_le_bytes()[..], &price.to_le_bytes(), &[name.len() as u8], name.as_bytes()];
            fields.iter().for_each(|bytes| file.write_all(bytes).unwrap());
        }
    };
    let directory = files.prepare_input(timings.is_selected("object_file"), |directory| {
        rows.save_as_object_file_with(directory, OVERWRITE)
    })?;
    timings.time_case(
        "save_as_object_file",
        &|| Ok(rows.save_as_object_file_with(&directory, OVERWRITE)? as u64),
        &|| files.write_baseline(write_binary),
    );
    files.write_baseline(write_binary);
    timings.time_case("object_file", &|| checksum_rdd(sc.object_file::<Row>(&directory)), &|| {
        read_binary(&files.temporary_directory.path().join("plain"))
    });
    #[cfg(feature = "parquet")]
    time_parquet_files(timings, &files)?;
    Ok(())
}

fn time_text_files(timings: &mut Timings, files: &FileFixture) -> Result<()> {
    let (sc, names) = (files.rows.context(), files.rows.map(|row| format!("{:07} {:<15}", row.id, row.name)));
    let write = |mut out: Box<dyn Write>, rows: &[Row]| {
        rows.iter().for_each(|row| writeln!(out, "{:07} {:<15}", row.id, row.name).unwrap())
    };
    type Codec = (&'static str, Option<Compression>, fn(BufWriter<File>) -> Box<dyn Write>, fn(File) -> Box<dyn Read>);
    let codecs: [Codec; 4] = [
        (
            ", gzip",
            Some(Compression::Gzip),
            |file| Box::new(BufWriter::new(flate2::write::GzEncoder::new(file, Default::default()))),
            |file| Box::new(flate2::read::MultiGzDecoder::new(file)),
        ),
        (
            ", bzip2",
            Some(Compression::Bzip2),
            |file| Box::new(BufWriter::new(bzip2::write::BzEncoder::new(file, Default::default()))),
            |file| Box::new(bzip2::read::MultiBzDecoder::new(file)),
        ),
        (
            ", zstd",
            Some(Compression::Zstd),
            |file| Box::new(BufWriter::new(zstd::Encoder::new(file, 0).unwrap().auto_finish())),
            |file| Box::new(zstd::Decoder::new(file).unwrap()),
        ),
        (", plain", None, |file| Box::new(file), |file| Box::new(file)),
    ];
    for (name, compression, compress, decompress) in codecs {
        files.time_writer_and_reader(
            timings,
            (
                &format!("save_as_text_file{name}"),
                &|directory| names.save_as_text_file_with(directory, SaveOptions { compression, ..OVERWRITE }),
                &|file, rows| write(compress(file), rows),
            ),
            (&format!("text_file{name}"), &|directory| checksum_rdd(sc.text_file(directory)), &|file| {
                sum_lines(decompress(file), |line| checksum_records([line]))
            }),
        )?;
    }

    let is_selected =
        ["whole_text_files", "binary_files", "binary_records"].iter().any(|name| timings.is_selected(name));
    let directory = files.prepare_input(is_selected, |directory| names.save_as_text_file_with(directory, OVERWRITE))?;
    let read_bytes = |mut file: File| {
        let mut contents = Vec::new();
        file.read_to_end(&mut contents).map(|_| contents).unwrap()
    };
    timings.time_case("whole_text_files", &|| checksum_rdd(sc.whole_text_files(&directory).values()), &|| {
        checksum_records(open_part_files(&directory).flat_map(std::io::read_to_string))
    });
    timings.time_case("binary_files", &|| checksum_rdd(sc.binary_files(&directory).values()), &|| {
        checksum_records(open_part_files(&directory).map(read_bytes))
    });
    timings.time_case("binary_records", &|| checksum_rdd(sc.binary_records(&directory, 24)), &|| {
        checksum_records(open_part_files(&directory).map(|file| checksum_records(read_bytes(file).chunks(24))))
    });
    Ok(())
}

fn read_binary(path: &Path) -> u64 {
    let mut file = BufReader::with_capacity(1 << 16, File::open(path).unwrap());
    checksum_records(std::iter::from_fn(|| {
        let mut header = [0; 17];
        file.read_exact(&mut header).ok()?;
        let ([id, price], &[length]) = header.as_chunks::<8>() else {
            unreachable!("the header is two 8-byte fields and one byte")
        };
        let mut name = vec![0; length.into()];
        file.read_exact(&mut name).ok()?;
        Some(Row {
            id: u64::from_le_bytes(*id),
            name: String::from_utf8(name).ok()?,
            price: f64::from_le_bytes(*price),
        })
    }))
}

#[cfg(feature = "parquet")]
fn time_parquet_files(timings: &mut Timings, files: &FileFixture) -> Result<()> {
    use parquet::arrow::{ArrowWriter, arrow_reader::ParquetRecordBatchReader};
    use serde_arrow::schema::SchemaLike;

    let write = |file, rows: &[Row]| {
        let fields = Vec::<arrow_schema::FieldRef>::from_type::<Row>(Default::default()).unwrap();
        let snappy =
            parquet::file::properties::WriterProperties::builder().set_compression(parquet::basic::Compression::SNAPPY);
        let mut writer =
            ArrowWriter::try_new(file, arrow_schema::Schema::new(fields.clone()).into(), Some(snappy.build())).unwrap();
        rows.chunks(4096)
            .for_each(|rows| writer.write(&serde_arrow::to_record_batch(&fields, &rows).unwrap()).unwrap());
        writer.close().unwrap();
    };
    let parse = |file| {
        let batches = ParquetRecordBatchReader::try_new(file, 1024).unwrap();
        checksum_records(batches.flat_map(|batch| serde_arrow::from_record_batch::<Vec<Row>>(&batch.unwrap()).unwrap()))
    };
    let (sc, rows) = (files.rows.context(), &files.rows);
    files.time_writer_and_reader(
        timings,
        ("save_as_parquet_file", &|directory| rows.save_as_parquet_file_with(directory, OVERWRITE), &write),
        ("parquet_file", &|directory| checksum_rdd(sc.parquet_file::<Row>(directory)), &parse),
    )
}
