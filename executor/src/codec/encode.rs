use super::primitive_encoder::PrimitiveEncoder;
use super::{Error, LONG_LENGTH_MARKER, Result, tag};
use serde::ser::{self, Serialize};

/// Appends values to a stream that one [`Decoder`](super::Decoder) reads from its start.
#[derive(Default)]
pub struct Encoder {
    bytes: Vec<u8>,
    names: Vec<&'static str>,
    /// The index of the predicted next name. Fields repeat in order, so it is nearly always the last name's successor.
    predicted_name_index: usize,
}

impl Encoder {
    /// Appends one value.
    #[inline]
    pub fn push<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        value.serialize(self)
    }

    /// Appends `bytes` as one value, with one copy.
    #[inline]
    pub fn push_bytes(&mut self, bytes: &[u8]) {
        self.write_header(tag::BYTES, bytes.len());
        self.bytes.extend_from_slice(bytes);
    }

    /// Appends the same bytes as [`push`](Self::push), and returns their count. It is faster for a small tuple of
    /// numbers.
    #[inline]
    pub fn push_record<T: Serialize>(&mut self, record: &T) -> Result<usize> {
        const BUFFER_BYTES: usize = 32;
        let start = self.bytes.len();
        if const { size_of::<T>() <= 24 && !std::mem::needs_drop::<T>() }
            && self.bytes.capacity() - start >= BUFFER_BYTES
        {
            self.bytes.extend_from_slice(&[0; BUFFER_BYTES]);
            let mut encoder = PrimitiveEncoder(&mut self.bytes[start..][..BUFFER_BYTES]);
            let written = record.serialize(&mut encoder).map(|()| BUFFER_BYTES - encoder.0.len());
            self.bytes.truncate(start + written.as_ref().unwrap_or(&0));
            if let Ok(length) = written {
                return Ok(length);
            }
        }
        self.push(record).map(|()| self.bytes.len() - start)
    }

    /// Returns the bytes written so far.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Returns the complete stream.
    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    /// Starts a new stream in the same buffer, and shrinks the buffer's capacity to `max_capacity`.
    pub fn clear(&mut self, max_capacity: usize) {
        self.bytes.clear();
        self.bytes.shrink_to(max_capacity);
        self.names.clear();
    }

    #[inline]
    fn write_length(&mut self, length: usize) {
        if length < usize::from(LONG_LENGTH_MARKER) {
            self.bytes.push(length as u8);
        } else {
            self.bytes.push(LONG_LENGTH_MARKER);
            self.bytes.extend_from_slice(&(length as u64).to_le_bytes());
        }
    }

    #[inline]
    fn write_header(&mut self, tag: u8, length: usize) {
        if length < usize::from(LONG_LENGTH_MARKER) {
            self.bytes.extend_from_slice(&[tag, length as u8]);
        } else {
            self.bytes.push(tag);
            self.write_length(length);
        }
    }

    #[inline]
    fn write_name(&mut self, name: &'static str) {
        if self.names.get(self.predicted_name_index).is_some_and(|predicted| std::ptr::eq(*predicted, name)) {
            self.write_length(self.predicted_name_index);
        } else {
            self.predicted_name_index = self.write_unpredicted_name(name);
        }
        self.predicted_name_index =
            if self.predicted_name_index + 1 < self.names.len() { self.predicted_name_index + 1 } else { 0 };
    }

    fn write_unpredicted_name(&mut self, name: &'static str) -> usize {
        let index = self.names.iter().position(|known| *known == name).unwrap_or(self.names.len());
        self.write_length(index);
        if index == self.names.len() {
            self.names.push(name);
            self.write_length(name.len());
            self.bytes.extend_from_slice(name.as_bytes());
        }
        index
    }

    #[inline]
    fn write_variant(&mut self, tag: u8, name: &'static str) {
        self.bytes.push(tag);
        self.write_name(name);
    }

    #[inline]
    fn begin_compound(&mut self, tag: u8, length: Option<usize>) -> Compound<'_> {
        self.write_header(tag, length.unwrap_or(usize::MAX));
        let length = length.map_or(Length::Deferred { offset: self.bytes.len().wrapping_sub(8) }, Length::Declared);
        Compound { encoder: self, length, count: 0 }
    }
}

macro_rules! numbers {
    ($($method:ident $type:ty => $tag:ident,)*) => {$(
        #[inline]
        fn $method(self, value: $type) -> Result<()> {
            let mut tagged = [tag::$tag; 1 + size_of::<$type>()];
            tagged[1..].copy_from_slice(&value.to_le_bytes());
            self.bytes.extend_from_slice(&tagged);
            Ok(())
        }
    )*};
}

impl<'a> ser::Serializer for &'a mut Encoder {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Compound<'a>;
    type SerializeTuple = Compound<'a>;
    type SerializeTupleStruct = Compound<'a>;
    type SerializeTupleVariant = Compound<'a>;
    type SerializeMap = Compound<'a>;
    type SerializeStruct = Compound<'a>;
    type SerializeStructVariant = Compound<'a>;

