//! The checksum of a partition that is held as records. It hashes them as they serialize, without encoding them.
//!
//! Equal records have equal hashes in every process of an app. The entries of a map or a `HashSet` are hashed without
//! regard to their order, as `==` compares them.

use super::Record;
use crate::messages::Checksum;
use foldhash::fast::{FixedState, FoldHasher};
use serde::ser::{self, Serialize, Serializer};
use std::any::type_name;
use std::fmt;
use std::hash::{BuildHasher, Hasher};

/// A running checksum of a sequence of records.
#[derive(Clone, Copy, Default)]
pub struct Fingerprint {
    sum: u64,
    sum_of_prefixes: u64,
}

impl Fingerprint {
    /// Adds `records`. How a sequence is divided among calls does not change the result.
    #[inline]
    pub fn add_records<'a, T: Record>(&mut self, records: impl Iterator<Item = &'a T>) {
        let Self { mut sum, mut sum_of_prefixes } = *self;
        for record in records {
            sum = sum.wrapping_add(record.compute_hash());
            sum_of_prefixes = sum_of_prefixes.wrapping_add(sum).rotate_left(1);
        }
        *self = Self { sum, sum_of_prefixes };
    }

    /// Returns a checksum of the records and their order.
    pub fn get_ordered_checksum(self) -> Checksum {
        hash_value(&(self.sum, self.sum_of_prefixes))
    }

    /// Returns a checksum of the records in any order.
    pub fn get_unordered_checksum(self) -> Checksum {
        self.sum
    }
}

/// Hashes `value`. If its `Serialize` fails, it is hashed up to the failure; such a record can never leave memory.
#[inline]
pub(super) fn hash_value<T: Serialize + ?Sized>(value: &T) -> u64 {
    let mut hasher = ValueHasher(FixedState::default().build_hasher());
    // An empty hasher would finish with its seed.
    hasher.0.write_u8(1);
    let _ = value.serialize(&mut hasher);
    hasher.0.finish()
}

