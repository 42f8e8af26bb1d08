use super::primitive_decoder::PrimitiveDecoder;
use super::{Error, LONG_LENGTH_MARKER, Result, tag};
use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, Visitor, value::BorrowedStrDeserializer};

/// The nesting limit for values whose type does not bound their depth, such as `serde_json::Value`.
const MAX_UNTYPED_DEPTH: u32 = 500;

/// Reads the values of one [`Encoder`](super::Encoder)'s stream, in order.
pub struct Decoder<'de> {
    remaining: &'de [u8],
    names: Vec<&'de str>,
    depth: u32,
}

#[cold]
fn unexpected_eof() -> Error {
    Error::new("unexpected end of input in the middle of a value")
}

impl<'de> Decoder<'de> {
    /// Creates a decoder at the start of the stream `bytes`.
    pub fn new(bytes: &'de [u8]) -> Self {
        Self { remaining: bytes, names: Vec::new(), depth: 0 }
    }

    /// Whether every value has been read.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.remaining.is_empty()
    }

    /// Returns the number of bytes that have not been read.
    #[inline]
    pub fn remaining_bytes(&self) -> usize {
        self.remaining.len()
    }

    /// Reads the next value.
    #[inline]
    pub fn decode_next<T: Deserialize<'de>>(&mut self) -> Result<T> {
        T::deserialize(self)
    }

    /// Reads a value that [`Encoder::push_bytes`](super::Encoder::push_bytes) appended, without copying it.
    #[inline]
    pub fn decode_bytes(&mut self) -> Result<&'de [u8]> {
        self.decode_next()
    }

    /// Appends to `values` until it has `max_count` items, or the next value is not a number or a tuple of numbers.
    #[inline]
    pub fn decode_primitives<T: Deserialize<'de>>(&mut self, values: &mut Vec<T>, max_count: usize) {
        let mut remaining = self.remaining;
        while values.len() < max_count && !remaining.is_empty() {
            prefetch_index::prefetch_index(remaining, 1024);
            let mut decoder = PrimitiveDecoder(remaining);
            let Ok(value) = T::deserialize(&mut decoder) else { break };
            values.push(value);
            remaining = decoder.0;
        }
        self.remaining = remaining;
    }

    #[inline]
    fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (array, remaining) = self.remaining.split_first_chunk().ok_or_else(unexpected_eof)?;
        self.remaining = remaining;
        Ok(*array)
    }

    /// Consumes the next byte if it is `tag`, and returns whether it was.
    #[inline]
    fn consume_tag(&mut self, tag: u8) -> bool {
        match self.remaining {
            [first, remaining @ ..] if *first == tag => {
                self.remaining = remaining;
                true
            }
            _ => false,
        }
    }

    #[inline]
    fn read_length(&mut self) -> Result<usize> {
        match self.read_array()? {
            [LONG_LENGTH_MARKER] => Ok(u64::from_le_bytes(self.read_array()?) as usize),
            [short] => Ok(short.into()),
        }
    }

    #[inline]
    fn read_slice(&mut self) -> Result<&'de [u8]> {
        let length = self.read_length()?;
        self.remaining.split_off(..length).ok_or_else(unexpected_eof)
    }

    #[inline]
    fn read_str(&mut self) -> Result<&'de str> {
        let bytes = self.read_slice()?;
        // For a short key, full UTF-8 validation takes longer than the rest of the decoding.
        if bytes.is_ascii() {
            // SAFETY: ASCII is valid UTF-8.
            #[expect(
                unsafe_code,
                reason = "std has no safe conversion from ASCII bytes to `str` that skips validation"
            )]
            return Ok(unsafe { std::str::from_utf8_unchecked(bytes) });
        }
        simdutf8::basic::from_utf8(bytes).map_err(Error::new)
    }

    #[inline]
    fn read_name(&mut self) -> Result<BorrowedStrDeserializer<'de, Error>> {
        let index = self.read_length()?;
        if index == self.names.len() {
            let name = self.read_str()?;
            self.names.push(name);
        }
        let name = self
            .names
            .get(index)
            .ok_or_else(|| Error::new("a field or variant name is referenced before its definition"))?;
        Ok(BorrowedStrDeserializer::new(name))
    }

    /// Calls `visit`, which must read exactly `count` items. An unread item would be decoded as the next value.
    #[inline]
    fn visit_items<T, const NAMED: bool>(
        &mut self,
        count: usize,
        visit: impl FnOnce(&mut Items<'_, 'de, NAMED>) -> Result<T>,
    ) -> Result<T> {
        let mut items = Items { decoder: self, remaining_count: count };
        let value = visit(&mut items)?;
        if items.remaining_count == 0 {
            Ok(value)
        } else {
            Err(Error::new("a Deserialize impl read fewer items than were written"))
        }
    }

    #[inline]
    fn visit_sequence<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value> {
        let count = self.read_length()?;
        self.visit_items::<_, false>(count, |items| visitor.visit_seq(items))
    }

    #[inline]
    fn visit_entries<V: Visitor<'de>, const NAMED: bool>(&mut self, visitor: V) -> Result<V::Value> {
        let count = self.read_length()?;
        self.visit_items::<_, NAMED>(count, |items| visitor.visit_map(items))
    }
}

