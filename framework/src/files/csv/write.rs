//! Serializes a record as a row. The serializer of the `csv` crate is not used, because it supports neither maps nor
//! flattened structs, shifts the cells after a skipped field, and cannot escape formulas.

use super::formulas::needs_formula_escape;
use super::{DETECTABLE_SEPARATORS, is_padding};
use serde::ser::{self, Impossible};
use serde::{Deserialize, Serialize};
use std::io::{self, Write};

type Error = serde::de::value::Error;
type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Serialize, Deserialize, Clone, Copy)]
pub(super) struct CsvDialect {
    pub separator: u8,
    pub has_header: bool,
    pub raw_formulas: bool,
}

/// Writes the rows of one part file.
pub(super) struct RowSerializer {
    dialect: CsvDialect,
    /// The current row. Each cell is followed by a separator.
    row: Vec<u8>,
    /// The first record's field names, encoded as cells. Every later record must have the same names.
    field_names: Vec<Vec<u8>>,
    field_count: usize,
    is_first_record: bool,
    /// The number of tuples, structs or maps that enclose the next value. `is_in_field` is whether that value must fit
    /// one cell.
    depth: usize,
    is_in_field: bool,
}

impl RowSerializer {
    pub fn new(dialect: CsvDialect) -> Self {
        Self {
            dialect,
            row: Vec::new(),
            field_names: Vec::new(),
            field_count: 0,
            is_first_record: true,
            depth: 0,
            is_in_field: false,
        }
    }

    #[inline]
    pub fn write_record(&mut self, record: &impl Serialize, writer: &mut impl Write) -> io::Result<()> {
        self.row.clear();
        (self.field_count, self.depth, self.is_in_field) = (0, 0, false);
        let result =
            record.serialize(&mut *self).and_then(|()| ensure_same_fields(self.field_count == self.field_names.len()));
        result.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        if std::mem::take(&mut self.is_first_record) && self.dialect.has_header && self.field_count > 0 {
            writer.write_all(&self.field_names.join(&self.dialect.separator))?;
            writer.write_all(b"\n")?;
        }
        self.row.pop();
        let separator = self.dialect.separator;
        // Readers skip a blank row, unless it starts with a quote.
        if self.row.iter().all(|byte| *byte == separator || is_padding(*byte)) {
            self.row.insert(self.row.iter().position(|byte| *byte == separator).unwrap_or(self.row.len()), b'"');
            self.row.insert(0, b'"');
        }
        self.row.push(b'\n');
        writer.write_all(&self.row)
    }

    #[inline]
    fn write_cell(&mut self, text: &str) -> Result {
        let separator = self.dialect.separator;
        // Every detectable separator is quoted, so that a reader cannot mistake it for this file's separator.
        let is_special =
            |byte| (byte == separator) | DETECTABLE_SEPARATORS.contains(&byte) | matches!(byte, b'"' | b'\n' | b'\r');
        if text.bytes().fold(false, |found, byte| found | is_special(byte)) {
            self.row.extend_from_slice(format!("\"{}\"", text.replace('"', "\"\"")).as_bytes());
        } else {
            self.row.extend_from_slice(text.as_bytes());
        }
        self.row.push(separator);
        Ok(())
    }

    /// Records or verifies the name of the next cell. Only the outermost struct or map contributes to the header.
    #[inline]
    fn record_field_name(&mut self, name: &(impl Serialize + ?Sized)) -> Result {
        if self.depth > 1 {
            return Ok(());
        }
        let start = self.row.len();
        self.is_in_field = true;
        name.serialize(&mut *self)?;
        let name = &self.row[start..self.row.len() - 1];
        if self.is_first_record {
            self.field_names.push(name.into());
        }
        ensure_same_fields(self.field_names.get(self.field_count).is_some_and(|first| first == name))?;
        self.row.truncate(start);
        self.field_count += 1;
        Ok(())
    }

    #[inline]
    fn begin_compound(&mut self) -> Result<&mut Self> {
        self.depth += 1;
        if self.is_in_field { reject_nested_field() } else { Ok(self) }
    }
}