struct ValueHasher(FoldHasher<'static>);

impl ValueHasher {
    #[inline]
    fn add_unordered(&mut self, items: impl IntoIterator<Item: Serialize>) -> fmt::Result {
        let hashes = items.into_iter().map(|item| hash_value(&item));
        self.serialize_u64(hashes.fold(0, u64::wrapping_add))
    }
}

macro_rules! scalars {
    ($($method:ident($type:ty) => $write:ident($convert:expr),)*) => {$(
        #[inline]
        fn $method(self, value: $type) -> fmt::Result {
            self.0.$write($convert(value));
            Ok(())
        }
    )*};
}

type Name = &'static str;

impl Serializer for &mut ValueHasher {
    type Ok = ();
    type Error = fmt::Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    scalars! {
        serialize_bool(bool) => write_u8(u8::from),
        serialize_char(char) => write_u32(u32::from),
        serialize_f32(f32) => write_u32(f32::to_bits),
        serialize_f64(f64) => write_u64(f64::to_bits),
        serialize_i8(i8) => write_u8(i8::cast_unsigned),
        serialize_i16(i16) => write_u16(i16::cast_unsigned),
        serialize_i32(i32) => write_u32(i32::cast_unsigned),
        serialize_i64(i64) => write_u64(i64::cast_unsigned),
        serialize_i128(i128) => write_u128(i128::cast_unsigned),
        serialize_u8(u8) => write_u8(u8::from),
        serialize_u16(u16) => write_u16(u16::from),
        serialize_u32(u32) => write_u32(u32::from),
        serialize_u64(u64) => write_u64(u64::from),
        serialize_u128(u128) => write_u128(u128::from),
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }

    #[inline]
    fn serialize_str(self, text: &str) -> fmt::Result {
        self.serialize_bytes(text.as_bytes())
    }

    #[inline]
    fn serialize_bytes(self, bytes: &[u8]) -> fmt::Result {
        // The hasher does not order bytes relative to the numbers around them, so the length marks their position.
        self.0.write_u32(bytes.len() as u32);
        self.0.write(bytes);
        Ok(())
    }

    #[inline]
    fn serialize_none(self) -> fmt::Result {
        self.serialize_u8(0)
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> fmt::Result {
        self.0.write_u8(1);
        value.serialize(self)
    }

    #[inline]
    fn serialize_unit(self) -> fmt::Result {
        Ok(())
    }

    #[inline]
    fn serialize_unit_struct(self, _: Name) -> fmt::Result {
        Ok(())
    }

    #[inline]
    fn serialize_unit_variant(self, _: Name, variant: u32, _: Name) -> fmt::Result {
        self.serialize_u32(variant)
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> fmt::Result {
        value.serialize(self)
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: Name,
        variant: u32,
        _: Name,
        value: &T,
    ) -> fmt::Result {
        self.0.write_u32(variant);
        value.serialize(self)
    }

    #[inline]
    fn serialize_seq(self, length: Option<usize>) -> Result<Self, fmt::Error> {
        self.0.write_u32(length.unwrap_or(0) as u32);
        Ok(self)
    }

    #[inline]
    fn serialize_tuple(self, _: usize) -> Result<Self, fmt::Error> {
        Ok(self)
    }

    #[inline]
    fn serialize_tuple_struct(self, _: Name, _: usize) -> Result<Self, fmt::Error> {
        Ok(self)
    }

    #[inline]
    fn serialize_tuple_variant(self, _: Name, variant: u32, _: Name, _: usize) -> Result<Self, fmt::Error> {
        self.0.write_u32(variant);
        Ok(self)
    }

    #[inline]
    fn serialize_map(self, length: Option<usize>) -> Result<Self, fmt::Error> {
        self.serialize_seq(length)
    }

    #[inline]
    fn serialize_struct(self, _: Name, _: usize) -> Result<Self, fmt::Error> {
        Ok(self)
    }

    #[inline]
    fn serialize_struct_variant(self, _: Name, variant: u32, _: Name, _: usize) -> Result<Self, fmt::Error> {
        self.0.write_u32(variant);
        Ok(self)
    }

    /// Serde serializes a set like a vector, so only the type's name distinguishes them. A set type that is not
    /// recognized is hashed in order, which can cause an unnecessary rollback but never hides a change.
    #[inline]
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> fmt::Result {
        if type_name::<I>().starts_with("&std::collections::hash::set::HashSet<") {
            return self.add_unordered(items);
        }
        let mut items = items.into_iter();
        self.0.write_u32(items.size_hint().0 as u32);
        items.try_for_each(|item| item.serialize(&mut *self))
    }

    #[inline]
    fn collect_map<K: Serialize, V: Serialize, I: IntoIterator<Item = (K, V)>>(self, entries: I) -> fmt::Result {
        self.add_unordered(entries)
    }
}

macro_rules! compounds {
    ($($kind:ident { $($method:ident($($name:ty)?)),* $(; $skip_field:ident)? })*) => {$(
        impl ser::$kind for &mut ValueHasher {
            type Ok = ();
            type Error = fmt::Error;

            $(#[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> fmt::Result {
                value.serialize(&mut **self)
            })*

            // Field names are not hashed, so without this marker a value could move to another field undetected.
            $(#[inline]
            fn $skip_field(&mut self, _: Name) -> fmt::Result {
                self.0.write_u8(0);
                Ok(())
            })?

            #[inline]
            fn end(self) -> fmt::Result {
                Ok(())
            }
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element() }
    SerializeMap { serialize_key(), serialize_value() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeStruct { serialize_field(Name); skip_field }
    SerializeStructVariant { serialize_field(Name); skip_field }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::{BTreeSet, HashMap, HashSet};

    fn fingerprint_batches<T: Record>(batches: &[&[T]]) -> Fingerprint {
        let mut fingerprint = Fingerprint::default();
        for batch in batches {
            fingerprint.add_records(batch.iter());
        }
        fingerprint
    }

    #[test]
    fn ordered_checksum_depends_on_record_order_but_not_on_batching() {
        let single_batch = fingerprint_batches(&[&[1, 2, 3]]);
        let split = fingerprint_batches(&[&[1], &[], &[2, 3]]);
        let permuted = fingerprint_batches(&[&[2, 1, 3]]);
        assert_eq!(single_batch.get_ordered_checksum(), split.get_ordered_checksum());
        assert_ne!(single_batch.get_ordered_checksum(), permuted.get_ordered_checksum());
        assert_eq!(single_batch.get_unordered_checksum(), permuted.get_unordered_checksum());
    }

    #[test]
    fn equal_hash_containers_have_equal_hashes() {
        let create_record = || (HashSet::<u32>::from_iter(0..100), HashMap::<u32, u32>::from_iter((0..100).zip(1..)));
        assert_eq!(hash_value(&create_record()), hash_value(&create_record()));
        assert_ne!(hash_value(&HashSet::from([1, 2])), hash_value(&HashSet::from([1, 3])));
        assert_ne!(hash_value(&HashMap::from([(1, 2), (3, 4)])), hash_value(&HashMap::from([(1, 4), (3, 2)])));
    }

    #[test]
    fn hash_depends_on_which_field_is_skipped() {
        #[derive(serde::Serialize)]
        struct Sample {
            #[serde(skip_serializing_if = "Option::is_none")]
            training: Option<u32>,
            #[serde(skip_serializing_if = "Option::is_none")]
            validation: Option<u32>,
        }
        let training = Sample { training: Some(7), validation: None };
        let validation = Sample { training: None, validation: Some(7) };
        assert_ne!(hash_value(&training), hash_value(&validation));
    }

    #[test]
    fn similar_partitions_have_different_checksums() {
        type Row = (Vec<u8>, Vec<u8>, Option<u8>, &'static str, &'static str);
        let records: [Row; 8] = [
            (vec![], vec![], None, "", ""),
            (vec![0], vec![], None, "", ""),
            (vec![], vec![0], None, "", ""),
            (vec![1, 2], vec![], None, "", ""),
            (vec![2, 1], vec![], None, "", ""),
            (vec![], vec![], Some(0), "", ""),
            (vec![], vec![], None, "a", "b"),
            (vec![], vec![], None, "b", "a"),
        ];
        assert_eq!(BTreeSet::from_iter(records.iter().map(hash_value)).len(), records.len());
        let units = (0..1000).map(|count| fingerprint_batches(&[&vec![(); count]]).get_ordered_checksum());
        assert_eq!(BTreeSet::from_iter(units).len(), 1000);
    }
}