/// Defines methods that test for the requested type's tag before the full `match`, because the requested type is nearly
/// always the one that was written.
macro_rules! fast_paths {
    ($($method:ident($($unused:ty),*) $tag:ident => |$this:ident, $visitor:ident| $visit:expr,)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $(_: $unused,)* $visitor: V) -> Result<V::Value> {
            let $this = self;
            if $this.consume_tag(tag::$tag) { $visit } else { $this.deserialize_any($visitor) }
        }
    )*};
}

macro_rules! numbers {
    ($($method:ident $visit:ident $type:ty => $tag:ident,)*) => {
        fast_paths! { $($method() $tag => |this, visitor| visitor.$visit(<$type>::from_le_bytes(this.read_array()?)),)* }

        #[inline(never)]
        fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            match self.read_array()? {
                $([tag::$tag] => visitor.$visit(<$type>::from_le_bytes(self.read_array()?)),)*
                [_] if self.depth == MAX_UNTYPED_DEPTH => Err(Error::new("a value is nested over 500 levels deep")),
                [other] => {
                    self.depth += 1;
                    let value = self.visit_other(other, visitor);
                    self.depth -= 1;
                    value
                }
            }
        }
    };
}

impl<'de> Decoder<'de> {
    fn visit_other<V: Visitor<'de>>(&mut self, tag: u8, visitor: V) -> Result<V::Value> {
        match tag {
            tag::UNIT => visitor.visit_unit(),
            tag::BOOL => visitor.visit_bool(self.read_array()? != [0]),
            tag::CHAR => {
                let code = u32::try_from(self.read_length()?).ok().and_then(char::from_u32);
                visitor.visit_char(code.ok_or_else(|| Error::new("a `char` is not a valid Unicode scalar value"))?)
            }
            tag::STR => visitor.visit_borrowed_str(self.read_str()?),
            tag::BYTES => visitor.visit_borrowed_bytes(self.read_slice()?),
            tag::NONE => visitor.visit_none(),
            tag::SOME => visitor.visit_some(self),
            tag::SEQ => self.visit_sequence(visitor),
            tag::MAP => self.visit_entries::<_, false>(visitor),
            tag::STRUCT => self.visit_entries::<_, true>(visitor),
            // Serde's buffered values accept a variant only in its JSON form: a string, or a map of one entry.
            tag::UNIT_VARIANT => self.read_name()?.deserialize_any(visitor),
            tag::VARIANT => self.visit_items::<_, true>(1, |entry| visitor.visit_map(entry)),
            _ => Err(Error::new(format_args!("unknown tag {tag}"))),
        }
    }
}

