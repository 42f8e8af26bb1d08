//! A query over batches of columns, built from the traits in `firesteel::operator`. The batches have an encoding of
//! their own, and do not implement serde's traits.
//!
//! ```sql
//! SELECT key, SUM(value) FROM (SELECT n % key_count AS key, n AS value FROM range(row_count))
//! WHERE value % 2 = 1 GROUP BY key
//! ```

use firesteel::operator::{
    Action, CodecError, Decoder, Encoder, Input, Interrupt, MapOutputWriter, Operator, OperatorResult,
    PartitionContext, Record, ShuffleWriter, Sink, Split, create_rdd, create_source, emit_owned, run_job,
};
use firesteel::{Context, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::num::NonZeroU64;
use std::ops::Range;

const MAP_PARTITION_COUNT: u64 = 8;
const REDUCE_PARTITION_COUNT: usize = 4;
const ROWS_PER_BATCH: u64 = 4096;

#[derive(Clone, Default)]
struct ColumnBatch {
    keys: Vec<u64>,
    values: Vec<u64>,
}

impl ColumnBatch {
    fn from_rows(rows: impl IntoIterator<Item = (u64, u64)>) -> Self {
        let (keys, values) = rows.into_iter().unzip();
        Self { keys, values }
    }

    fn iter_rows(&self) -> impl Iterator<Item = (u64, u64)> {
        self.keys.iter().copied().zip(self.values.iter().copied())
    }
}

impl Record for ColumnBatch {
    fn encode(&self, encoder: &mut Encoder) -> Result<(), CodecError> {
        for column in [&self.keys, &self.values] {
            encoder.push_bytes(&Vec::from_iter(column.iter().flat_map(|number| number.to_le_bytes())));
        }
        Ok(())
    }

    fn decode(decoder: &mut Decoder) -> Result<Self, CodecError> {
        let parse_column = |bytes: &[u8]| bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        Ok(Self { keys: parse_column(decoder.decode_bytes()?), values: parse_column(decoder.decode_bytes()?) })
    }

    fn estimate_heap_size(&self) -> u64 {
        ((self.keys.capacity() + self.values.capacity()) * size_of::<u64>()) as u64
    }
}

/// The source, whose splits are ranges of row numbers.
#[derive(Serialize, Deserialize)]
struct GenerateRows {
    key_count: NonZeroU64,
}

impl Operator for GenerateRows {
    type Output = ColumnBatch;

    fn compute(&self, partition: &PartitionContext, sink: Sink<ColumnBatch>) -> OperatorResult {
        let Range { start, end } = partition.decode_split::<Range<u64>>()?;
        let create_batch = |first_row: u64| {
            ColumnBatch::from_rows((first_row..end.min(first_row + ROWS_PER_BATCH)).map(|n| (n % self.key_count, n)))
        };
        emit_owned((start..end).step_by(ROWS_PER_BATCH as usize).map(create_batch), sink)
    }
}

/// A narrow operator.
#[derive(Serialize, Deserialize)]
struct SelectOddValues;

impl Operator for SelectOddValues {
    type Output = ColumnBatch;

    fn compute(&self, partition: &PartitionContext, sink: Sink<ColumnBatch>) -> OperatorResult {
        let select_rows =
            |columns: &ColumnBatch| ColumnBatch::from_rows(columns.iter_rows().filter(|(_, value)| value % 2 == 1));
        partition.read(0, &mut |batch| emit_owned(batch.iter().map(select_rows), sink))
    }
}

/// The map side of the shuffle. It splits each batch into one batch for each range of keys.
#[derive(Serialize, Deserialize)]
struct PartitionByKeyRange {
    keys_per_partition: u64,
}

impl MapOutputWriter for PartitionByKeyRange {
    fn write(&self, partition: &PartitionContext, output: &mut ShuffleWriter) -> OperatorResult {
        partition.read::<ColumnBatch>(0, &mut |batch| {
            for columns in batch.iter() {
                let mut parts = vec![ColumnBatch::default(); output.get_partition_count()];
                for (key, value) in columns.iter_rows() {
                    let part = &mut parts[(key / self.keys_per_partition) as usize];
                    part.keys.push(key);
                    part.values.push(value);
                }
                for (index, part) in parts.iter().enumerate() {
                    output.push(index, part)?;
                }
            }
            Ok(())
        })
    }
}

/// The reduce side of the shuffle. It cannot spill, so it fails if its table does not fit in memory.
#[derive(Serialize, Deserialize)]
struct SumByKey;

impl Operator for SumByKey {
    type Output = ColumnBatch;

    fn compute(&self, partition: &PartitionContext, sink: Sink<ColumnBatch>) -> OperatorResult {
        const ENTRY_BYTES: u64 = 48;
        let mut reservation = partition.get_memory_manager().create_reservation();
        let mut sums = BTreeMap::<u64, u64>::new();
        partition.read::<ColumnBatch>(0, &mut |batch| {
            for (key, value) in batch.iter().flat_map(ColumnBatch::iter_rows) {
                *sums.entry(key).or_default() += value;
            }
            reservation.try_grow_to(sums.len() as u64 * ENTRY_BYTES).map_err(Interrupt::fatal)
        })?;
        emit_owned([ColumnBatch::from_rows(sums)], sink)
    }
}

/// The job, whose results are lines of text.
#[derive(Serialize, Deserialize)]
struct FormatRows;

impl Action for FormatRows {
    fn run(&self, partition: &PartitionContext) -> OperatorResult<Vec<u8>> {
        let mut text = String::new();
        partition.read::<ColumnBatch>(0, &mut |batch| {
            text.extend(batch.iter().flat_map(ColumnBatch::iter_rows).map(|(key, sum)| format!("{key}\t{sum}\n")));
            Ok(())
        })?;
        Ok(text.into_bytes())
    }
}

/// Returns a `key<TAB>sum` line for each key, in key order.
fn run_query(sc: &Context, row_count: u32, key_count: NonZeroU64) -> Result<Vec<u8>> {
    let get_first_row = |partition| u64::from(row_count) * partition / MAP_PARTITION_COUNT;
    let splits = (0..MAP_PARTITION_COUNT).map(|partition| {
        let rows = get_first_row(partition)..get_first_row(partition + 1);
        Split { size_bytes: (rows.end - rows.start) * 16, input: rows, preferred_hosts: Vec::new() }
    });
    let rows = create_source(sc, "generate_rows", splits, GenerateRows { key_count });
    let odd_rows = create_rdd(sc, "select_odd_values", [Input::narrow(&rows)], SelectOddValues);
    let writer = PartitionByKeyRange { keys_per_partition: key_count.get().div_ceil(REDUCE_PARTITION_COUNT as u64) };
    let sums = create_rdd(sc, "sum_by_key", [Input::shuffle(&odd_rows, REDUCE_PARTITION_COUNT, writer)], SumByKey);
    Ok(run_job(&sums, "format_rows", 0..REDUCE_PARTITION_COUNT, FormatRows)?.concat())
}

pub fn run(sc: &Context, row_count: u32, key_count: NonZeroU64) -> Result<()> {
    Ok(io::stdout().write_all(&run_query(sc, row_count, key_count)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shuffled_columns_match_sequential_sums() -> Result<()> {
        let sc = Context::local(2);
        let output = run_query(&sc, 100_001, NonZeroU64::new(7).unwrap())?;
        let compute_sum = |key| (1..100_001).step_by(2).filter(|n| n % 7 == key).sum::<u64>();
        let expected = String::from_iter((0..7).map(|key| format!("{key}\t{}\n", compute_sum(key))));
        assert_eq!(String::from_utf8_lossy(&output), expected);
        assert!(sc.metrics()?.shuffled_bytes >= 50_000 * 16, "every selected row should be shuffled");
        Ok(())
    }
}
