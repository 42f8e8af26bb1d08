//! Declares the type of a stored variable in a later entry.
//!
//! rustc prints a type as it is defined, and that text may be invalid in stable source code: `AtomicU64` is an alias of
//! an unstable generic type, and a re-exported type may be defined in a private module or an indirect dependency. Each
//! part that rustc rejects is replaced with `_`. rustc then infers it from a copy of the statements that defined the
//! variable, inside a closure that is never called.

use super::entry_paths::generate_item_import;
use cargo_metadata::diagnostic::DiagnosticSpan;
use firesteel_shell::Slot;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use syn::spanned::Spanned;
use syn::visit::{self, Visit};

/// Appended, with the slot number, to each generated line that holds a type annotation.
const TYPE_MARKER: &str = "// __type ";

/// A variable that an earlier entry defined.
#[derive(Clone)]
pub struct Variable {
    pub name: String,
    pub slot: Slot,
    pub is_mutable: bool,
    pub representation: Representation,
}

#[derive(Clone)]
pub enum Representation {
    /// The value is stored in the driver, and has this type.
    Stored(StoredType),
    /// A closure's type cannot be named, so a closure that captures no variable is redefined by this statement.
    Redefined(String),
}

#[derive(Clone)]
pub struct StoredType {
    /// The type as rustc printed it.
    pub name: String,
    /// The type as it is written in generated code.
    annotation: String,
    needs_inference: bool,
    definition: Rc<Definition>,
}

/// The entry that defined a variable.
#[derive(Default)]
pub struct Definition {
    pub statements: String,
    /// The numbers of the entries whose items were in scope.
    pub modules: Vec<u64>,
    /// The earlier variables that `statements` mention.
    pub inputs: Vec<Variable>,
}

impl StoredType {
    pub fn new(name: String, definition: Rc<Definition>) -> Self {
        let mut stored = Self { annotation: restore_static_lifetimes(&name), name, needs_inference: false, definition };
        // Under a `for<'a>` binder, rustc prints `&'a str` and `&'static str` identically, at least as the return type
        // of a `dyn Fn`.
        let binder_offsets = Vec::from_iter(stored.annotation.match_indices("for<").map(|(offset, _)| offset));
        stored.infer_types_at(&binder_offsets);
        stored
    }

    /// Replaces the innermost type around each of `byte_offsets` in the annotation with `_`. Returns whether the
    /// annotation changed.
    pub fn infer_types_at(&mut self, byte_offsets: &[usize]) -> bool {
        if byte_offsets.is_empty() || self.annotation == "_" {
            return false;
        }
        let mut type_ranges = TypeRanges::default();
        if let Ok(parsed) = syn::parse_str(&self.annotation) {
            type_ranges.visit_type(&parsed);
        }
        type_ranges.0.insert(0, 0..self.annotation.len());
        let find_innermost = |offset| type_ranges.0.iter().rfind(|range| range.len() > 1 && range.contains(offset));
        let rejected =
            Vec::from_iter(byte_offsets.iter().map(|offset| find_innermost(offset).unwrap_or(&type_ranges.0[0])));

        let mut annotation = String::new();
        let mut copied_bytes = 0;
        // An enclosing type precedes the types inside it, which are skipped with it.
        for range in type_ranges.0.iter().filter(|range| rejected.contains(range)) {
            if range.start >= copied_bytes {
                annotation.extend([&self.annotation[copied_bytes..range.start], "_"]);
                copied_bytes = range.end;
            }
        }
        self.annotation = annotation + &self.annotation[copied_bytes..];
        self.needs_inference = true;
        true
    }

