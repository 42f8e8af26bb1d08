//! What the engine needs from a record type: an encoding, a size estimate and a checksum.

mod fingerprint;
pub mod size_estimator;

pub use fingerprint::Fingerprint;

use crate::codec::{Decoder, Encoder, Error};
use serde::{Serialize, de::DeserializeOwned};

/// A type whose values can be shuffled, cached and returned to the driver.
///
/// Every type that implements `Clone`, `Serialize` and `Deserialize` is a record. Implement this trait for a type that
/// has an encoding of its own, such as a batch of columns.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a record",
    note = "for a type of your own, add `#[derive(Clone, serde::Serialize, serde::Deserialize)]`, or implement `Record`"
)]
pub trait Record: Clone + Send + Sync + 'static {
    /// Appends this record to `encoder`, as one or more values. Equal records should have equal encodings.
    fn encode(&self, encoder: &mut Encoder) -> Result<(), Error>;

    /// Reads the values that one call of [`encode`](Self::encode) appended.
    fn decode(decoder: &mut Decoder) -> Result<Self, Error>;

    /// Estimates the bytes that this record owns in addition to its inline size. Memory limits depend on the estimate.
    fn estimate_heap_size(&self) -> u64;

    /// Returns a hash that is the same for equal records in every process of the app. It is the record's part of a
    /// cached partition's checksum. The default hashes the encoding, so override it if that is expensive.
    fn compute_hash(&self) -> u64 {
        let mut encoder = Encoder::default();
        // A record that fails to encode can never leave memory, so the part before the failure is sufficient.
        let _ = self.encode(&mut encoder);
        xxhash_rust::xxh3::xxh3_64(encoder.bytes())
    }

    /// Appends the same bytes as [`encode`](Self::encode), and returns their count. The shuffle calls this.
    #[doc(hidden)]
    #[inline]
    fn encode_and_measure(&self, encoder: &mut Encoder) -> Result<usize, Error> {
        let start = encoder.bytes().len();
        self.encode(encoder)?;
        Ok(encoder.bytes().len() - start)
    }

    /// Appends as many of the next records to `records` as a fast path can decode, up to a length of `max_count`.
    #[doc(hidden)]
    #[inline]
    fn decode_primitives(_decoder: &mut Decoder, _records: &mut Vec<Self>, _max_count: usize) {}
}

#[diagnostic::do_not_recommend]
impl<T: Clone + Serialize + DeserializeOwned + Send + Sync + 'static> Record for T {
    #[inline(always)]
    fn encode(&self, encoder: &mut Encoder) -> Result<(), Error> {
        encoder.push(self)
    }

    #[inline(always)]
    fn decode(decoder: &mut Decoder) -> Result<Self, Error> {
        decoder.decode_next()
    }

    #[inline(always)]
    fn estimate_heap_size(&self) -> u64 {
        size_estimator::estimate_heap_size(self)
    }

    #[inline(always)]
    fn compute_hash(&self) -> u64 {
        fingerprint::hash_value(self)
    }

    #[inline(always)]
    fn encode_and_measure(&self, encoder: &mut Encoder) -> Result<usize, Error> {
        encoder.push_record(self)
    }

    #[inline(always)]
    fn decode_primitives(decoder: &mut Decoder, records: &mut Vec<Self>, max_count: usize) {
        if const { !std::mem::needs_drop::<T>() } {
            decoder.decode_primitives(records, max_count);
        }
    }
}
