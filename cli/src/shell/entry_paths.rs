//! The paths of the nested modules that hold the entries' items in a generated crate.

/// The module that contains the first entry's module.
pub const ROOT_MODULE: &str = "__shell";

/// Returns a `use` declaration for the items that are in scope after the entries `entry_numbers`.
pub fn generate_item_import(entry_numbers: &[u64]) -> String {
    let modules = String::from_iter(entry_numbers.iter().map(|number| format!("::entry{number}")));
    format!("use crate::{ROOT_MODULE}{modules}::*;")
}

/// Shortens each path in `message` to the entry that defined the item, as in `entry3::Point`.
pub fn shorten_entry_paths(message: &str) -> String {
    let is_module = |part: &str| part.strip_prefix("entry").is_some_and(|number| number.parse::<u64>().is_ok());
    let message = message.replace(&format!("crate::{ROOT_MODULE}::"), "").replace(&format!("{ROOT_MODULE}::"), "");
    let (mut parts, mut shortened) = (message.split("::").peekable(), String::new());
    while let Some(part) = parts.next() {
        let (before, last_word) = part.split_at(part.trim_end_matches(char::is_alphanumeric).len());
        match parts.peek() {
            Some(next) if is_module(last_word) && is_module(next) => shortened += before,
            Some(_) => shortened.extend([part, "::"]),
            None => shortened += part,
        }
    }
    shortened
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shortened_path_names_only_the_defining_entry() {
        let message = "expected `__shell::entry1::P`, found `std::vec::Vec<entry1::entry4::entry9::P>`";
        assert_eq!(shorten_entry_paths(message), "expected `entry1::P`, found `std::vec::Vec<entry9::P>`");
    }
}
