use firesteel::{Context, Result};
use std::path::Path;

pub fn run(sc: &Context, input: &Path, output: &Path) -> Result<()> {
    let sorted = sc.text_file(input).sorted();
    println!("lines\t{}", sorted.save_as_text_file(output)?);
    Ok(())
}
