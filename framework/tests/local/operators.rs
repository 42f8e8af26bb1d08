//! Record types and operators that are defined outside the library.

use firesteel::operator::{
    Action, Batch, CodecError, Decoder, Encoder, Input, MAX_BATCH_SIZE, MapOutputWriter, Operator, OperatorResult,
    PartitionContext, Record, ShuffleWriter, Sink, Split, create_rdd, create_source, emit_owned, run_job,
    run_map_stages,
};
use firesteel::{Accumulator, Context, Rdd, Result, StorageLevel};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// A record that implements neither `Serialize` nor `Deserialize`.
#[derive(Clone, PartialEq, Debug)]
struct Id(u32);

impl Record for Id {
    fn encode(&self, encoder: &mut Encoder) -> Result<(), CodecError> {
        encoder.push_bytes(&self.0.to_be_bytes());
        Ok(())
    }

    fn decode(decoder: &mut Decoder) -> Result<Self, CodecError> {
        Ok(Self(u32::from_be_bytes(decoder.decode_bytes()?.try_into().map_err(CodecError::new)?)))
    }

    fn estimate_heap_size(&self) -> u64 {
        0
    }
}

/// Emits the ids of its split, and counts the partitions that it computes.
#[derive(Serialize, Deserialize)]
struct GenerateIds(Accumulator<usize>);

impl Operator for GenerateIds {
    type Output = Id;

    fn compute(&self, partition: &PartitionContext, sink: Sink<Id>) -> OperatorResult {
        self.0.add(1);
        emit_owned(partition.decode_split::<Range<u32>>()?.map(Id), sink)
    }
}

/// Emits the records of this many inputs, in input order.
#[derive(Serialize, Deserialize)]
struct Concatenate(usize);

impl Operator for Concatenate {
    type Output = Id;

    fn compute(&self, partition: &PartitionContext, sink: Sink<Id>) -> OperatorResult {
        (0..self.0).try_for_each(|input| partition.read(input, sink))
    }
}

#[derive(Serialize, Deserialize)]
struct PartitionByRemainder;

impl MapOutputWriter for PartitionByRemainder {
    fn write(&self, partition: &PartitionContext, output: &mut ShuffleWriter) -> OperatorResult {
        partition.read::<Id>(0, &mut |batch| {
            for id in batch.iter() {
                output.push(id.0 as usize % output.get_partition_count(), id)?;
            }
            Ok(())
        })
    }
}

#[derive(Serialize, Deserialize)]
struct ListIds;

impl Action for ListIds {
    fn run(&self, partition: &PartitionContext) -> OperatorResult<Vec<u8>> {
        let mut ids = Vec::new();
        partition.read::<Id>(0, &mut |batch| {
            ids.extend(batch.iter().map(|id| id.0 as u8));
            Ok(())
        })?;
        Ok(ids)
    }
}

fn create_ids(sc: &Context, ranges: [Range<u32>; 2], partition_count: &Accumulator<usize>) -> Rdd<Id> {
    let splits = ranges.map(|input| Split { input, size_bytes: 0, preferred_hosts: vec!["a".into()] });
    create_source(sc, "ids", splits, GenerateIds(partition_count.clone()))
}

#[test]
fn record_without_serde_is_cached_at_every_level() -> Result<()> {
    for level in [StorageLevel::MEMORY_ONLY, StorageLevel::MEMORY_ONLY_SER, StorageLevel::DISK_ONLY] {
        let sc = Context::local(2);
        let partition_count = sc.accumulator();
        let ids = create_ids(&sc, [0..600, 600..1000], &partition_count).persist(level)?;
        assert_eq!(ids.count()?, 1000);
        assert_eq!((partition_count.value(), sc.rdd_storage_info()?.len()), (2, 1));
        assert_eq!(ids.collect()?, Vec::from_iter((0..1000).map(Id)));
        assert_eq!(ids.filter(|id| id.0 > 997).map(|id| id.0).take(5)?, [998, 999]);
        assert_eq!(ids.preferred_locations(1)?, ["a"]);
    }
    Ok(())
}

#[test]
fn operator_reads_a_narrow_input_and_a_shuffle_with_its_own_writer() -> Result<()> {
    let sc = Context::local(2);
    let ids = create_ids(&sc, [0..3, 3..6], &sc.accumulator());
    let inputs = [Input::narrow(&ids), Input::shuffle(&ids, 2, PartitionByRemainder)];
    let combined = create_rdd(&sc, "combine", inputs, Concatenate(2));
    assert_eq!(run_job(&combined, "list", [1, 0], ListIds)?, [&[3, 4, 5, 1, 3, 5][..], &[0, 1, 2, 0, 2, 4]]);
    Ok(())
}

#[test]
fn map_stage_reports_the_bytes_for_each_reducer() -> Result<()> {
    /// A tag, a length and four bytes.
    const ID_BYTES: u64 = 6;
    let sc = Context::local(2);
    let ids = create_ids(&sc, [0..3, 3..4], &sc.accumulator());
    let shuffled = create_rdd(&sc, "shuffle", [Input::shuffle(&ids, 3, PartitionByRemainder)], Concatenate(1));
    assert_eq!(run_map_stages(&shuffled)?[0].sum_reducer_bytes(), [2 * ID_BYTES, ID_BYTES, ID_BYTES]);
    Ok(())
}

#[test]
fn invalid_operator_or_input_is_reported_with_its_name() {
    #[derive(Serialize, Deserialize)]
    struct EmitOversizedBatch;

    impl Operator for EmitOversizedBatch {
        type Output = Id;

        fn compute(&self, _: &PartitionContext, sink: Sink<Id>) -> OperatorResult {
            sink(Batch::Owned(&mut vec![Id(0); MAX_BATCH_SIZE + 1]))
        }
    }

    let sc = Context::local(2);
    let ids = create_ids(&sc, [0..3, 3..6], &sc.accumulator());
    let count_inputs = |inputs: Vec<Input>| create_rdd(&sc, "custom", inputs, Concatenate(1)).count();
    let shuffle = |partition_count| Input::shuffle(&ids, partition_count, PartitionByRemainder);
    let cases = [
        (count_inputs(vec![]), "there are no inputs"),
        (count_inputs(vec![Input::narrow(&ids), shuffle(3)]), "the inputs have [2, 3] partitions"),
        (count_inputs(vec![shuffle(0)]), "cannot have 0 partitions"),
        (create_rdd(&sc, "custom", [Input::narrow(&ids)], EmitOversizedBatch).count(), "a batch of 257 records"),
        (run_job(&ids, "custom", [2], ListIds).map(|results| results.len()), "there is no partition 2"),
    ];
    for (result, expected) in cases {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(expected) && error.contains(&format!("custom at {}", file!())), "{error}");
    }
}
