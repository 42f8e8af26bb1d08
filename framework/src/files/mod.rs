//! The file formats. Listing, splitting, opening and committing files is the job of the crate `firesteel-storage`.

mod binary;
mod csv;
mod json;
mod line_reader;
mod object_file;
mod output;
#[cfg(feature = "parquet")]
mod parquet;
#[cfg(feature = "parquet")]
mod parquet_ranges;
mod records;
mod splits;
mod text;
mod text_options;
mod text_reader;
mod type_signature;

pub use csv::{CsvOptions, CsvSaveOptions};
pub use json::JsonOptions;
pub use output::SaveOptions;
#[cfg(feature = "parquet")]
pub use parquet::ParquetOptions;
pub use text_options::TextOptions;
