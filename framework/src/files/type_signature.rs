//! Derives a type's structure as serde sees it, by running its `Deserialize` implementation on placeholder values.
//!
//! Object files store the resulting signature, so any change to it requires a new version of their format. Unlike
//! `std::any::type_name`, the signature is the same in every app and with every compiler.

use serde::de::value::{Error, StrDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Visitor};

/// Types that nest deeper are assumed to be recursive, and would otherwise be traversed forever.
const MAX_DEPTH: usize = 16;

/// How a type is deserialized from a table row.
#[derive(Clone, Copy)]
pub(super) enum TypeShape {
    Fields(&'static [&'static str]),
    /// Cells are matched by name, and any names are accepted.
    Map,
    /// Cells are matched by position.
    Sequence,
    Scalar,
}

pub(super) fn infer_type_shape<T: DeserializeOwned>() -> TypeShape {
    let mut probe = TypeProbe { is_shallow: true, ..TypeProbe::default() };
    let _ = T::deserialize(&mut probe);
    probe.shape.unwrap_or(TypeShape::Scalar)
}

/// Returns the signature of `T`, such as `Point{x,y}(f64,Option(f64))`. The payloads of an enum's later variants come
/// last: `Result{Ok|Err}(u8) Err(char)`. The signature ends in `…` where a type is self-describing, or rejects a
/// placeholder value.
pub(super) fn compute_type_signature<T: DeserializeOwned>() -> String {
    let run_probe = |variant_index| {
        let mut probe = TypeProbe { variant_index, ..TypeProbe::default() };
        let is_complete = firesteel_executor::panics::catch_panic(|| T::deserialize(&mut probe).is_ok());
        probe.signature += if is_complete == Ok(true) { "" } else { "…" };
        probe
    };
    let first = run_probe(0);
    (1..first.max_variant_count).fold(first.signature, |text, variant_index| text + &run_probe(variant_index).payloads)
}

#[derive(Default)]
struct TypeProbe {
    signature: String,
    depth: usize,
    /// Whether to stop once `shape` is known.
    is_shallow: bool,
    shape: Option<TypeShape>,
    /// The index of the variant to traverse in each enum. An enum with fewer variants uses its first.
    variant_index: usize,
    max_variant_count: usize,
    /// The signatures of the payloads of the traversed variants.
    payloads: String,
}

fn create_stop_error() -> Error {
    de::Error::custom("")
}

impl TypeProbe {
    fn append_name(&mut self, name: &str) -> Result<(), Error> {
        self.signature += name;
        if self.is_shallow || self.depth == MAX_DEPTH { Err(create_stop_error()) } else { Ok(()) }
    }

    /// Appends `name`, and in parentheses the signatures of the up to `item_count` items that `visit` deserializes.
    fn append_nested<R>(
        &mut self,
        name: &str,
        item_count: usize,
        visit: impl FnOnce(ItemAccess) -> Result<R, Error>,
    ) -> Result<R, Error> {
        self.append_name(name)?;
        self.signature.push('(');
        self.depth += 1;
        let value = visit(ItemAccess { probe: self, remaining_count: item_count, is_first: true })?;
        self.depth -= 1;
        self.signature.push(')');
        Ok(value)
    }

    fn record_shape(&mut self, shape: TypeShape) -> &mut Self {
        self.shape.get_or_insert(shape);
        self
    }
}

macro_rules! deserialize_scalars {
    ($($method:ident $name:literal $visit:ident($($value:expr)?),)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.append_name($name).and_then(|()| visitor.$visit($($value)?))
        }
    )*};
}

impl<'de> de::Deserializer<'de> for &mut TypeProbe {
    type Error = Error;

