//! Generates the crate that an entry is compiled as.
//!
//! The crate contains the items of every entry so far, each entry's in a module nested in the previous entry's module.
//! A later definition therefore shadows an earlier one as a distinct type, nothing needs to be `pub`, and an `impl` may
//! come in a later entry than its type. The crate's name never changes, and an `impl`'s members are private to its
//! module, so the same source gives each type the same identity and layout in every library.

use super::entry::Entry;
use super::entry_paths::{ROOT_MODULE, generate_item_import};
use super::stored_type::{Representation, Variable, declare_types};
use cargo_metadata::diagnostic::{Diagnostic, DiagnosticSpan};
use firesteel_shell::Slot;
use std::collections::BTreeMap;
use std::{fs, io, ops::Range, path::Path};

pub const ROOT_FILE: &str = "root.rs";
/// The slot under which the type of the last expression is reported.
pub const TAIL_SLOT: Slot = Slot::MAX;

const FUNCTION_FILE: &str = "run.rs";
const TAIL_PREFIX: &str = "let __tail = &(";
const SLOT_MARKER: &str = "// __slot ";
/// The current entry's module is deprecated with this note, so the compiler reports each use of it by an earlier entry.
pub const CURRENT_ENTRY_NOTE: &str = "__current_entry";

/// What an entry does with a variable that it mentions.
#[derive(Clone, Copy, PartialEq)]
pub enum VariableUsage {
    Borrows,
    MovesPart,
    Moves,
}

/// An entry, with the variables that it uses and defines.
pub struct EntrySource<'a> {
    pub entry_number: u64,
    pub entry: &'a Entry,
    pub used_variables: Vec<(Variable, VariableUsage)>,
    /// The variables that the entry defines and that can be stored.
    pub stored_variables: BTreeMap<Slot, String>,
}

/// Returns the entry's display name. It also names the file with its statements, which panics and the status page show.
pub fn format_entry_name(number: u64) -> String {
    format!("entry {number}")
}

fn format_items_file_name(number: u64) -> String {
    format!("entry {number} (items)")
}

