//! The hash table of keyed operations.
//!
//! It yields entries in insertion order, so neither its random seed nor its capacity affects the output. Keys are
//! hashed one batch at a time, so that their cache misses overlap.

use crate::batch::MAX_BATCH_SIZE;
use crate::specialization::downcast_str;
use foldhash::fast::RandomState;
use prefetch_index::prefetch_index;
use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash, Hasher};
use std::hint::select_unpredictable;

/// A table with at least this many slots is unlikely to fit in the CPU's L2 cache.
const LARGE_SLOT_COUNT: usize = 1 << 16;

pub(crate) struct OrderedHashTable<K, V> {
    entries: Vec<(K, V)>,
    /// The hash of each entry, for rehashing when the table grows.
    hashes: Vec<u32>,
    /// The index, with linear probing. Its length is a power of two, and under half of the slots are used. An empty
    /// slot is 0. In a used slot, the low bits (those of a slot index) hold the entry's index plus 1, and the high bits
    /// are those of the entry's hash.
    slots: Vec<u32>,
    hasher: RandomState,
}

/// A key's hash, and the predicted index of its entry.
#[derive(Clone, Copy)]
pub(crate) struct Probe {
    hash: u32,
    entry_index: u32,
}

const NO_PREDICTION: u32 = u32::MAX;

/// The hash of a key that is not in the table, and the slot where it would be inserted.
pub(crate) struct VacantEntry {
    hash: u32,
    slot: usize,
}

impl<K: Hash + Eq, V> OrderedHashTable<K, V> {
    pub fn new() -> Self {
        Self::with_capacity(0)
    }

    pub fn with_capacity(key_count: usize) -> Self {
        let slots = vec![0; (key_count * 2 + 1).next_power_of_two().max(64)];
        Self {
            entries: Vec::with_capacity(key_count),
            hashes: Vec::with_capacity(key_count),
            slots,
            hasher: RandomState::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn entries(&self) -> &[(K, V)] {
        &self.entries
    }

    pub fn into_entries(self) -> Vec<(K, V)> {
        self.entries
    }

    /// Returns the table's peak size during its next resize, excluding the heap memory that its entries own.
    pub fn get_peak_bytes(&self) -> u64 {
        (2 * (size_of_val(&self.entries[..]) + size_of_val(&self.hashes[..])) + 3 * size_of_val(&self.slots[..])) as u64
    }

    /// Hashes the `keys` of one batch, predicts the indices of their entries, and prefetches those entries.
    #[inline]
    pub fn hash_batch<'a, Q: Hash + 'static>(
        &self,
        keys: impl ExactSizeIterator<Item = &'a Q>,
    ) -> [Probe; MAX_BATCH_SIZE] {
        let (mut probes, count, mask) =
            ([Probe { hash: 0, entry_index: 0 }; MAX_BATCH_SIZE], keys.len(), self.slots.len() - 1);
        for (probe, key) in probes.iter_mut().zip(keys) {
            probe.hash = self.hash_key(key).hash;
            prefetch_index(&self.slots, probe.hash as usize & mask);
        }
        // Nearly every key is in its first or second slot. The selection between them is branchless.
        for Probe { hash, entry_index } in &mut probes[..count] {
            let get_entry_number = |offset: usize, fallback: u32| {
                let slot = self.slots[(*hash as usize + offset) & mask];
                select_unpredictable((slot ^ *hash) as usize <= mask, slot & mask as u32, fallback)
            };
            let entry_number = get_entry_number(0, get_entry_number(1, 0));
            prefetch_index(&self.entries, entry_number.saturating_sub(1) as usize);
            *entry_index = entry_number.wrapping_sub(1);
        }
        probes
    }

    #[inline]
    pub fn hash_key<Q: Hash + 'static>(&self, key: &Q) -> Probe {
        let mut hasher = self.hasher.build_hasher();
        match downcast_str(key) {
            Some(text) => hasher.write(text.as_bytes()),
            None => key.hash(&mut hasher),
        }
        // Using only the fast hasher's low bits would cluster keys that differ only in their high bits.
        Probe { hash: (hasher.finish().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32, entry_index: NO_PREDICTION }
    }

    #[inline]
    pub fn find<Q: Eq>(&mut self, Probe { hash, entry_index }: Probe, key: &Q) -> Result<&mut V, VacantEntry>
    where
        K: Borrow<Q>,
    {
        if self.entries.get(entry_index as usize).is_some_and(|(predicted_key, _)| predicted_key.borrow() == key) {
            return Ok(&mut self.entries[entry_index as usize].1);
        }
        let mask = self.slots.len() - 1;
        let mut slot = hash as usize & mask;
        loop {
            let slot_value = self.slots[slot];
            let Some(entry_index) = (slot_value as usize & mask).checked_sub(1) else {
                return Err(VacantEntry { hash, slot });
            };
            if (slot_value ^ hash) as usize <= mask && self.entries[entry_index].0.borrow() == key {
                return Ok(&mut self.entries[entry_index].1);
            }
            slot = (slot + 1) & mask;
        }
    }

    /// Inserts the `key` for which the last call of `find` returned this vacant entry.
    #[inline]
    pub fn insert(&mut self, VacantEntry { hash, slot }: VacantEntry, key: K, value: V) {
        self.entries.push((key, value));
        self.hashes.push(hash);
        self.slots[slot] = self.encode_slot(hash, self.entries.len());
        if self.entries.len() * 2 >= self.slots.len() {
            self.grow();
        }
    }

    #[inline]
    fn encode_slot(&self, hash: u32, entry_number: usize) -> u32 {
        hash & !((self.slots.len() - 1) as u32) | entry_number as u32
    }

    #[cold]
    fn grow(&mut self) {
        let mask = self.slots.len() * if self.slots.len() < LARGE_SLOT_COUNT { 4 } else { 2 } - 1;
        u32::try_from(mask).expect("a partition has under 2^31 distinct keys");
        self.slots = vec![0; mask + 1];
        for (&hash, entry_number) in self.hashes.iter().zip(1..) {
            let mut slot = hash as usize & mask;
            while self.slots[slot] != 0 {
                slot = (slot + 1) & mask;
            }
            self.slots[slot] = self.encode_slot(hash, entry_number);
        }
    }

    pub fn drain(&mut self) -> impl Iterator<Item = (K, V)> {
        if !self.entries.is_empty() {
            self.slots.fill(0);
        }
        self.hashes.clear();
        self.entries.drain(..)
    }
}
