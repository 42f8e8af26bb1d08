//! The state that persists between entries, and how each entry updates it.

use super::compiler::{CompiledEntry, Compiler};
use super::diagnostic::{EntryDiagnostic, walk_macro_backtrace};
use super::driver::Driver;
use super::entry::{Binding, Entry, split_words};
use super::entry_paths::shorten_entry_paths;
use super::source::{
    EntrySource, TAIL_SLOT, VariableUsage, find_stored_slot, format_entry_name, generate_redefinition,
    is_in_redefinition,
};
use super::stored_type::{Definition, Representation, StoredType, Variable, locate_in_annotation};
use anyhow::anyhow;
use cargo_metadata::diagnostic::Diagnostic;
use firesteel_shell::{CONTEXT_SLOT, Reply, Request, Slot, strip_module_paths};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

/// The rustc error codes for the use of a moved value, and of an uninitialized one.
const MOVED_VALUE_ERROR_CODE: &str = "E0382";
const UNINITIALIZED_VALUE_ERROR_CODE: &str = "E0381";
/// The common prefix of the rustc error codes for failed type inference.
const INFERENCE_ERROR_CODE_PREFIX: &str = "E028";

pub struct Session {
    compiler: Compiler,
    pub driver: Driver,
    /// The number and the items of each entry that defined any.
    items: Vec<(u64, String)>,
    variables: BTreeMap<String, Variable>,
    /// For each variable that is no longer available, the reason.
    removed_variables: BTreeMap<String, String>,
    next_slot: Slot,
}

struct Compilation {
    compiled: CompiledEntry,
    /// The slots of the entry's own variables that borrow, and so cannot be stored.
    borrowing_slots: BTreeSet<Slot>,
    /// The earlier variables that the entry uses.
    inputs: Vec<Variable>,
}

pub enum Failure {
    /// The entry did not compile, and so did not run.
    Diagnostics(Vec<EntryDiagnostic>),
    Other(anyhow::Error),
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Other(error)
    }
}

impl Session {
    pub fn new(compiler: Compiler, driver: Driver) -> Self {
        let form = Representation::Stored(StoredType::new("&firesteel::Context".into(), Rc::default()));
        let sc = Variable { name: "sc".into(), slot: CONTEXT_SLOT, is_mutable: false, representation: form };
        let variables = [(sc.name.clone(), sc)].into();
        Self {
            compiler,
            driver,
            items: Vec::new(),
            variables,
            removed_variables: BTreeMap::new(),
            next_slot: CONTEXT_SLOT + 1,
        }
    }

    pub fn run_entry(&mut self, entry_number: u64, entry: &Entry) -> Result<(), Failure> {
        let first_slot = self.next_slot;
        let Compilation { compiled: CompiledEntry { library, mut types }, borrowing_slots, inputs } =
            self.compile(entry_number, entry)?;
        let modules =
            Vec::from_iter(self.items.iter().map(|(item, _)| *item).chain(entry.items.first().map(|_| entry_number)));
        let definition =
            Rc::new(Definition { statements: entry.extract_source(false), modules: modules.clone(), inputs });
        let mut defined = Vec::new();
        for (binding @ Binding { name, is_mutable, .. }, slot) in entry.bindings.iter().zip(first_slot..) {
            let representation = match (self.get_redefinable_statement(binding, entry), types.remove(&slot)) {
                (Some(statement), _) => Ok(Representation::Redefined(generate_redefinition(name, statement, &modules))),
                (None, Some(type_name)) if !type_name.replace("'{'", "").contains('{') => {
                    Ok(Representation::Stored(StoredType::new(type_name, definition.clone())))
                }
                (None, Some(_)) => {
                    Err(Some("has a type with no name; collect an iterator, or write a closure as a `fn`"))
                }
                (None, None) => {
                    Err(borrowing_slots.contains(&slot).then_some("borrows; keep an owned value, as from `to_owned`"))
                }
            };
            if let Err(Some(reason)) = representation
                && self.variables.contains_key(name)
            {
                return Err(anyhow!("`{name}` would be lost, because its new value {reason}").into());
            }
            defined.push((
                name,
                representation.map(|representation| Variable {
                    name: name.clone(),
                    slot,
                    is_mutable: *is_mutable,
                    representation,
                }),
            ));
        }
        if !entry.items.is_empty() {
            self.items.push((entry_number, entry.extract_source(true)));
            self.variables.retain(|name, _| !entry.value_item_names.contains(name));
        }
        if !entry.has_statements {
            return Ok(());
        }

        let Reply { outcome, slots } = self.driver.execute_request(&Request::Run(library))?;
        let is_moved = |_: &String, item: &mut Variable| {
            matches!(item.representation, Representation::Stored(_)) && !slots.contains(&item.slot)
        };
        let moved = self.variables.extract_if(.., is_moved);
        self.removed_variables
            .extend(moved.map(|(name, _)| (name, format!("was moved in {}", format_entry_name(entry_number)))));
        defined
            .into_iter()
            .filter(|_| outcome.is_ok())
            .for_each(|(name, variable)| self.define_variable(name, variable));
        let live_slots = BTreeSet::from_iter(self.variables.values().map(|variable| variable.slot));
        let drop_result = if slots.is_subset(&live_slots) {
            Ok(())
        } else {
            self.driver.execute_request(&Request::Retain(live_slots))?.outcome
        };
        Ok(outcome.and(drop_result).map_err(|error| anyhow!(error))?)
    }