impl EntrySource<'_> {
    /// Writes the crate into `directory`. `earlier_items` has the number and the items of each earlier entry.
    pub fn write_crate(
        &self,
        directory: &Path,
        extern_declarations: &str,
        earlier_items: &[(u64, String)],
    ) -> io::Result<()> {
        let mut nested_module = format!("include!({FUNCTION_FILE:?});");
        fs::write(directory.join(FUNCTION_FILE), self.generate_function())?;
        fs::write(directory.join(format_entry_name(self.entry_number)), self.generate_statements())?;
        for (number, items) in earlier_items.iter().chain([&(self.entry_number, self.entry.extract_source(true))]).rev()
        {
            // The leading space matches the opening brace of the statements file, so both files have the same offsets.
            fs::write(
                directory.join(format_items_file_name(*number)),
                format!(" {items}\nuse super::*; {nested_module}"),
            )?;
            nested_module = format!("#[path = {:?}] mod entry{number};", format_items_file_name(*number));
            if *number == self.entry_number {
                nested_module = format!("#[deprecated = {CURRENT_ENTRY_NOTE:?}] {nested_module}");
            }
        }
        let prelude = "use firesteel::*; use serde::{Deserialize, Serialize};";
        fs::write(
            directory.join(ROOT_FILE),
            format!("{extern_declarations}#[path = \"\"] mod {ROOT_MODULE} {{ {prelude} {nested_module} }}"),
        )
    }

    /// Generates the exported function. The statements only borrow the variables, so that a panic does not drop them.
    fn generate_function(&self) -> String {
        let mut checks = declare_types(self.used_variables.iter().map(|(variable, _)| variable));
        let mut prologue = String::new();
        let mut epilogue = String::new();
        for (Variable { name, slot, is_mutable, representation }, usage) in &self.used_variables {
            if let Representation::Redefined(statement) = representation {
                prologue += &format!("{statement}\n");
                continue;
            }
            checks += &format!("__variables.check_type({slot}, __type{slot}, {name:?})?;\n");
            let mutability = if *is_mutable { "mut" } else { "" };
            prologue += &format!("let {mutability} {name} = __variables.take({slot}, __type{slot});\n");
            if *usage != VariableUsage::Borrows {
                prologue += &format!("let __copy{slot} = {{ use firesteel_shell::*; (&Copyable(&{name})).copy() }};\n");
                let restore_condition = if *usage == VariableUsage::Moves { "__outcome.is_err()" } else { "true" };
                epilogue +=
                    &format!("if {restore_condition} {{ __copy{slot}.map(|it| __variables.put({slot}, it)); }}\n");
            } else {
                epilogue += &format!("__variables.put({slot}, {name}); {SLOT_MARKER}{slot}\n");
            }
        }
        let statements = format!("include!(\"{}\")", format_entry_name(self.entry_number));
        format!(
            "#[unsafe(no_mangle)]
            fn firesteel_entry(__variables: &mut firesteel_shell::Variables) -> firesteel_shell::Outcome {{
            {checks}{prologue}let __outcome = firesteel_shell::attempt(std::boxed::Box::new(|| {statements}));
            {epilogue}__outcome }}"
        )
    }

    fn generate_statements(&self) -> String {
        let mut text = self.entry.extract_source(false);
        if let Some(tail) = &self.entry.tail_expression {
            text.insert_str(tail.start, TAIL_PREFIX);
            text += &format!(
                "\n); firesteel_shell::type_of::<{TAIL_SLOT}, _>(__tail);
                {{ use firesteel_shell::*; (&Show(__tail)).show(); }}"
            );
        }
        for (slot, name) in &self.stored_variables {
            text += &format!(
                "\nfiresteel_shell::type_of::<{slot}, _>(&{name}); __variables.put({slot}, {name}); {SLOT_MARKER}{slot}"
            );
        }
        format!("{{{text}\nstd::result::Result::Ok(firesteel_shell::EndOfEntry) }}")
    }

    /// Converts a rustc `span` to a byte range in the entry's text, or returns `None` if it is in generated code.
    pub fn locate_span(&self, span: &DiagnosticSpan) -> Option<Range<usize>> {
        let tail_start = self.entry.tail_expression.as_ref().map_or(usize::MAX, |tail| tail.start);
        let convert_offset = |offset: u32| match (offset as usize).saturating_sub(1) {
            offset if offset > tail_start => offset.saturating_sub(TAIL_PREFIX.len()).max(tail_start),
            offset => offset,
        };
        let (start, end) = (convert_offset(span.byte_start), convert_offset(span.byte_end).min(self.entry.text.len()));
        ([format_entry_name(self.entry_number), format_items_file_name(self.entry_number)].contains(&span.file_name)
            && start <= end)
            .then_some(start..end)
    }

    /// Returns the byte range of the line that defines the closure that `error` mentions. A missing `capture!` is
    /// reported inside the library, so only the closure's type name gives its location.
    pub fn locate_closure(&self, error: &Diagnostic) -> Option<Range<usize>> {
        let (_, location) =
            error.rendered.as_ref()?.split_once(&format!("{{closure@{}:", format_entry_name(self.entry_number)))?;
        let line_number = location.split(':').next()?.parse::<usize>().ok()?;
        let mut lines = self.entry.text.split_inclusive('\n');
        let start = lines.by_ref().take(line_number - 1).map(str::len).sum();
        Some(start..start + lines.next()?.trim_end().len())
    }
}

/// Returns whether `span` lies in the statement that redefines the closure `variable`.
pub fn is_in_redefinition(span: &DiagnosticSpan, variable: &Variable) -> bool {
    let Representation::Redefined(statement) = &variable.representation else { return false };
    span.file_name == FUNCTION_FILE && span.text.first().is_some_and(|line| statement.contains(line.text.trim()))
}

/// Wraps the `let` `statement` so that its identifiers resolve as they did after the entries `entry_numbers`.
pub fn generate_redefinition(name: &str, statement: &str, entry_numbers: &[u64]) -> String {
    format!("let {name} = {{ {} {statement} {name} }};", generate_item_import(entry_numbers))
}

/// Returns the slot that the generated line at `span` stores, if any.
pub fn find_stored_slot(span: &DiagnosticSpan) -> Option<Slot> {
    span.text.first()?.text.rsplit_once(SLOT_MARKER)?.1.parse().ok()
}

/// Extracts each slot's type from the entry's `mir`, the only rustc output that prints types with their public paths.
pub fn parse_slot_types(mir: &str) -> BTreeMap<Slot, String> {
    let parse_declaration = |line: &str| {
        let (_, rest) = line.trim_start().strip_prefix("let ")?.split_once(": firesteel_shell::TypeOf<")?;
        let (slot, type_name) = rest.strip_suffix(">;")?.split_once(", ")?;
        let slot = if slot == "u64::MAX" { TAIL_SLOT } else { slot.parse().ok()? };
        Some((slot, type_name.replace(ROOT_MODULE, &format!("crate::{ROOT_MODULE}"))))
    };
    mir.lines().filter_map(parse_declaration).collect()
}
