//! MapReduce implemented with RDD operations, and an example job that uses it.

use firesteel::{Context, Data, Emitter, Key, Rdd, Result, Ship};
use std::path::Path;

/// `combine` merges a key's values before the shuffle and after it. Keys reach `reduce` in order, as in Hadoop.
fn map_reduce<T: Data, K: Key + Ord, V: Data, R: Data>(
    input: &Rdd<T>,
    map: impl Fn(&T, &mut Emitter<(K, V)>) + Ship,
    combine: impl Fn(&V, &V) -> V + Ship,
    reduce: impl Fn(&K, &V) -> R + Ship,
) -> Rdd<R> {
    input.flat_map_into(map).reduce_by_key(combine).sort_by_key().map(move |(key, value)| reduce(key, value))
}

pub fn run(sc: &Context, input: &Path) -> Result<()> {
    crate::print_lines(&map_reduce(
        &sc.text_file(input),
        |line, out| {
            for word in line.split(|letter: char| !letter.is_alphabetic()) {
                let initial = word.chars().flat_map(char::to_lowercase).next();
                out.extend(initial.map(|initial| (initial, (word.chars().count(), 1))));
            }
        },
        // Means cannot be combined associatively, but sums and counts can.
        |a: &(usize, usize), b| (a.0 + b.0, a.1 + b.1),
        |initial, (letters, words)| format!("{initial}\t{:.2}", *letters as f64 / *words as f64),
    ))
}
