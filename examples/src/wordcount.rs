use firesteel::{CompactString, Context, Result, TextOptions};
use std::path::Path;

pub fn run(sc: &Context, input: &Path, options: TextOptions) -> Result<()> {
    let counts = sc
        .text_file_with(input, options)
        .flat_map_into(|line, out| {
            out.extend(line.split_ascii_whitespace().map(|word| (CompactString::new(word), 1_u64)))
        })
        .reduce_by_key(|a, b| a + b)
        .cache();

    for (word, count) in counts.take_ordered_with(20, |a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)))? {
        println!("{word}\t{count}");
    }
    println!("distinct\t{}", counts.count()?);
    Ok(())
}
