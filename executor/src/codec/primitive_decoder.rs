//! A fast path of the decoder for numbers and tuples of numbers. It has no type conversions and no error messages, so
//! the compiler reduces a record to a few comparisons and loads. Other values fall back to the full decoder.

use super::{LONG_LENGTH_MARKER, tag};
use serde::de::{self, DeserializeSeed, Deserializer, Visitor};

pub(super) struct PrimitiveDecoder<'de>(pub &'de [u8]);

#[derive(Debug, thiserror::Error)]
#[error("the value is not a number or a tuple of numbers")]
pub(super) struct NotPrimitive;

impl de::Error for NotPrimitive {
    #[inline]
    fn custom<T>(_: T) -> Self {
        Self
    }
}

impl PrimitiveDecoder<'_> {
    /// Reads `tag` and the `N` bytes after it. Fails if the next byte is not `tag`.
    #[inline]
    fn read_tagged<const N: usize>(&mut self, tag: u8) -> Result<[u8; N], NotPrimitive> {
        let body = self.0.strip_prefix(&[tag]).and_then(<[u8]>::split_first_chunk);
        let (body, remaining) = body.ok_or(NotPrimitive)?;
        self.0 = remaining;
        Ok(*body)
    }
}

macro_rules! numbers {
    ($($method:ident $visit:ident $type:ty => $tag:ident,)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, NotPrimitive> {
            visitor.$visit(<$type>::from_le_bytes(self.read_tagged(tag::$tag)?))
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut PrimitiveDecoder<'de> {
    type Error = NotPrimitive;

    numbers! {
        deserialize_u8 visit_u8 u8 => U8, deserialize_u16 visit_u16 u16 => U16,
        deserialize_u32 visit_u32 u32 => U32, deserialize_u64 visit_u64 u64 => U64,
        deserialize_i32 visit_i32 i32 => I32, deserialize_i64 visit_i64 i64 => I64,
        deserialize_f32 visit_f32 f32 => F32, deserialize_f64 visit_f64 f64 => F64,
    }

    #[inline]
    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, NotPrimitive> {
        Err(NotPrimitive)
    }

    #[inline]
    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, NotPrimitive> {
        self.read_tagged::<0>(tag::UNIT).and_then(|_| visitor.visit_unit())
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, NotPrimitive> {
        visitor.visit_newtype_struct(self)
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, NotPrimitive> {
        if length >= LONG_LENGTH_MARKER.into() || self.read_tagged(tag::SEQ)? != [length as u8] {
            return Err(NotPrimitive);
        }
        let mut items = Items { decoder: self, remaining_count: length };
        let value = visitor.visit_seq(&mut items)?;
        if items.remaining_count == 0 { Ok(value) } else { Err(NotPrimitive) }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i128 u128 char str string bytes byte_buf option unit_struct seq tuple_struct map struct enum
        identifier ignored_any
    }
}

struct Items<'a, 'de> {
    decoder: &'a mut PrimitiveDecoder<'de>,
    remaining_count: usize,
}

impl<'de> de::SeqAccess<'de> for Items<'_, 'de> {
    type Error = NotPrimitive;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, NotPrimitive> {
        let Some(remaining_count) = self.remaining_count.checked_sub(1) else { return Ok(None) };
        self.remaining_count = remaining_count;
        seed.deserialize(&mut *self.decoder).map(Some)
    }
}
