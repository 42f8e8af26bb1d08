//! Turns a text into the inputs of the demo's two apps: its meaningful words, and the graph in which PageRank finds its
//! keywords. That method is TextRank, by Mihalcea and Tarau.

use std::collections::{BTreeSet, HashMap, HashSet};
use unicode_segmentation::UnicodeSegmentation;

/// English words that are frequent in a text on any subject.
const STOP_WORDS: &str = "a about after again all also am an and another any are as at be because been before being \
    between both but by can cannot could did do does each even every few for from had has have he her here him his how i \
    if in into is it its just many may me might more most much must my no nor not now of off on once one only onto or \
    other our out over own same shall she should so some still such than that the their them then there these they this \
    those through to too two under until up upon us very was we were what when where whether which while who whom whose \
    why will with within without would yet you your";

/// The words of a text, in lower case and without stop words.
#[derive(Default)]
pub struct WordGraph {
    /// The distinct words. A word's index is its node number.
    pub vocabulary: Vec<String>,
    /// The node number of each word of the text, in order.
    nodes: Vec<usize>,
}

impl WordGraph {
    /// Extracts the words of `text`. The stop words are kept if `text` has fewer than two other distinct words.
    pub fn from_text(text: &str) -> Self {
        let words = extract_words(text);
        let stop_words = HashSet::<&str>::from_iter(STOP_WORDS.split(' '));
        let graph = Self::from_words(words.iter().filter(|word| !stop_words.contains(word.as_str())));
        if graph.vocabulary.len() > 1 { graph } else { Self::from_words(words.iter()) }
    }

    fn from_words<'a>(words: impl Iterator<Item = &'a String>) -> Self {
        let mut graph = Self::default();
        let mut nodes_by_word = HashMap::new();
        for word in words {
            let node = *nodes_by_word.entry(word).or_insert(graph.vocabulary.len());
            if node == graph.vocabulary.len() {
                graph.vocabulary.push(word.clone());
            }
            graph.nodes.push(node);
        }
        graph
    }

    /// Returns the words, one on each line.
    pub fn format_words(&self) -> String {
        self.nodes.iter().flat_map(|node| [&self.vocabulary[*node], "\n"]).collect()
    }

    /// Returns an edge list that links each two adjacent words once in each direction.
    pub fn format_edges(&self) -> String {
        let pairs = self.nodes.array_windows().filter(|[first, second]| first != second);
        let edges = BTreeSet::from_iter(pairs.flat_map(|[first, second]| [(first, second), (second, first)]));
        edges.iter().map(|(source, target)| format!("{source}\t{target}\n")).collect()
    }
}

/// Returns the words of `text` in lower case. Numbers, URLs, file names and Markdown's code blocks are omitted.
fn extract_words(text: &str) -> Vec<String> {
    let prose_blocks = text.split("```").step_by(2);
    // A Markdown link has the form `[label](target)`.
    let tokens = prose_blocks.flat_map(str::split_whitespace).flat_map(|token| token.split("](").next());
    let words = tokens.filter(|token| !token.contains("://")).flat_map(UnicodeSegmentation::unicode_words);
    let words =
        words.filter(|word| !word.contains(|character: char| character.is_numeric() || "._:".contains(character)));
    words.filter_map(normalize_word).collect()
}

/// Converts `word` to lower case, and removes an English possessive or contraction. Returns `None` for a word such as
/// "don't", which consists of two stop words.
fn normalize_word(word: &str) -> Option<String> {
    let word = word.to_lowercase().replace('’', "'");
    let stem = ["'s", "'d", "'ll", "'m", "'re", "'ve"].iter().find_map(|suffix| word.strip_suffix(suffix));
    (!word.ends_with("n't")).then(|| stem.unwrap_or(&word).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_numbers_and_stop_words_are_omitted() {
        let text = "# The Agent’s [logs](docs/logs.md) don't\n| 42 | main.rs | https://example.com/page |\n\
                    ```sh\ncargo run\n```\nAgent, naïve привет!";
        assert_eq!(WordGraph::from_text(text).format_words(), "agent\nlogs\nagent\nnaïve\nпривет\n");
    }

    #[test]
    fn text_of_only_stop_words_keeps_them_and_links_each_pair_once() {
        let graph = WordGraph::from_text("to be or or be");
        assert_eq!(graph.vocabulary, ["to", "be", "or"]);
        assert_eq!(graph.format_edges(), "0\t1\n1\t0\n1\t2\n2\t1\n");
    }
}