    /// Defines or removes the variable `name`. An `Err` holds the reason why its value cannot be stored, or `None` if
    /// it had no value at the end of the entry.
    fn define_variable(&mut self, name: &str, variable: Result<Variable, Option<&str>>) {
        self.variables.remove(name);
        self.removed_variables.remove(name);
        match variable {
            Ok(variable) => drop(self.variables.insert(name.into(), variable)),
            Err(None) => drop(self.removed_variables.insert(name.into(), "had no value when its entry ended".into())),
            Err(Some(reason)) => {
                crate::print_status(format_args!("`{name}` is not kept: it {reason}"));
                self.removed_variables.insert(name.into(), format!("was not kept: it {reason}"));
            }
        }
    }

    /// Returns the statement of `binding`, if it is a closure that captures no variable.
    fn get_redefinable_statement<'a>(&self, binding: &'a Binding, entry: &Entry) -> Option<&'a str> {
        let is_variable = |name| {
            self.variables.contains_key(name) || entry.bindings.iter().any(|other_binding| other_binding.name == *name)
        };
        Some(&binding.closure.as_ref().filter(|closure| !closure.referenced_names.iter().any(is_variable))?.statement)
    }

    /// Returns the type of the last expression of `entry`, without running it.
    pub fn infer_expression_type(&mut self, entry_number: u64, entry: &Entry) -> Result<String, Failure> {
        let type_name = self.compile(entry_number, entry)?.compiled.types.remove(&TAIL_SLOT);
        Ok(strip_module_paths(
            &type_name.ok_or_else(|| anyhow!("give :type an expression that has a value, with no `;`"))?,
        ))
    }

    pub fn describe_variables(&self) -> impl Iterator<Item = String> {
        self.variables.values().map(|Variable { name, representation: form, .. }| match form {
            Representation::Stored(stored) => format!("{name}: {}", strip_module_paths(&stored.name)),
            Representation::Redefined(_) => format!("{name}: a closure"),
        })
    }

    pub fn add_crates(&mut self, arguments: &[String]) -> anyhow::Result<Vec<String>> {
        let load =
            |library| self.driver.execute_request(&Request::Depend(library))?.outcome.map_err(|error| anyhow!(error));
        self.compiler.add_crates(arguments, load)
    }

    /// Compiles `entry`, and adjusts the generated code after each failure. Only rustc knows which variables the entry
    /// moves, and which of its new variables borrow. The first attempt therefore stores all variables, and later
    /// attempts omit those that rustc rejects. Rejected parts of type annotations are omitted in the same way.
    fn compile(&mut self, entry_number: u64, entry: &Entry) -> Result<Compilation, Failure> {
        let mentioned = BTreeSet::from_iter(split_words(&entry.text));
        let used =
            self.variables.values().filter(|variable| mentioned.contains(variable.name.trim_start_matches("r#")));
        let used = used.filter(|variable| !entry.value_item_names.contains(&variable.name));
        let stored = (self.next_slot..).zip(entry.bindings.iter().map(|binding| binding.name.clone())).collect();
        let mut source = EntrySource {
            entry_number,
            entry,
            used_variables: used.map(|variable| (variable.clone(), VariableUsage::Borrows)).collect(),
            stored_variables: stored,
        };
        self.next_slot += entry.bindings.len() as Slot;

        let mut borrowing_slots = BTreeSet::new();
        loop {
            let errors = match self.compiler.compile(&source, &self.items)? {
                Ok(compiled) => {
                    let inputs = Vec::from_iter(source.used_variables.into_iter().map(|(variable, _)| variable));
                    // Later entries start from the annotations that compiled.
                    self.variables.extend(inputs.iter().map(|variable| (variable.name.clone(), variable.clone())));
                    return Ok(Compilation { compiled, borrowing_slots, inputs });
                }
                Err(errors) => errors,
            };
            // The other errors may be mere consequences of a rejected annotation.
            if infer_rejected_types(&mut source, &errors) {
                continue;
            }
            let mut should_retry = false;
            for error in &errors {
                let code = error.code.as_ref().map_or_default(|code| code.code.as_str());
                for slot in error.spans.iter().flat_map(walk_macro_backtrace).filter_map(find_stored_slot) {
                    if source.stored_variables.remove(&slot).is_some() {
                        borrowing_slots.extend(
                            (code != MOVED_VALUE_ERROR_CODE && code != UNINITIALIZED_VALUE_ERROR_CODE).then_some(slot),
                        );
                        should_retry = true;
                    }
                    for (_, usage) in source
                        .used_variables
                        .iter_mut()
                        .filter(|(variable, _)| variable.slot == slot && code == MOVED_VALUE_ERROR_CODE)
                    {
                        should_retry |= *usage == VariableUsage::Borrows;
                        *usage = if error.message.contains("partially") {
                            VariableUsage::MovesPart
                        } else {
                            VariableUsage::Moves
                        };
                    }
                }
                // A closure that is mentioned but not called may have nothing in this entry to infer its types from.
                let has_error = |(variable, _): &mut (Variable, VariableUsage)| {
                    error.spans.iter().any(|span| is_in_redefinition(span, variable))
                };
                should_retry |= code.starts_with(INFERENCE_ERROR_CODE_PREFIX)
                    && source.used_variables.extract_if(.., has_error).count() > 0;
            }
            if !should_retry {
                return Err(Failure::Diagnostics(
                    errors.into_iter().map(|error| self.convert_diagnostic(error, &source)).collect(),
                ));
            }
        }
    }

    fn convert_diagnostic(&self, mut error: Diagnostic, source: &EntrySource) -> EntryDiagnostic {
        let labels = error.spans.iter_mut().filter_map(|span| span.label.as_mut());
        let texts = labels.chain(error.children.iter_mut().map(|child| &mut child.message)).chain([&mut error.message]);
        texts.for_each(|text| *text = shorten_entry_paths(text));
        let mut diagnostic = EntryDiagnostic::from_rustc(&error, |span| source.locate_span(span));
        if !diagnostic.has_span()
            && let Some(byte_range) = source.locate_closure(&error)
        {
            diagnostic = diagnostic.with_span(byte_range);
        }
        let missing_name = error.message.strip_prefix("cannot find ").and_then(|rest| rest.split('`').nth(1));
        if let Some((name, reason)) = missing_name.and_then(|name| self.removed_variables.get_key_value(name)) {
            diagnostic.add_note(format!("`{name}` {reason}"));
        }
        diagnostic
    }
}

/// In the annotations of the used variables, replaces each type that one of `errors` rejects with `_`. Returns whether
/// any annotation changed.
fn infer_rejected_types(source: &mut EntrySource, errors: &[Diagnostic]) -> bool {
    let locations = Vec::from_iter(errors.iter().flat_map(|error| &error.spans).filter_map(locate_in_annotation));
    let mut has_changed = false;
    for (variable, _) in &mut source.used_variables {
        if let Representation::Stored(stored) = &mut variable.representation {
            let in_this_type = locations.iter().filter(|(slot, _)| *slot == variable.slot);
            has_changed |= stored.infer_types_at(&Vec::from_iter(in_this_type.map(|(_, byte_offset)| *byte_offset)));
        }
    }
    has_changed
}
