use super::{read_rows, split_fields};
use firesteel::{Context, Result};
use std::{cmp::Reverse, path::Path};

pub fn run(sc: &Context, input: &Path) -> Result<()> {
    let occurrences = read_rows(sc, input).try_flat_map_into(|line, out| {
        let [document, text] = split_fields(line)?;
        let document: u32 = document.parse()?;
        out.extend(text.split_ascii_whitespace().map(|word| (word.to_string(), document)));
        Ok(())
    });
    let index = occurrences.group_by_key().map_values(|documents| {
        let mut postings = documents.clone();
        postings.sort_unstable();
        postings.dedup();
        postings
    });
    let index = index.cache();

    for (word, postings) in index.top_by(10, |(word, postings)| (postings.len(), Reverse(word.clone())))? {
        println!("{word}\t{}\t{}", postings.len(), postings[postings.len() / 2]);
    }
    println!("postings\t{}", index.map(|(_, postings)| postings.len()).sum()?);
    Ok(())
}