fn ensure_same_fields(is_same: bool) -> Result {
    let message = "its field names differ from those of the first record; use a struct, or a BTreeMap with fixed keys";
    is_same.ok_or_else(|| ser::Error::custom(message))
}

fn reject_nested_field<T>() -> Result<T> {
    Err(ser::Error::custom("a field has a nested type, which does not fit one cell; flatten it, or use JSON Lines"))
}

macro_rules! serialize_numbers {
    ($($library:ident: $($method:ident $type:ty),+;)*) => {$($(
        #[inline]
        fn $method(self, value: $type) -> Result {
            self.write_cell($library::Buffer::new().format(value))
        }
    )+)*};
}

impl ser::Serializer for &mut RowSerializer {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeTupleVariant = Impossible<(), Error>;
    type SerializeStructVariant = Impossible<(), Error>;

    serialize_numbers! {
        itoa: serialize_u8 u8, serialize_u16 u16, serialize_u32 u32, serialize_u64 u64, serialize_u128 u128,
            serialize_i8 i8, serialize_i16 i16, serialize_i32 i32, serialize_i64 i64, serialize_i128 i128;
        zmij: serialize_f32 f32, serialize_f64 f64;
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Result {
        if needs_formula_escape(text) && !self.dialect.raw_formulas {
            self.write_cell(&format!("'{text}"))
        } else {
            self.write_cell(text)
        }
    }

    fn serialize_bool(self, value: bool) -> Result {
        self.write_cell(if value { "true" } else { "false" })
    }

    fn serialize_char(self, value: char) -> Result {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    fn serialize_bytes(self, _: &[u8]) -> Result {
        reject_nested_field()
    }

    fn serialize_none(self) -> Result {
        self.write_cell("")
    }

    /// `Some` must occupy exactly one cell, as `None` does.
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        let was_in_field = std::mem::replace(&mut self.is_in_field, true);
        value.serialize(&mut *self).map(|()| self.is_in_field = was_in_field)
    }

    fn serialize_unit(self) -> Result {
        self.write_cell("")
    }

    fn serialize_unit_struct(self, _: &'static str) -> Result {
        self.write_cell("")
    }

    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Result {
        self.serialize_str(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Result {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(self, _: &str, _: u32, _: &str, _: &T) -> Result {
        reject_nested_field()
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Self> {
        self.begin_compound()
    }

    fn serialize_tuple(self, _: usize) -> Result<Self> {
        self.begin_compound()
    }

    fn serialize_tuple_struct(self, _: &'static str, _: usize) -> Result<Self> {
        self.begin_compound()
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Self> {
        if self.depth > 0 { reject_nested_field() } else { self.begin_compound() }
    }

    fn serialize_struct(self, _: &'static str, _: usize) -> Result<Self> {
        self.begin_compound()
    }

    fn serialize_tuple_variant(self, _: &str, _: u32, _: &str, _: usize) -> Result<Impossible<(), Error>> {
        reject_nested_field()
    }

    fn serialize_struct_variant(self, _: &str, _: u32, _: &str, _: usize) -> Result<Impossible<(), Error>> {
        reject_nested_field()
    }
}

macro_rules! impl_serialize_compound {
    ($($trait:ident $method:ident $($name:ident)? { $($more:tt)* })*) => {$(
        impl ser::$trait for &mut RowSerializer {
            type Ok = ();
            type Error = Error;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $($name: &'static str,)? value: &T) -> Result {
                $(self.record_field_name($name)?;)?
                value.serialize(&mut **self)
            }

            fn end(self) -> Result {
                self.depth -= 1;
                Ok(())
            }

            $($more)*
        }
    )*};
}

impl_serialize_compound! {
    SerializeSeq serialize_element {}
    SerializeTuple serialize_element {}
    SerializeTupleStruct serialize_field {}
    SerializeStruct serialize_field name {
        fn skip_field(&mut self, name: &'static str) -> Result {
            self.serialize_field(name, &())
        }
    }
    SerializeMap serialize_value {
        fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result {
            self.record_field_name(key)
        }
    }
}
