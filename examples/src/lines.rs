use firesteel::{Context, Result, TextOptions};
use std::path::Path;

pub fn run(sc: &Context, input: &Path, options: TextOptions) -> Result<()> {
    crate::print_lines(&sc.text_file_with(input, options))
}