impl<'de> Deserializer<'de> for &mut Decoder<'de> {
    type Error = Error;

    numbers! {
        deserialize_u8 visit_u8 u8 => U8, deserialize_u16 visit_u16 u16 => U16,
        deserialize_u32 visit_u32 u32 => U32, deserialize_u64 visit_u64 u64 => U64,
        deserialize_i8 visit_i8 i8 => I8, deserialize_i16 visit_i16 i16 => I16,
        deserialize_i32 visit_i32 i32 => I32, deserialize_i64 visit_i64 i64 => I64,
        deserialize_u128 visit_u128 u128 => U128, deserialize_i128 visit_i128 i128 => I128,
        deserialize_f32 visit_f32 f32 => F32, deserialize_f64 visit_f64 f64 => F64,
    }

    fast_paths! {
        deserialize_unit() UNIT => |_this, visitor| visitor.visit_unit(),
        deserialize_str() STR => |this, visitor| visitor.visit_borrowed_str(this.read_str()?),
        deserialize_string() STR => |this, visitor| visitor.visit_borrowed_str(this.read_str()?),
        deserialize_seq() SEQ => |this, visitor| this.visit_sequence(visitor),
        deserialize_tuple(usize) SEQ => |this, visitor| this.visit_sequence(visitor),
        deserialize_tuple_struct(&'static str, usize) SEQ => |this, visitor| this.visit_sequence(visitor),
        deserialize_struct(&'static str, &'static [&'static str]) STRUCT => |this, visitor| {
            this.visit_entries::<_, true>(visitor)
        },
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.consume_tag(tag::NONE) {
            return visitor.visit_none();
        }
        // A `serialize_with` function may write the bare value.
        self.consume_tag(tag::SOME);
        visitor.visit_some(self)
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    #[inline]
    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value> {
        if self.consume_tag(tag::UNIT_VARIANT) {
            visitor.visit_enum(self.read_name()?)
        } else if self.consume_tag(tag::VARIANT) {
            visitor.visit_enum(self)
        } else {
            self.deserialize_any(visitor)
        }
    }

    serde::forward_to_deserialize_any! { bool char bytes byte_buf unit_struct map identifier ignored_any }
}

/// The remaining items of a sequence or map. Keys are field or variant names if `NAMED`, and otherwise values.
struct Items<'a, 'de, const NAMED: bool> {
    decoder: &'a mut Decoder<'de>,
    remaining_count: usize,
}

impl<'de, const NAMED: bool> de::SeqAccess<'de> for Items<'_, 'de, NAMED> {
    type Error = Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some(remaining_count) = self.remaining_count.checked_sub(1) else { return Ok(None) };
        self.remaining_count = remaining_count;
        if NAMED { seed.deserialize(self.decoder.read_name()?) } else { seed.deserialize(&mut *self.decoder) }.map(Some)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.remaining_count.min(self.decoder.remaining.len()))
    }
}

impl<'de, const NAMED: bool> de::MapAccess<'de> for Items<'_, 'de, NAMED> {
    type Error = Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(&mut *self.decoder)
    }

    fn size_hint(&self) -> Option<usize> {
        de::SeqAccess::size_hint(self)
    }
}

impl<'de> de::EnumAccess<'de> for &mut Decoder<'de> {
    type Error = Error;
    type Variant = Self;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self)> {
        Ok((seed.deserialize(self.read_name()?)?, self))
    }
}

impl<'de> de::VariantAccess<'de> for &mut Decoder<'de> {
    type Error = Error;

    fn unit_variant(self) -> Result<()> {
        self.decode_next()
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value> {
        seed.deserialize(self)
    }

    #[inline]
    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_tuple(length, visitor)
    }

    #[inline]
    fn struct_variant<V: Visitor<'de>>(self, fields: &'static [&'static str], visitor: V) -> Result<V::Value> {
        self.deserialize_struct("", fields, visitor)
    }
}
