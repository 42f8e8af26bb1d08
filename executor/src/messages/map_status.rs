//! The result of a map task.

use super::Checksum;
use bytes::Bytes;

const CHECKSUM_BYTES: usize = size_of::<Checksum>();
/// Set in each byte of a size except its last.
const CONTINUATION_BIT: u8 = 0x80;

/// The checksum of a map output, and its size for each reduce partition.
///
/// A driver holds one for every map output, so it stays in its compact encoded form: the little-endian checksum, and
/// then each size in LEB128. Empty reduce partitions at the end are omitted.
#[derive(Clone, PartialEq, Eq, Debug)]
pub struct MapStatus(Bytes);

impl MapStatus {
    /// Creates the status of a map output that has `reducer_bytes[index]` bytes for the reduce partition `index`.
    pub fn new(checksum: Checksum, reducer_bytes: &[u64]) -> Self {
        let reducer_count = reducer_bytes.iter().rposition(|bytes| *bytes > 0).map_or(0, |index| index + 1);
        let mut encoded = Vec::with_capacity(CHECKSUM_BYTES + 2 * reducer_count);
        encoded.extend(checksum.to_le_bytes());
        for &(mut remaining) in &reducer_bytes[..reducer_count] {
            while remaining >= u64::from(CONTINUATION_BIT) {
                encoded.push(remaining as u8 | CONTINUATION_BIT);
                remaining >>= 7;
            }
            encoded.push(remaining as u8);
        }
        Self(encoded.into())
    }

    /// Reads the `result` of a map task. Returns `None` if it is truncated.
    pub fn decode(result: Bytes) -> Option<Self> {
        let is_complete = result.get(CHECKSUM_BYTES..)?.last().is_none_or(|byte| byte & CONTINUATION_BIT == 0);
        is_complete.then_some(Self(result))
    }

    /// Returns the encoded form, which [`decode`](Self::decode) reads.
    pub fn into_bytes(self) -> Bytes {
        self.0
    }

    /// Returns the checksum of the map output.
    pub fn get_checksum(&self) -> Checksum {
        Checksum::from_le_bytes(*self.0.first_chunk().expect("both constructors ensure that the checksum is present"))
    }

    /// Yields the encoded size of each reduce partition in order, up to the last one that is not empty.
    pub fn iter_reducer_bytes(&self) -> impl Iterator<Item = u64> {
        let encoded_sizes = self.0[CHECKSUM_BYTES..].split_inclusive(|byte| byte & CONTINUATION_BIT == 0);
        encoded_sizes.map(|bytes| bytes.iter().rfold(0, |size, byte| size << 7 | u64::from(byte & !CONTINUATION_BIT)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_round_trip_without_trailing_empty_reducers() {
        let encoded = MapStatus::new(u64::MAX - 1, &[0, 127, 128, 0, 1 << 40, u64::MAX, 0, 0]).into_bytes();
        let status = MapStatus::decode(encoded).unwrap();
        assert_eq!(status.get_checksum(), u64::MAX - 1);
        assert_eq!(Vec::from_iter(status.iter_reducer_bytes()), [0, 127, 128, 0, 1 << 40, u64::MAX]);
        assert_eq!(MapStatus::new(7, &[0; 1000]).into_bytes().len(), CHECKSUM_BYTES);
    }

    #[test]
    fn truncated_status_is_rejected() {
        let encoded = MapStatus::new(7, &[300]).into_bytes();
        assert_eq!(MapStatus::decode(encoded.slice(..CHECKSUM_BYTES - 1)), None);
        assert_eq!(MapStatus::decode(encoded.slice(..CHECKSUM_BYTES + 1)), None);
    }
}
