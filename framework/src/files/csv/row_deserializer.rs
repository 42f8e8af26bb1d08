//! Deserializes a row's cells into a record. The deserializer of the `csv` crate is not used, because it rejects spaces
//! around a number, `TRUE` and decimal commas, and does not always report which field failed.

use super::CsvOptions;
use super::formulas::unescape_formula;
use super::layout::Header;
use crate::files::records::truncate_text;
use csv::StringRecord;
use serde::de::value::StrDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Visitor};
use std::{any::type_name, fmt::Display, str::FromStr};

/// The reason why a row cannot be deserialized.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub(super) struct CellError(Box<CellErrorDetails>);

#[derive(Debug)]
struct CellErrorDetails {
    message: String,
    column: Option<usize>,
    affects_all_rows: bool,
}

type Result<T> = std::result::Result<T, CellError>;

impl CellError {
    #[cold]
    pub fn new(message: impl Display) -> Self {
        Self(Box::new(CellErrorDetails { message: message.to_string(), column: None, affects_all_rows: false }))
    }

    fn for_all_rows(message: impl Display) -> Self {
        Self(Box::new(CellErrorDetails { affects_all_rows: true, ..*Self::new(message).0 }))
    }

    #[cold]
    fn with_column(mut self, column: usize) -> Self {
        self.0.column.get_or_insert(column);
        self
    }

    pub fn affects_all_rows(&self) -> bool {
        self.0.affects_all_rows
    }

    pub fn format_file_error(&self, header: Option<&Header>) -> String {
        let names = header.map(|header| format!("; the header has {}", truncate_text(&header.names.join(", "))));
        format!("{self}{}", names.unwrap_or_default())
    }

    /// Formats the part of an error message that follows the line number.
    pub fn format_row_error(&self, header: Option<&Header>) -> String {
        match (self.0.column, header.zip(self.0.column).and_then(|(header, column)| header.names.get(column))) {
            (_, Some(name)) => format!(", field `{name}`: {self}"),
            (Some(column), None) => format!(", field {}: {self}", column + 1),
            (None, None) => format!(": {self}"),
        }
    }
}

impl de::Error for CellError {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(truncate_text(&message.to_string()))
    }

    fn missing_field(field: &'static str) -> Self {
        Self::for_all_rows(format!("no column is named `{field}`; rename the field, or make it an Option"))
    }
}

#[inline]
pub(super) fn deserialize_record<T: DeserializeOwned>(
    row: &StringRecord,
    header: Option<&Header>,
    options: &CsvOptions,
) -> Result<T> {
    let has_extra_cells =
        |width: usize| row.len() > width && row.iter().skip(width).any(|cell| !cell.trim_ascii().is_empty());
    let create_width_error = |width, width_source| {
        Err(CellError::new(format!(
            "the row has {} cells, but the {width_source} has {width}; quote any cell that contains the separator",
            row.len()
        )))
    };
    if let Some(width) =
        header.map(|header| header.names.len()).filter(|width| row.len() < *width || has_extra_cells(*width))
    {
        return create_width_error(width, "header");
    }
    let create_deserializer =
        |inference| RowDeserializer { row, header, options, column_index: 0, is_in_field: false, inference };
    let mut deserializer = create_deserializer(TypeInference::Allowed);
    let record = match T::deserialize(&mut deserializer) {
        Err(error) if deserializer.inference == TypeInference::Used => {
            deserializer = create_deserializer(TypeInference::Disabled);
            T::deserialize(&mut deserializer).map_err(|_| error)?
        }
        result => result?,
    };
    if header.is_none() && has_extra_cells(deserializer.column_index) {
        create_width_error(deserializer.column_index, "record")
    } else {
        Ok(record)
    }
}

struct RowDeserializer<'a> {
    row: &'a StringRecord,
    header: Option<&'a Header>,
    options: &'a CsvOptions,
    /// The index of the column that the next value is read from.
    column_index: usize,
    /// Whether the next value is a named field, which must be read from a single cell.
    is_in_field: bool,
    inference: TypeInference,
}

/// A flattened field does not declare its type to serde, so the type is inferred from the cell. If deserialization then
/// fails, it is retried with all such cells as strings.
#[derive(PartialEq)]
enum TypeInference {
    Allowed,
    Used,
    Disabled,
}

