//! Estimates the heap memory that a record owns, from the calls that its `Serialize` makes.

use serde::ser::{self, Serialize, Serializer};
use std::{fmt, ops::Range};

/// How many items of a long collection are sampled.
const SAMPLE_COUNT: usize = 8;
/// The pointer, length and capacity of a `String` or a `Vec`.
const HEADER_BYTES: usize = 24;

/// Estimates the bytes that `record` owns in addition to its inline size.
#[inline]
pub fn estimate_heap_size<T: Serialize>(record: &T) -> u64 {
    if may_own_heap_memory::<T>() { measure_field(record, true).heap as u64 } else { 0 }
}

/// Like [`estimate_heap_size`], but counts every string as heap-allocated, so that equal records give equal estimates
/// however they were constructed.
#[inline]
pub fn estimate_heap_size_deterministic<T: Serialize>(record: &T) -> u64 {
    if may_own_heap_memory::<T>() { measure_field(record, false).heap as u64 } else { 0 }
}

/// Returns false for a type without drop glue, which owns no heap memory.
const fn may_own_heap_memory<T>() -> bool {
    std::mem::needs_drop::<T>()
}

#[derive(Clone, Copy, Default)]
struct SizeEstimate {
    inline: usize,
    heap: usize,
}

/// Estimates the real size of an allocation of `bytes`: allocators round up, and collections have spare capacity.
#[inline]
fn estimate_allocation_size(bytes: usize) -> usize {
    (bytes + bytes / 8).next_multiple_of(16)
}

/// Measures a value whose real address and inline size are known.
#[inline]
fn measure_field<T: Serialize + ?Sized>(value: &T, detects_inline_strings: bool) -> SizeEstimate {
    let (start, size) = (std::ptr::from_ref(value).addr(), size_of_val(value));
    let mut estimator =
        SizeEstimator { sum: SizeEstimate::default(), address_range: start..start + size, detects_inline_strings };
    let _ = value.serialize(&mut estimator);
    // If the contents are much larger than the value itself, the value must be a pointer to them.
    let boxed_bytes = if size <= 16 && estimator.sum.inline > HEADER_BYTES {
        estimate_allocation_size(estimator.sum.inline)
    } else {
        0
    };
    SizeEstimate { inline: size, heap: estimator.sum.heap + boxed_bytes }
}

struct SizeEstimator {
    sum: SizeEstimate,
    /// The address range of the value. A string within this range is stored inline, and needs no allocation.
    address_range: Range<usize>,
    detects_inline_strings: bool,
}

impl SizeEstimator {
    #[inline]
    fn add(&mut self, inline: usize, heap: usize) -> Result<(), fmt::Error> {
        self.sum = SizeEstimate { inline: self.sum.inline + inline, heap: self.sum.heap + heap };
        Ok(())
    }

    #[inline]
    fn add_field<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), fmt::Error> {
        let SizeEstimate { inline, heap } = measure_field(value, self.detects_inline_strings);
        self.add(inline, heap)
    }

    /// Adds `count` items like `item`. Serde passes a collection's items by reference, so their inline size must be
    /// estimated from their contents too.
    #[inline]
    fn add_item<T: Serialize + ?Sized>(&mut self, item: &T, count: usize) -> Result<(), fmt::Error> {
        let mut estimator = SizeEstimator { sum: SizeEstimate::default(), address_range: 0..0, ..*self };
        item.serialize(&mut estimator)?;
        self.add(0, count * (estimator.sum.inline + estimator.sum.inline / 8 + estimator.sum.heap))
    }

    #[inline]
    fn add_collection<I: Iterator>(
        &mut self,
        items: I,
        mut add: impl FnMut(&mut Self, I::Item, usize) -> Result<(), fmt::Error>,
    ) -> Result<(), fmt::Error> {
        let count = items.size_hint().0;
        self.add(HEADER_BYTES, if count > 0 { 16 } else { 0 })?;
        let step = count.div_ceil(SAMPLE_COUNT).max(1);
        items.step_by(step).try_for_each(|item| add(self, item, step))
    }
}