    numbers! {
        serialize_u8 u8 => U8, serialize_u16 u16 => U16, serialize_u32 u32 => U32, serialize_u64 u64 => U64,
        serialize_i8 i8 => I8, serialize_i16 i16 => I16, serialize_i32 i32 => I32, serialize_i64 i64 => I64,
        serialize_u128 u128 => U128, serialize_i128 i128 => I128, serialize_f32 f32 => F32, serialize_f64 f64 => F64,
    }

    #[inline]
    fn serialize_bool(self, value: bool) -> Result<()> {
        self.bytes.extend_from_slice(&[tag::BOOL, value.into()]);
        Ok(())
    }

    #[inline]
    fn serialize_char(self, value: char) -> Result<()> {
        self.write_header(tag::CHAR, value as usize);
        Ok(())
    }

    #[inline]
    fn serialize_str(self, value: &str) -> Result<()> {
        self.write_header(tag::STR, value.len());
        self.bytes.extend_from_slice(value.as_bytes());
        Ok(())
    }

    #[inline]
    fn serialize_bytes(self, value: &[u8]) -> Result<()> {
        self.push_bytes(value);
        Ok(())
    }

    #[inline]
    fn serialize_none(self) -> Result<()> {
        self.bytes.push(tag::NONE);
        Ok(())
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<()> {
        self.bytes.push(tag::SOME);
        self.push(value)
    }

    #[inline]
    fn serialize_unit(self) -> Result<()> {
        self.bytes.push(tag::UNIT);
        Ok(())
    }

    #[inline]
    fn serialize_unit_struct(self, _: &'static str) -> Result<()> {
        self.serialize_unit()
    }

    #[inline]
    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Result<()> {
        self.write_variant(tag::UNIT_VARIANT, variant);
        Ok(())
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Result<()> {
        self.push(value)
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<()> {
        self.write_variant(tag::VARIANT, variant);
        self.push(value)
    }

    #[inline]
    fn serialize_seq(self, length: Option<usize>) -> Result<Compound<'a>> {
        Ok(self.begin_compound(tag::SEQ, length))
    }

    #[inline]
    fn serialize_tuple(self, length: usize) -> Result<Compound<'a>> {
        self.serialize_seq(Some(length))
    }

    #[inline]
    fn serialize_tuple_struct(self, _: &'static str, length: usize) -> Result<Compound<'a>> {
        self.serialize_tuple(length)
    }

    #[inline]
    fn serialize_tuple_variant(self, _: &'static str, _: u32, name: &'static str, len: usize) -> Result<Compound<'a>> {
        self.write_variant(tag::VARIANT, name);
        self.serialize_tuple(len)
    }

    #[inline]
    fn serialize_map(self, length: Option<usize>) -> Result<Compound<'a>> {
        Ok(self.begin_compound(tag::MAP, length))
    }

    #[inline]
    fn serialize_struct(self, _: &'static str, length: usize) -> Result<Compound<'a>> {
        Ok(self.begin_compound(tag::STRUCT, Some(length)))
    }

    #[inline]
    fn serialize_struct_variant(self, _: &'static str, _: u32, name: &'static str, len: usize) -> Result<Compound<'a>> {
        self.write_variant(tag::VARIANT, name);
        self.serialize_struct(name, len)
    }
}

enum Length {
    Declared(usize),
    Deferred { offset: usize },
}

/// A sequence, map or struct that is being written.
pub struct Compound<'a> {
    encoder: &'a mut Encoder,
    length: Length,
    count: usize,
}

impl Compound<'_> {
    #[inline]
    fn write_item<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.count += 1;
        self.encoder.push(value)
    }

    #[inline]
    fn finish(self) -> Result<()> {
        match self.length {
            Length::Declared(length) if length == self.count => {}
            Length::Declared(_) => {
                return Err(Error::new("a Serialize impl wrote a different number of items than it declared"));
            }
            Length::Deferred { offset } => {
                self.encoder.bytes[offset..offset + 8].copy_from_slice(&(self.count as u64).to_le_bytes());
            }
        }
        Ok(())
    }
}

macro_rules! compounds {
    ($($trait:ident $method:ident $($name:ident)?,)*) => {$(
        impl ser::$trait for Compound<'_> {
            type Ok = ();
            type Error = Error;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $($name: &'static str,)? value: &T) -> Result<()> {
                $(self.encoder.write_name($name);)?
                self.write_item(value)
            }

            #[inline]
            fn end(self) -> Result<()> {
                self.finish()
            }
        }
    )*};
}

compounds! {
    SerializeSeq serialize_element,
    SerializeTuple serialize_element,
    SerializeTupleStruct serialize_field,
    SerializeTupleVariant serialize_field,
    SerializeStruct serialize_field name,
    SerializeStructVariant serialize_field name,
}

impl ser::SerializeMap for Compound<'_> {
    type Ok = ();
    type Error = Error;

    #[inline]
    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        self.write_item(key)
    }

    #[inline]
    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.encoder.push(value)
    }

    #[inline]
    fn end(self) -> Result<()> {
        self.finish()
    }
}