impl<'a> RowDeserializer<'a> {
    #[inline]
    fn peek_cell(&self) -> Result<&'a str> {
        let cell = self
            .row
            .get(self.column_index)
            .ok_or_else(|| CellError::new("the row ends before this field").with_column(self.column_index))?;
        let is_padded = self.column_index > 0 && self.header.is_some_and(|header| header.is_padded);
        let Some(cell) = cell.strip_prefix(' ').filter(|_| is_padded) else { return Ok(cell) };
        // The tokenizer treats a quote that follows a space as ordinary text, so the quotes are removed here.
        match cell.strip_circumfix('"', '"') {
            Some(inner) if !inner.contains('"') => Ok(inner),
            _ if cell.starts_with('"') => {
                Err(CellError::new("a space precedes this quoted cell; remove the space")
                    .with_column(self.column_index))
            }
            _ => Ok(cell),
        }
    }

    #[inline]
    fn is_missing(&self) -> Result<bool> {
        let cell = self.peek_cell()?;
        Ok(cell.is_empty() || self.options.missing_values.iter().any(|missing| missing == cell.trim_ascii()))
    }

    /// Consumes the next cell, and converts it to a value with `read`.
    #[inline]
    fn consume_cell<T>(&mut self, read: impl FnOnce(&'a str) -> Result<T>) -> Result<T> {
        let value = read(self.peek_cell()?).map_err(|error| error.with_column(self.column_index));
        self.column_index += 1;
        value
    }

    fn unescape_text(&self, cell: &'a str) -> &'a str {
        if self.options.raw_formulas { cell } else { unescape_formula(cell) }
    }

    fn deserialize_compound<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let create_nesting_error = || {
            CellError::for_all_rows(
                "a field has a nested type, which cannot be read from one cell; read it as text, or use JSON Lines",
            )
        };
        if self.is_in_field { Err(create_nesting_error()) } else { read(self) }
    }
}

#[cold]
fn create_parse_error<T>(cell: &str) -> CellError {
    match cell.trim_ascii() {
        "" => CellError::new("the cell is empty, but the field is not an Option"),
        _ => CellError::new(format!("{:?} is not a valid {}", truncate_text(cell), type_name::<T>())),
    }
}

#[inline]
fn parse_integer<T: FromStr>(cell: &str, _: &CsvOptions) -> Result<T> {
    cell.trim_ascii().parse().map_err(|_| create_parse_error::<T>(cell))
}

#[inline]
fn parse_float<T: FromStr>(cell: &str, options: &CsvOptions) -> Result<T> {
    match cell.trim_ascii().parse() {
        Ok(number) if !options.decimal_comma || !cell.contains('.') => Ok(number),
        _ => parse_decimal_comma(cell, options),
    }
}

/// Parses `cell` with a comma as the decimal separator. Unless `options.decimal_comma` is set, a comma that could be a
/// thousands separator is an error.
fn parse_decimal_comma<T: FromStr>(cell: &str, options: &CsvOptions) -> Result<T> {
    let (integer_part, fraction) = cell.trim_ascii().split_once(',').ok_or_else(|| create_parse_error::<T>(cell))?;
    let number = format!("{integer_part}.{fraction}").parse().map_err(|_| create_parse_error::<T>(cell))?;
    let digits = integer_part.trim_start_matches(['-', '+']);
    if !options.decimal_comma && fraction.len() == 3 && (1..=3).contains(&digits.len()) && !digits.starts_with('0') {
        return Err(CellError::new(format!(
            "the comma in {cell:?} may group thousands; if it does not, set `decimal_comma`"
        )));
    }
    Ok(number)
}

fn parse_boolean(cell: &str, _: &CsvOptions) -> Result<bool> {
    let is_any = |names: [&str; 2]| names.iter().any(|name| cell.trim_ascii().eq_ignore_ascii_case(name));
    if is_any(["true", "1"]) || is_any(["false", "0"]) {
        Ok(is_any(["true", "1"]))
    } else {
        Err(create_parse_error::<bool>(cell))
    }
}

macro_rules! deserialize_parsed {
    ($($parse:ident: $($method:ident $visit:ident),+;)*) => {$($(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            let options = self.options;
            self.consume_cell(|cell| visitor.$visit($parse(cell, options)?))
        }
    )+)*};
}