    deserialize_scalars! {
        deserialize_u8 "u8" visit_u8(1), deserialize_i8 "i8" visit_i8(1),
        deserialize_u16 "u16" visit_u16(1), deserialize_i16 "i16" visit_i16(1),
        deserialize_u32 "u32" visit_u32(1), deserialize_i32 "i32" visit_i32(1),
        deserialize_u64 "u64" visit_u64(1), deserialize_i64 "i64" visit_i64(1),
        deserialize_u128 "u128" visit_u128(1), deserialize_i128 "i128" visit_i128(1),
        deserialize_f32 "f32" visit_f32(1.0), deserialize_f64 "f64" visit_f64(1.0),
        deserialize_bool "bool" visit_bool(false), deserialize_char "char" visit_char('1'),
        deserialize_str "String" visit_str("1"), deserialize_string "String" visit_str("1"),
        deserialize_bytes "Bytes" visit_bytes(&[]), deserialize_byte_buf "Bytes" visit_bytes(&[]),
        deserialize_unit "()" visit_unit(),
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        self.record_shape(TypeShape::Map);
        Err(create_stop_error())
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Result<V::Value, Error> {
        self.append_name(name).and_then(|()| visitor.visit_unit())
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.append_nested("Option", 1, |items| visitor.visit_some(items.probe))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Result<V::Value, Error> {
        if self.is_shallow {
            return visitor.visit_newtype_struct(self);
        }
        self.append_nested(name, 1, |items| visitor.visit_newtype_struct(items.probe))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.record_shape(TypeShape::Sequence).append_nested("Vec", 1, |items| visitor.visit_seq(items))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple_struct("", length, visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.record_shape(TypeShape::Sequence).append_nested(name, length, |items| visitor.visit_seq(items))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.record_shape(TypeShape::Map).append_nested("Map", 1, |items| visitor.visit_map(items))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let name = format!("{name}{{{}}}", fields.join(","));
        self.record_shape(TypeShape::Fields(fields))
            .append_nested(&name, fields.len(), |items| visitor.visit_seq(items))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.append_name(&format!("{name}{{{}}}", variants.join("|")))?;
        self.max_variant_count = self.max_variant_count.max(variants.len());
        let (chosen, start) = (variants.get(self.variant_index), self.signature.len());
        let value = visitor.visit_enum(VariantProbe(self, chosen.or(variants.first()).ok_or_else(create_stop_error)?));
        if let Some(name) = chosen.filter(|_| self.signature.len() > start) {
            self.payloads += &format!(" {name}{}", &self.signature[start..]);
        }
        value
    }

    serde::forward_to_deserialize_any! { identifier ignored_any }
}

struct ItemAccess<'a> {
    probe: &'a mut TypeProbe,
    remaining_count: usize,
    is_first: bool,
}

impl<'de> de::SeqAccess<'de> for ItemAccess<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        let Some(remaining_count) = self.remaining_count.checked_sub(1) else { return Ok(None) };
        self.remaining_count = remaining_count;
        de::MapAccess::next_value_seed(self, seed).map(Some)
    }
}

impl<'de> de::MapAccess<'de> for ItemAccess<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.probe.signature.extend((!std::mem::take(&mut self.is_first)).then_some(','));
        seed.deserialize(&mut *self.probe)
    }
}

struct VariantProbe<'a>(&'a mut TypeProbe, &'static str);

impl<'de> de::EnumAccess<'de> for VariantProbe<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Error> {
        Ok((seed.deserialize(StrDeserializer::new(self.1))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for VariantProbe<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        self.0.append_nested("", 1, |items| seed.deserialize(items.probe))
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        de::Deserializer::deserialize_tuple(self.0, length, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: &'static [&'static str], visitor: V) -> Result<V::Value, Error> {
        de::Deserializer::deserialize_struct(self.0, "", fields, visitor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde::Deserialize;
    use std::collections::BTreeMap;

    #[test]
    #[expect(dead_code, reason = "only the types' signatures are used")]
    fn stored_type_signatures_are_stable() {
        #[derive(Deserialize)]
        struct Point {
            x: f64,
            label: Option<String>,
        }
        #[derive(Deserialize)]
        enum Shape {
            Path(Vec<Point>),
            Nothing,
        }
        #[derive(Deserialize)]
        struct Meters(std::num::NonZeroU32);
        #[derive(Deserialize)]
        struct Tree(Vec<Tree>);

        assert_eq!(compute_type_signature::<Shape>(), "Shape{Path|Nothing}(Vec(Point{x,label}(f64,Option(String))))");
        assert_eq!(
            compute_type_signature::<(BTreeMap<char, Meters>, (), [i8; 2])>(),
            "(Map(char,Meters(u32)),(),(i8,i8))"
        );
        assert_eq!(compute_type_signature::<(usize, crate::CompactString, serde_json::Value, bool)>(), "(u64,String,…");
        assert_eq!(compute_type_signature::<Result<u8, char>>(), "Result{Ok|Err}(u8) Err(char)");
        assert_eq!(compute_type_signature::<Tree>(), "Tree(Vec(".repeat(8) + "Tree…");
    }
}
