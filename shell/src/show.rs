//! Printing an entry's last expression.

use std::any::type_name;
use std::fmt::{self, Debug, Write};

const MAX_BYTES: usize = 2000;

/// `(&Show(&value)).show()` prints the value if it is `Debug`, and otherwise its type.
pub struct Show<'a, T: ?Sized>(pub &'a T);

/// Method lookup tries this first.
pub trait ShowDebug {
    /// Prints the value, unless it is `()`.
    fn show(&self);
}

impl<T: Debug + ?Sized> ShowDebug for Show<'_, T> {
    fn show(&self) {
        if type_name::<T>() != "()" {
            println!("{}", format_truncated(&self.0));
        }
    }
}

/// Method lookup falls back on this trait if the value is not `Debug`.
pub trait ShowType {
    /// Prints the type.
    fn show(&self);
}

impl<T: ?Sized> ShowType for &Show<'_, T> {
    fn show(&self) {
        println!("<{}>", strip_module_paths(type_name::<T>()));
    }
}

/// Formatting stops at the limit, so a huge value costs no more than a long one.
fn format_truncated(value: &dyn Debug) -> String {
    struct Limited(String);

    impl Write for Limited {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            let length = text.floor_char_boundary(MAX_BYTES - self.0.len());
            self.0.push_str(&text[..length]);
            if length == text.len() { Ok(()) } else { Err(fmt::Error) }
        }
    }
    let mut shown = Limited(String::new());
    if write!(shown, "{value:?}").is_ok() { shown.0 } else { shown.0 + " … (cut short; println! shows it all)" }
}

/// Removes the module paths from a type name, which gives `Vec<String>`, for example.
pub fn strip_module_paths(full_name: &str) -> String {
    let in_name = |character: char| character.is_alphanumeric() || character == '_';
    let (paths, last) = full_name.rsplit_once("::").unwrap_or(("", full_name));
    paths.split("::").map(|part| part.trim_end_matches(in_name)).chain([last]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_value_is_truncated_at_a_character_boundary() {
        assert_eq!(format_truncated(&["é", "a"]), r#"["é", "a"]"#);
        assert!(format_truncated(&"é".repeat(5000)).starts_with(&format!("\"{} …", "é".repeat(999))));
    }

    #[test]
    fn type_name_has_no_module_paths() {
        assert_eq!(strip_module_paths(type_name::<(Vec<String>, &[Option<u8>])>()), "(Vec<String>, &[Option<u8>])");
        assert_eq!(strip_module_paths("usize"), "usize");
    }
}