impl<'de> de::Deserializer<'de> for &mut RowDeserializer<'_> {
    type Error = CellError;

    deserialize_parsed! {
        parse_integer: deserialize_u8 visit_u8, deserialize_u16 visit_u16, deserialize_u32 visit_u32, deserialize_u64 visit_u64,
            deserialize_i8 visit_i8, deserialize_i16 visit_i16, deserialize_i32 visit_i32, deserialize_i64 visit_i64,
            deserialize_u128 visit_u128, deserialize_i128 visit_i128;
        parse_float: deserialize_f32 visit_f32, deserialize_f64 visit_f64;
        parse_boolean: deserialize_bool visit_bool;
    }

    /// Infers the cell's type, for a self-describing type such as a flattened struct. A code such as `007` remains a
    /// string.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.header.is_some() && !self.is_in_field {
            return self.deserialize_map(visitor);
        }
        if self.inference == TypeInference::Disabled {
            return self.deserialize_str(visitor);
        }
        self.inference = TypeInference::Used;
        match serde_json::from_str(self.peek_cell()?) {
            _ if self.is_missing()? => self.deserialize_unit(visitor),
            Ok(serde_json::Value::Number(number)) if number.is_u64() => self.deserialize_u64(visitor),
            Ok(serde_json::Value::Number(number)) if number.is_i64() => self.deserialize_i64(visitor),
            Ok(serde_json::Value::Number(_)) if self.peek_cell()?.contains(['.', 'e', 'E']) => {
                self.deserialize_f64(visitor)
            }
            Ok(serde_json::Value::Bool(_)) => self.deserialize_bool(visitor),
            _ => self.deserialize_str(visitor),
        }
    }

    #[inline]
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let text = self.unescape_text(self.peek_cell()?);
        self.consume_cell(|_| visitor.visit_str(text))
    }

    #[inline]
    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_char<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.consume_cell(|_| visitor.visit_unit())
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value> {
        self.deserialize_unit(visitor)
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.is_missing()? { self.consume_cell(|_| visitor.visit_none()) } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        let cell = self.unescape_text(self.peek_cell()?).trim_ascii();
        let find_ignoring_case = || variants.iter().copied().find(|variant| variant.eq_ignore_ascii_case(cell));
        let variant = if variants.contains(&cell) { cell } else { find_ignoring_case().unwrap_or(cell) };
        self.consume_cell(|_| visitor.visit_enum(StrDeserializer::new(variant)))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_compound(|deserializer| {
            visitor.visit_seq(PositionalAccess { deserializer, remaining_count: None })
        })
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_compound(|deserializer| {
            visitor.visit_seq(PositionalAccess { deserializer, remaining_count: Some(length) })
        })
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(self, _: &'static str, length: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_tuple(length, visitor)
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let header =
            self.header.ok_or_else(|| CellError::for_all_rows("a map or a flattened struct needs a header"))?;
        self.deserialize_compound(|deserializer| {
            deserializer.is_in_field = true;
            visitor.visit_map(NamedAccess { deserializer, columns: header.selected_columns.iter() })
        })
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        if self.header.is_some() {
            self.deserialize_map(visitor)
        } else {
            self.deserialize_tuple(fields.len(), visitor)
        }
    }

    serde::forward_to_deserialize_any! { bytes byte_buf identifier ignored_any }
}

struct PositionalAccess<'a, 'b> {
    deserializer: &'a mut RowDeserializer<'b>,
    /// The number of elements left to read. `None` reads to the end of the row.
    remaining_count: Option<usize>,
}

impl<'de> de::SeqAccess<'de> for PositionalAccess<'_, '_> {
    type Error = CellError;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if self
            .remaining_count
            .map_or(self.deserializer.column_index >= self.deserializer.row.len(), |remaining_count| {
                remaining_count == 0
            })
        {
            return Ok(None);
        }
        self.remaining_count = self.remaining_count.map(|remaining_count| remaining_count - 1);
        let column = self.deserializer.column_index;
        seed.deserialize(&mut *self.deserializer).map(Some).map_err(|error| error.with_column(column))
    }
}

struct NamedAccess<'a, 'b> {
    deserializer: &'a mut RowDeserializer<'b>,
    columns: std::slice::Iter<'b, (usize, String)>,
}

impl<'de> de::MapAccess<'de> for NamedAccess<'_, '_> {
    type Error = CellError;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some((column, name)) = self.columns.next() else { return Ok(None) };
        self.deserializer.column_index = *column;
        seed.deserialize(StrDeserializer::new(name)).map(Some)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        let column = self.deserializer.column_index;
        seed.deserialize(&mut *self.deserializer).map_err(|error| error.with_column(column))
    }
}
