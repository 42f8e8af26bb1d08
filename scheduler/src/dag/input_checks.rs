//! Compares the checksums of an input partition that an operation computes more than once.

use super::stage::Stage;
use crate::lineage::InputCheck;
use firesteel_executor::messages::{InputChecksum, RddId};

/// Returns the advice for an operation whose input differed between two reads. `is_persisted` is whether that input has
/// a storage level.
pub fn get_changed_input_hint(is_persisted: bool) -> &'static str {
    if is_persisted {
        "the input is cached, but was computed again, as it is after a block is lost or evicted; `checkpoint` the input"
    } else {
        "`cache` or `checkpoint` the input"
    }
}

impl Stage {
    /// Records the input `checksums` of a successful task. If one differs from that of an earlier read, returns the id
    /// of the reading operator and an error message.
    pub fn check_inputs(&mut self, checksums: &[InputChecksum]) -> Result<(), (RddId, String)> {
        for &InputChecksum { reader, input, checksum } in checksums {
            let difference = match self.plan.rdds.get(&reader).and_then(|rdd| rdd.layout.input_check.as_ref()) {
                None => continue,
                Some(InputCheck::SameRecords) if *self.input_checksums.entry(input).or_insert(checksum) == checksum => {
                    continue;
                }
                Some(InputCheck::SameRecords) => "other records",
                Some(InputCheck::SameSequence(reads)) => {
                    let mut reads = reads.lock();
                    let checksums_by_reader = reads.entry(input.1).or_default();
                    if checksums_by_reader
                        .iter()
                        .all(|(other, known_checksum)| *other == reader || *known_checksum == checksum)
                    {
                        checksums_by_reader.insert(reader, checksum);
                        continue;
                    }
                    "other records or another order"
                }
            };
            let partition = input.1;
            let hint = get_changed_input_hint(self.plan.persisted_rdds.contains(&input.0));
            return Err((
                reader,
                format!("input partition {partition} had {difference} when it was read again; {hint}"),
            ));
        }
        Ok(())
    }
}
