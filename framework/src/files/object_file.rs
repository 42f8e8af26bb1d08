//! Object files and checkpoints: a directory of binary-encoded records, with one part file for each partition.
//!
//! Format 2. Numbers are little-endian.
//!
//! | Bytes | Content |
//! |---|---|
//! | 8 | `FSTLPART` |
//! | 4, 4, 4 | The format version, the partition's index, and the partition count |
//! | 4, 8, n | Repeated: a frame's length n, its XXH3 hash, and its bytes |
//!
//! The first frame is the signature of the record type, and each later frame is a stream of the record codec. An empty
//! frame ends the file. Each hash is seeded with the previous one, starting from the hash of the first 20 bytes.

use super::output::{OutputFormat, PartFileWriter, SaveOptions};
use super::type_signature;
use crate::batch::{Interrupt, OperatorResult, decode_into};
use crate::file_systems::{FILE_SYSTEMS, list_input_files};
use crate::lineage::{CallSite, PartitionLayout, encode_splits};
use crate::pipeline::PartitionContext;
use crate::{Context, Data, Error, Rdd, Result};
use bytes::Bytes;
use firesteel_executor::codec::{self, Encoder};
use firesteel_executor::{CHUNK_BYTES, messages::Failure};
use firesteel_storage::{Durability, InputFile, SUCCESS_FILE, is_part_file};
use std::io::{self, BufReader, Read, Write};
use std::path::Path;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

const MAGIC: &[u8; 8] = b"FSTLPART";
const FORMAT_VERSION: u32 = 2;

fn encode_header((partition_index, partition_count): (usize, usize)) -> Vec<u8> {
    [MAGIC, [FORMAT_VERSION, partition_index as u32, partition_count as u32].map(u32::to_le_bytes).as_flattened()]
        .concat()
}

impl<T: Data> Rdd<T> {
    /// Writes the records in Firesteel's binary format, which every later version can read, and returns the record
    /// count. `directory` is handled as in [`save_as_text_file`](Self::save_as_text_file).
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let directory = scratch.path().join("saved");
    /// sc.parallelize([(1, 0.5), (2, 1.5)]).save_as_object_file(&directory)?;
    /// assert_eq!(sc.object_file::<(i32, f64)>(&directory).collect()?, [(1, 0.5), (2, 1.5)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn save_as_object_file(&self, directory: impl AsRef<Path>) -> Result<usize> {
        self.save_as_object_file_with(directory, SaveOptions::default())
    }

    /// Like [`save_as_object_file`](Self::save_as_object_file), with `options` for compression and overwriting.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let directory = scratch.path().join("saved");
    /// let options = firesteel::SaveOptions { compression: Some(firesteel::Compression::Zstd), ..Default::default() };
    /// sc.parallelize(0..100).save_as_object_file_with(&directory, options)?;
    /// assert_eq!(sc.object_file::<i32>(&directory).count()?, 100);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn save_as_object_file_with(&self, directory: impl AsRef<Path>, options: SaveOptions) -> Result<usize> {
        self.save_objects(
            CallSite::capture_caller("save_as_object_file"),
            directory.as_ref(),
            options,
            Durability::Cached,
        )
    }

    pub(crate) fn save_checkpoint(&self, call_site: CallSite, directory: &Path) -> Result<usize> {
        self.save_objects(call_site, directory, SaveOptions::default(), Durability::Synced)
    }

    fn save_objects(
        &self,
        call_site: CallSite,
        directory: &Path,
        options: SaveOptions,
        durability: Durability,
    ) -> Result<usize> {
        let (format, state) = (
            OutputFormat { extension: "", durability },
            (self.num_partitions()?, type_signature::compute_type_signature::<T>()),
        );
        self.save_parts(
            call_site,
            directory,
            options,
            format,
            state,
            |(partition_count, type_signature), partition, writer| {
                write_part::<T>(partition, &encode_header((partition.index, *partition_count)), type_signature, writer)
            },
        )
    }
}

fn write_part<T: Data>(
    partition: &PartitionContext,
    header: &[u8],
    type_signature: &str,
    writer: &mut PartFileWriter,
) -> OperatorResult<usize> {
    writer.writer.write_all(header).map_err(|error| writer.create_task_error(error))?;
    let (mut encoder, mut hash, mut record_count) = (Encoder::default(), xxh3_64(header), 0);
    let mut write_frame = |bytes: &[u8]| {
        let length = u32::try_from(bytes.len()).map_err(|_| Interrupt::fatal("a record is larger than 4 GiB"))?;
        hash = xxh3_64_with_seed(bytes, hash);
        let frame = [&length.to_le_bytes()[..], &hash.to_le_bytes(), bytes];
        frame
            .iter()
            .try_for_each(|bytes| writer.writer.write_all(bytes))
            .map_err(|error| writer.create_task_error(error))
    };
    write_frame(type_signature.as_bytes())?;
    partition.try_for_each_record(0, |record: &T| {
        record_count += 1;
        encoder.push(record)?;
        if encoder.bytes().len() >= CHUNK_BYTES {
            write_frame(encoder.bytes())?;
            encoder.clear(2 * CHUNK_BYTES);
        }
        Ok(())
    })?;
    if !encoder.bytes().is_empty() {
        write_frame(encoder.bytes())?;
    }
    write_frame(&[]).map(|()| record_count)
}

