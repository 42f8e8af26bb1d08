use super::Partitioner;
use serde::{Deserialize, Serialize};
use std::hash::{Hash, Hasher};

/// Distributes keys evenly, by a hash that is the same in every process. This is the default partitioner of keyed
/// operations. Wherever a partitioner is expected, a `usize` means a `HashPartitioner` with that many partitions.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let pairs = sc.parallelize([(1, ())]).partition_by(firesteel::HashPartitioner::new(5));
/// assert_eq!(pairs.num_partitions()?, 5);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Serialize, Deserialize, Clone, PartialEq, Eq, Debug)]
#[serde(transparent)]
pub struct HashPartitioner {
    partitions: usize,
}

impl HashPartitioner {
    /// Creates a partitioner with `partitions` partitions.
    ///
    /// ```
    /// use firesteel::{HashPartitioner, Partitioner};
    ///
    /// assert!(HashPartitioner::new(4).partition(&"flint") < 4);
    /// ```
    pub fn new(partitions: usize) -> Self {
        Self { partitions }
    }
}

impl<K: Hash> Partitioner<K> for HashPartitioner {
    fn partitions(&self) -> usize {
        self.partitions
    }

    #[inline]
    fn partition(&self, key: &K) -> usize {
        // Scales the hash to the partition count without a division.
        ((u128::from(compute_stable_hash(key)) * self.partitions as u128) >> 64) as usize
    }
}

impl<K: Hash> Partitioner<K> for usize {
    fn partitions(&self) -> usize {
        *self
    }

    #[inline]
    fn partition(&self, key: &K) -> usize {
        HashPartitioner::new(*self).partition(key)
    }
}

/// Returns a hash of `key` that is the same in every process.
#[inline]
pub(crate) fn compute_stable_hash(key: &impl Hash) -> u64 {
    let mut hasher = StableHasher(0x243f_6a88_85a3_08d3);
    key.hash(&mut hasher);
    hasher.finish()
}

/// Hashes bytes with XXH3, and an integer with one multiplication.
struct StableHasher(u64);

#[inline]
fn mix_bits(word: u64) -> u64 {
    let product = u128::from(word) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

macro_rules! impl_integer_writes {
    ($($method:ident $type:ty),*) => {$(
        #[inline]
        fn $method(&mut self, word: $type) {
            self.0 = mix_bits(self.0 ^ word as u64);
        }
    )*};
}

impl Hasher for StableHasher {
    impl_integer_writes!(write_u8 u8, write_u16 u16, write_u32 u32, write_u64 u64, write_usize usize);

    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.write_u64(xxhash_rust::xxh3::xxh3_64(bytes));
    }

    #[inline]
    fn finish(&self) -> u64 {
        mix_bits(self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The order of a job's output depends on these values.
    #[test]
    fn partition_indices_are_stable() {
        let partitioner = HashPartitioner::new(1000);
        let indices =
            [partitioner.partition(&7_u32), partitioner.partition(&"flint"), partitioner.partition(&(1, "a"))];
        assert_eq!(indices, [418, 313, 455]);
    }

    #[test]
    fn strided_keys_are_distributed_evenly() {
        for stride in [1, 8, 1000, 1 << 20, 1 << 32, 1 << 48] {
            let mut sizes = [0; 8];
            (0..8000_u64).for_each(|n| sizes[HashPartitioner::new(8).partition(&(n * stride))] += 1);
            assert!(sizes.iter().all(|size| (850..1150).contains(size)), "stride {stride}: {sizes:?}");
        }
    }
}
