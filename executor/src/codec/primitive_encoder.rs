//! A fast path of the encoder for numbers and tuples of numbers. It writes the same bytes into a fixed-size buffer, so
//! the compiler reduces a record to a few stores. Other values fall back to the full encoder.

use super::primitive_decoder::NotPrimitive;
use super::{LONG_LENGTH_MARKER, tag};
use serde::ser::{self, Impossible, Serialize};

/// Holds the unwritten part of the buffer.
pub(super) struct PrimitiveEncoder<'a>(pub &'a mut [u8]);

type Result<T = ()> = std::result::Result<T, NotPrimitive>;
type Unsupported = Impossible<(), NotPrimitive>;

impl ser::Error for NotPrimitive {
    #[inline]
    fn custom<T>(_: T) -> Self {
        Self
    }
}

impl PrimitiveEncoder<'_> {
    #[inline]
    fn write_tagged<const N: usize>(&mut self, tag: u8, body: [u8; N]) -> Result {
        let destination = self.0.split_off_mut(..1 + N).ok_or(NotPrimitive)?;
        destination[0] = tag;
        destination[1..].copy_from_slice(&body);
        Ok(())
    }
}

macro_rules! numbers {
    ($($method:ident $type:ty => $tag:ident,)*) => {$(
        #[inline]
        fn $method(self, value: $type) -> Result {
            self.write_tagged(tag::$tag, value.to_le_bytes())
        }
    )*};
}

macro_rules! unsupported {
    ($($method:ident $(<$value:ident>)? ($($argument:ty),*) -> $output:ty,)*) => {$(
        #[inline]
        fn $method $(<$value: Serialize + ?Sized>)? (self, $(_: $argument),*) -> Result<$output> {
            Err(NotPrimitive)
        }
    )*};
}

impl<'a, 'w> ser::Serializer for &'a mut PrimitiveEncoder<'w> {
    type Ok = ();
    type Error = NotPrimitive;
    type SerializeTuple = Items<'a, 'w>;
    type SerializeSeq = Unsupported;
    type SerializeTupleStruct = Unsupported;
    type SerializeTupleVariant = Unsupported;
    type SerializeMap = Unsupported;
    type SerializeStruct = Unsupported;
    type SerializeStructVariant = Unsupported;

    numbers! {
        serialize_u8 u8 => U8, serialize_u16 u16 => U16, serialize_u32 u32 => U32, serialize_u64 u64 => U64,
        serialize_i8 i8 => I8, serialize_i16 i16 => I16, serialize_i32 i32 => I32, serialize_i64 i64 => I64,
        serialize_f32 f32 => F32, serialize_f64 f64 => F64,
    }

    #[inline]
    fn serialize_unit(self) -> Result {
        self.write_tagged(tag::UNIT, [])
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Result {
        value.serialize(self)
    }

    #[inline]
    fn serialize_tuple(self, length: usize) -> Result<Items<'a, 'w>> {
        self.write_tagged(
            tag::SEQ,
            [u8::try_from(length).ok().filter(|length| *length < LONG_LENGTH_MARKER).ok_or(NotPrimitive)?],
        )?;
        Ok(Items { encoder: self, remaining_count: length })
    }

    unsupported! {
        serialize_bool(bool) -> (),
        serialize_char(char) -> (),
        serialize_str(&str) -> (),
        serialize_bytes(&[u8]) -> (),
        serialize_none() -> (),
        serialize_some<T>(&T) -> (),
        serialize_unit_struct(&str) -> (),
        serialize_unit_variant(&str, u32, &str) -> (),
        serialize_newtype_variant<T>(&str, u32, &str, &T) -> (),
        serialize_seq(Option<usize>) -> Unsupported,
        serialize_tuple_struct(&str, usize) -> Unsupported,
        serialize_tuple_variant(&str, u32, &str, usize) -> Unsupported,
        serialize_map(Option<usize>) -> Unsupported,
        serialize_struct(&str, usize) -> Unsupported,
        serialize_struct_variant(&str, u32, &str, usize) -> Unsupported,
    }
}

pub(super) struct Items<'a, 'w> {
    encoder: &'a mut PrimitiveEncoder<'w>,
    remaining_count: usize,
}

impl ser::SerializeTuple for Items<'_, '_> {
    type Ok = ();
    type Error = NotPrimitive;

    #[inline]
    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        self.remaining_count = self.remaining_count.checked_sub(1).ok_or(NotPrimitive)?;
        value.serialize(&mut *self.encoder)
    }

    #[inline]
    fn end(self) -> Result {
        if self.remaining_count == 0 { Ok(()) } else { Err(NotPrimitive) }
    }
}
