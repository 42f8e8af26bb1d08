//! Caches a persisted partition while it is computed, as its storage level specifies and the free memory allows.

use super::{CachedRecords, PartitionContext, RecordBuffer};
use crate::StorageLevel;
use crate::batch::{Batch, OperatorResult, Sink};
use firesteel_executor::codec::Encoder;
use firesteel_executor::messages::Checksum;
use firesteel_executor::{BlockVersion, BlockWriter, CHUNK_BYTES, Fingerprint, Record};
use std::sync::{Arc, atomic::Ordering};

/// Caches the records of `source`. If they are stored deserialized, this returns them and sends nothing to `sink`.
/// Otherwise it sends them to `sink` and returns `None`.
///
/// `known_checksum` is set if `source` reads an existing block. If it is `None`, the checksum is computed.
pub(super) fn cache_partition<T: Record>(
    partition: &PartitionContext,
    level: StorageLevel,
    known_checksum: Option<Checksum>,
    source: &mut dyn FnMut(Sink<T>) -> OperatorResult,
    sink: Sink<T>,
) -> OperatorResult<CachedRecords<T>> {
    let (task, block) = (partition.task, partition.get_block_id());
    let mut record_buffer = (!level.is_serialized()).then(|| RecordBuffer::new(task, 0));
    // Preallocate for the previous partition's record count, to avoid copying the records as the vector grows.
    let previous_record_count = partition.operator.previous_record_count.load(Ordering::Relaxed);
    record_buffer
        .iter_mut()
        .for_each(|buffer| buffer.records.reserve(previous_record_count + previous_record_count / 16));
    let block_writer = (level.is_serialized() || level.uses_disk()).then(|| task.create_cache_writer(level));
    let mut encoder = BlockEncoder { block_writer, stream: Encoder::default(), deserialized_bytes: 0 };
    let mut fingerprint = Fingerprint::default();
    source(&mut |batch| {
        if known_checksum.is_none() {
            batch.add_to_fingerprint(&mut fingerprint);
        }
        let mut encode_and_emit = |batch: Batch<T>| encoder.push(&batch).and_then(|()| sink(batch));
        let Some(buffer) = &mut record_buffer else { return encode_and_emit(batch) };
        buffer.push(batch);
        if buffer.try_reserve().is_ok() {
            Ok(())
        } else {
            partition.emit_borrowed(&record_buffer.take().expect("the buffer is present").records, &mut encode_and_emit)
        }
    })?;

    let checksum = known_checksum.unwrap_or_else(|| fingerprint.get_ordered_checksum());
    let version = BlockVersion { block, checksum, is_computed: known_checksum.is_none() };
    if let Some(buffer) = record_buffer {
        let (bytes, mut records) = (buffer.get_size_bytes(), buffer.into_records());
        partition.operator.previous_record_count.store(records.len(), Ordering::Relaxed);
        records.shrink_to_fit();
        let records = Arc::new(records);
        task.put_values(version, level, records.clone(), bytes);
        return Ok(Some(records));
    }
    encoder.flush_chunk();
    task.put_bytes(version, level, encoder.block_writer, encoder.deserialized_bytes);
    Ok(None)
}

struct BlockEncoder<'a> {
    /// `None` if the block cannot be stored. The partition is then recomputed when it is next needed.
    block_writer: Option<BlockWriter<'a>>,
    stream: Encoder,
    deserialized_bytes: u64,
}

impl BlockEncoder<'_> {
    fn push<T: Record>(&mut self, batch: &Batch<T>) -> OperatorResult {
        for record in batch.iter() {
            if self.block_writer.is_none() {
                break;
            }
            record.encode(&mut self.stream)?;
            self.deserialized_bytes += size_of::<T>() as u64 + record.estimate_heap_size();
            if self.stream.bytes().len() >= CHUNK_BYTES {
                self.flush_chunk();
            }
        }
        Ok(())
    }

    fn flush_chunk(&mut self) {
        self.block_writer.take_if(|block_writer| block_writer.push(self.stream.bytes()).is_err());
        self.stream.clear(2 * CHUNK_BYTES);
    }
}