    /// Returns an expression of type `PhantomData<T>`, where `T` is the type of the variable `variable_name`.
    fn generate_initializer(&self, variable_name: &str) -> String {
        if !self.needs_inference {
            return "std::marker::PhantomData".into();
        }
        let Definition { statements, modules, inputs } = &*self.definition;
        let inputs =
            String::from_iter(inputs.iter().map(|Variable { name, slot, representation, .. }| match representation {
                Representation::Stored(_) => {
                    format!("let mut {name} = firesteel_shell::make_placeholder(__type{slot});\n")
                }
                Representation::Redefined(statement) => format!("{statement}\n"),
            }));
        // The prelude is imported again, because a later entry may have shadowed one of its names.
        format!(
            "firesteel_shell::infer_type(|| {{ use std::prelude::rust_2024::*; {{ {}\n{inputs}{statements}\n;
            std::result::Result::Ok({variable_name}) }} }})",
            generate_item_import(modules)
        )
    }
}

/// Returns statements that define `__typeSLOT: PhantomData<T>` for each stored variable of `variables`, and for those
/// that their types are inferred from.
pub fn declare_types<'a>(variables: impl Iterator<Item = &'a Variable>) -> String {
    let mut pending = Vec::from_iter(variables);
    let mut declarations = BTreeMap::new();
    let mut index = 0;
    while let Some(&Variable { name, slot, representation, .. }) = pending.get(index).as_ref() {
        index += 1;
        if let Representation::Stored(stored) = representation
            && !declarations.contains_key(slot)
        {
            let annotation = format!("std::marker::PhantomData<\n{} {TYPE_MARKER}{slot}\n>", stored.annotation);
            declarations
                .insert(*slot, format!("let __type{slot}: {annotation} = {};\n", stored.generate_initializer(name)));
            pending.extend(stored.definition.inputs.iter().filter(|_| stored.needs_inference));
        }
    }
    // A variable's inputs have lower slots than it has, so they are declared first.
    declarations.into_values().collect()
}

/// Returns the slot and the byte offset in its annotation, if an error's `span` lies in one.
pub fn locate_in_annotation(span: &DiagnosticSpan) -> Option<(Slot, usize)> {
    let line = span.text.first().filter(|_| span.is_primary)?;
    let (annotation, slot) = line.text.rsplit_once(TYPE_MARKER)?;
    let (byte_offset, _) = annotation.char_indices().nth(line.highlight_start - 1)?;
    Some((slot.parse().ok()?, byte_offset))
}

/// Inserts `'static` for each erased lifetime. rustc prints only the lifetimes that a `for<'a>` binds. A stored value
/// borrows nothing, so all others are `'static`. With elision, `fn(&'static str)` would become a different type.
fn restore_static_lifetimes(type_name: &str) -> String {
    let type_name = type_name.replace("'_,", "'static,").replace("'_>", "'static>");
    type_name.replace('&', "&'static ").replace("&'static '", "&'")
}

/// The byte range of each type inside a type, in preorder.
#[derive(Default)]
struct TypeRanges(Vec<Range<usize>>);

impl Visit<'_> for TypeRanges {
    fn visit_type(&mut self, node: &syn::Type) {
        self.0.push(node.span().byte_range());
        visit::visit_type(self, node);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rejected_parts_of_a_type_are_inferred() {
        let type_name = "(a::Outer<b::Inner>, i32, Vec<c::Hidden<u8>>)";
        let mut stored = StoredType::new(type_name.into(), Rc::default());
        assert!(stored.infer_types_at(&["Hidden", "Inner", "Outer"].map(|name| type_name.find(name).unwrap())));
        assert_eq!(stored.annotation, "(_, i32, Vec<_>)");
        for expected in ["(_, i32, _)", "_"] {
            assert!(stored.infer_types_at(&[stored.annotation.rfind('_').unwrap()]));
            assert_eq!(stored.annotation, expected);
        }
        assert!(!stored.infer_types_at(&[0]));
    }

    #[test]
    fn erased_lifetimes_become_static() {
        assert_eq!(
            restore_static_lifetimes("for<'a> fn(&'a str, Cow<'_, str>) -> &mut Chars<'_>"),
            "for<'a> fn(&'a str, Cow<'static, str>) -> &'static mut Chars<'static>"
        );
    }
}