macro_rules! scalars {
    ($($method:ident($type:ty)),*) => {$(
        #[inline]
        fn $method(self, _: $type) -> Result<(), fmt::Error> {
            self.add(size_of::<$type>(), 0)
        }
    )*};
}

macro_rules! compound_starts {
    ($($method:ident($($unused:ty),*) $inline:expr;)*) => {$(
        #[inline]
        fn $method(self, $(_: $unused),*) -> Result<Self, fmt::Error> {
            self.add($inline, 0).map(|()| self)
        }
    )*};
}

type Name = &'static str;

impl Serializer for &mut SizeEstimator {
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
        serialize_bool(bool), serialize_char(char), serialize_f32(f32), serialize_f64(f64),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64), serialize_i128(i128),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64), serialize_u128(u128),
        serialize_unit_struct(Name)
    }

    compound_starts! {
        serialize_seq(Option<usize>) HEADER_BYTES;
        serialize_map(Option<usize>) HEADER_BYTES;
        serialize_tuple(usize) 0;
        serialize_tuple_struct(Name, usize) 0;
        serialize_struct(Name, usize) 0;
        serialize_tuple_variant(Name, u32, Name, usize) 8;
        serialize_struct_variant(Name, u32, Name, usize) 8;
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Result<(), fmt::Error> {
        self.serialize_bytes(text.as_bytes())
    }

    #[inline]
    fn serialize_bytes(self, bytes: &[u8]) -> Result<(), fmt::Error> {
        let is_inline = self.detects_inline_strings && self.address_range.contains(&bytes.as_ptr().addr());
        self.add(HEADER_BYTES, if is_inline { 0 } else { estimate_allocation_size(bytes.len()) })
    }

    fn serialize_none(self) -> Result<(), fmt::Error> {
        self.add(HEADER_BYTES, 0)
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), fmt::Error> {
        self.add_field(value)
    }

    fn serialize_unit(self) -> Result<(), fmt::Error> {
        Ok(())
    }

    fn serialize_unit_variant(self, _: Name, _: u32, _: Name) -> Result<(), fmt::Error> {
        self.add(8, 0)
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Result<(), fmt::Error> {
        self.add_field(value)
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(self, _: Name, _: u32, _: Name, value: &T) -> fmt::Result {
        self.add(8, 0).and_then(|()| self.add_field(value))
    }

    #[inline]
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result<(), fmt::Error> {
        self.add_collection(items.into_iter(), |estimator, item, count| estimator.add_item(&item, count))
    }

    fn collect_map<K: Serialize, V: Serialize, I: IntoIterator<Item = (K, V)>>(self, entries: I) -> fmt::Result {
        self.add_collection(entries.into_iter(), |estimator, (key, value), count| {
            // Hash tables and trees are about half full.
            estimator.add(0, count * HEADER_BYTES)?;
            estimator.add_item(&key, count).and_then(|()| estimator.add_item(&value, count))
        })
    }
}

macro_rules! compounds {
    ($($kind:ident { $($method:ident($($unused:ty)?) => $add:ident($($count:literal)?)),* })*) => {$(
        impl ser::$kind for &mut SizeEstimator {
            type Ok = ();
            type Error = fmt::Error;

            $(#[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $(_: $unused,)? value: &T) -> Result<(), fmt::Error> {
                self.$add(value $(, $count)?)
            })*

            #[inline]
            fn end(self) -> Result<(), fmt::Error> {
                Ok(())
            }
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element() => add_item(1) }
    SerializeMap { serialize_key() => add_item(1), serialize_value() => add_item(1) }
    SerializeTuple { serialize_element() => add_field() }
    SerializeTupleStruct { serialize_field() => add_field() }
    SerializeTupleVariant { serialize_field() => add_field() }
    SerializeStruct { serialize_field(Name) => add_field() }
    SerializeStructVariant { serialize_field(Name) => add_field() }
}