/// Validates the header and the type signature of a part file, and returns its frames, each verified by its checksum.
/// `part_position` is the expected partition index and count.
fn read_frames(
    mut file: impl Read,
    part_position: (usize, usize),
    expected_signature: &str,
) -> io::Result<impl Iterator<Item = io::Result<Bytes>>> {
    let create_corruption_error =
        |reason: &str| io::Error::other(format!("{reason}; restore the directory, or save it again"));
    let mut actual_header = Vec::new();
    file.by_ref().take(encode_header(part_position).len() as u64).read_to_end(&mut actual_header)?;
    let Some(format) = actual_header
        .strip_prefix(MAGIC)
        .and_then(|rest| rest.first_chunk())
        .map(|version_bytes| u32::from_le_bytes(*version_bytes))
    else {
        return Err(io::Error::other("this is not part of a Firesteel object file; for text, use text_file"));
    };
    if format != FORMAT_VERSION {
        let hint = if format > FORMAT_VERSION { "upgrade Firesteel" } else { "save it again" };
        return Err(io::Error::other(format!(
            "the file has format {format}, but this version reads {FORMAT_VERSION}; {hint}"
        )));
    } else if actual_header != encode_header(part_position) {
        let (index, count) = part_position;
        return Err(io::Error::other(format!(
            "the header does not match part index {index} of {count}, so the directory has missing or extra part files; \
             read the entire directory as it was saved"
        )));
    }
    let mut read_bytes = move |length: usize| {
        // The length may be corrupt too, so memory is allocated only as bytes are read.
        let mut bytes = Vec::with_capacity(length.min(2 * CHUNK_BYTES));
        file.by_ref().take(length as u64).read_to_end(&mut bytes)?;
        if bytes.len() == length { Ok(bytes) } else { Err(create_corruption_error("the file is truncated")) }
    };
    let mut hash = xxh3_64(&actual_header);
    let mut read_frame = move || {
        let frame_header = read_bytes(12)?;
        let frame = read_bytes(
            u32::from_le_bytes(frame_header[..4].try_into().expect("the slice should have 4 bytes")) as usize,
        )?;
        hash = xxh3_64_with_seed(&frame, hash);
        if frame_header[4..] != hash.to_le_bytes() {
            return Err(create_corruption_error(&format!("checksum mismatch in a frame of {} bytes", frame.len())));
        }
        Ok((!frame.is_empty()).then(|| Bytes::from(frame)))
    };
    let stored_signature = read_frame()?.unwrap_or_default();
    if stored_signature != expected_signature {
        let stored_signature = String::from_utf8_lossy(&stored_signature);
        return Err(io::Error::other(format!(
            "the file holds `{stored_signature}`, not `{expected_signature}`; read it as the stored type, and then map it"
        )));
    }
    Ok(std::iter::from_fn(move || read_frame().transpose()))
}

impl Context {
    /// Reads the output of [`Rdd::save_as_object_file`] or [`Rdd::checkpoint`], with the same partitions. `path` is
    /// such an output directory, or a glob or list of them.
    ///
    /// `T` must have the same type and field names as the saved type, as serde reports them. It may be defined in
    /// another app.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let directory = scratch.path().join("saved");
    /// sc.parallelize([1_u32]).save_as_object_file(&directory)?;
    /// let error = sc.object_file::<String>(&directory).count().unwrap_err();
    /// assert!(error.to_string().contains("the file holds `u32`, not `String`"));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn object_file<T: Data>(&self, path: impl AsRef<Path>) -> Rdd<T> {
        let (call_site, input) = (CallSite::capture_caller("object_file"), path.as_ref().to_owned());
        Rdd::create_source(
            self,
            call_site,
            move || list_parts(call_site, &input),
            type_signature::compute_type_signature::<T>(),
            |expected_signature, partition, sink| {
                let (file, part_position) = partition.decode_split::<(InputFile, (usize, usize))>()?;
                let to_task_error = |error: io::Error| Failure::Fatal(Error::path(file.path(), error).to_string());
                let frames = read_frames(
                    BufReader::new(FILE_SYSTEMS.open_decompressed(&file).map_err(to_task_error)?),
                    part_position,
                    expected_signature,
                )
                .map_err(to_task_error)?;
                decode_into(frames.map(|frame| frame.map_err(to_task_error)), sink)
            },
        )
    }
}

/// Returns a layout with one partition for each part file. Each split has the file, its index and its directory's part
/// count.
fn list_parts(call_site: CallSite, input: &Path) -> Result<PartitionLayout> {
    let mut parts = list_input_files(input)?;
    parts.retain(|file| file.path().file_name().is_some_and(is_part_file));
    if parts.is_empty() && list_input_files(&input.join(SUCCESS_FILE)).is_err() {
        return Err(Error::path(
            input,
            "no part files found; use a directory that save_as_object_file or checkpoint wrote",
        ));
    }
    let directories = parts.chunk_by(|a, b| a.path().parent() == b.path().parent() && a.path() < b.path());
    let indexed_parts = directories
        .flat_map(|directory| directory.iter().enumerate().map(|(index, file)| (file, (index, directory.len()))));
    let layout = PartitionLayout::for_source(
        encode_splits(call_site, indexed_parts)?,
        parts.iter().map(InputFile::estimate_uncompressed_size).sum(),
    );
    let describe_split = |split: &[u8]| {
        Vec::from_iter(codec::decode::<(InputFile, (usize, usize))>(split).map(|(file, _)| file.format_name()))
    };
    Ok(PartitionLayout { describe_split: Some(describe_split), ..layout })
}
