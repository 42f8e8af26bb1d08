//! An entry is one unit of user input. It is split into items, which persist, and statements, which run once.

use super::diagnostic::{EntryDiagnostic, MUTABLE_STATIC_ERROR};
use proc_macro2::{LexError, TokenStream};
use std::{collections::BTreeSet, ops::Range};
use syn::visit::{self, Visit};
use syn::{Block, Expr, ImplItem, Item, Stmt, parse::Parser, spanned::Spanned};

pub const MAX_ENTRY_BYTES: usize = 256 << 10;
/// Limits the parser's recursion, which is one level deeper for each nested bracket.
const MAX_NESTING_DEPTH: usize = 200;

#[derive(Default)]
pub struct Entry {
    pub text: String,
    /// The byte ranges of the items: functions, types, `use` declarations and so on.
    pub items: Vec<Range<usize>>,
    /// The names of the function, constant and static items, which shadow earlier variables.
    pub value_item_names: Vec<String>,
    /// The byte range of each `pub` in an inherent `impl`. These are removed, so that a new member cannot change name
    /// resolution in earlier entries.
    visibility_ranges: Vec<Range<usize>>,
    /// For each static, a constant that rustc rejects if the value has interior mutability, even behind a type alias.
    static_checks: String,
    /// The byte range of the last expression, if no `;` follows it.
    pub tail_expression: Option<Range<usize>>,
    pub bindings: Vec<Binding>,
    pub has_statements: bool,
}

/// A variable that a `let` statement of the entry defines.
pub struct Binding {
    pub name: String,
    pub is_mutable: bool,
    pub closure: Option<Closure>,
}

/// A `let` statement whose value is a closure.
#[derive(Clone)]
pub struct Closure {
    pub statement: String,
    /// Every identifier in the closure that could refer to a captured variable.
    pub referenced_names: BTreeSet<String>,
}

pub enum ParseError {
    /// Further lines may make the entry valid.
    Incomplete(EntryDiagnostic),
    Invalid(EntryDiagnostic),
}

impl Entry {
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        let reject = |message: String| Err(ParseError::Invalid(EntryDiagnostic::new(message)));
        if text.len() > MAX_ENTRY_BYTES {
            return reject("an entry is limited to 256 KiB; read data from a file".into());
        }
        // Otherwise the lexer retains the source text of every entry that it has parsed.
        proc_macro2::extra::invalidate_current_thread_spans();
        let tokens: TokenStream = text.parse().map_err(|error| classify_lex_error(text, error))?;
        if exceeds_nesting_depth(tokens.clone(), MAX_NESTING_DEPTH) {
            return reject(format!("brackets are limited to a nesting depth of {MAX_NESTING_DEPTH}; split the entry"));
        }
        let statements = Block::parse_within.parse2(tokens).map_err(|error| {
            let (diagnostic, span) = (EntryDiagnostic::new(&error), error.span().byte_range());
            let end = text.trim_end().len();
            if span.is_empty() {
                ParseError::Incomplete(diagnostic.with_span(end..end))
            } else {
                ParseError::Invalid(diagnostic.with_span(span))
            }
        })?;

        let (mut entry, mut statics) = (Self { text: text.into(), ..Self::default() }, MutableStaticFinder(None));
        for statement in &statements {
            let span = statement.span().byte_range();
            entry.tail_expression = None;
            match statement {
                Stmt::Item(item) => {
                    statics.visit_item(item);
                    entry.record_item(item);
                    entry.items.push(span);
                }
                Stmt::Local(local) => {
                    let closure =
                        local.init.as_ref().and_then(|init| Closure::from_expression(&init.expr, &text[span]));
                    BindingCollector(&mut entry.bindings, closure).visit_pat(&local.pat);
                }
                Stmt::Expr(_, None) | Stmt::Macro(syn::StmtMacro { semi_token: None, .. }) => {
                    entry.tail_expression = Some(span)
                }
                _ => {}
            }
        }
        entry.has_statements = statements.len() > entry.items.len();
        statics.0.map_or(Ok(entry), |span| {
            Err(ParseError::Invalid(EntryDiagnostic::new(MUTABLE_STATIC_ERROR).with_span(span)))
        })
    }

    fn record_item(&mut self, item: &Item) {
        if let Item::Static(syn::ItemStatic { attrs, ty, expr, .. }) = item {
            let [type_text, value_text] = [ty.span(), expr.span()].map(|span| &self.text[span.byte_range()]);
            let is_conditional = attrs.iter().any(|attribute| attribute.path().is_ident("cfg"));
            // A lazily initialized static is allowed, because initializing it again is harmless.
            if !is_conditional && !split_words(type_text).any(|word| word.starts_with("Lazy")) {
                self.static_checks += &format!("\nconst _: &{type_text} = &{{ {value_text} }};");
            }
        }
        match item {
            Item::Fn(syn::ItemFn { sig: syn::Signature { ident, .. }, .. })
            | Item::Const(syn::ItemConst { ident, .. })
            | Item::Static(syn::ItemStatic { ident, .. }) => self.value_item_names.push(ident.to_string()),
            Item::Impl(block) => self.visibility_ranges.extend(block.items.iter().filter_map(|member| match member {
                ImplItem::Fn(syn::ImplItemFn { vis, .. }) | ImplItem::Const(syn::ImplItemConst { vis, .. }) => {
                    Some(vis.span().byte_range())
                }
                _ => None,
            })),
            _ => {}
        }
    }

    /// Returns only the items if `select_items` is set, and otherwise only the statements. The rest of the text is
    /// replaced by spaces, so byte offsets and line numbers are preserved.
    pub fn extract_source(&self, select_items: bool) -> String {
        let mut items = self.items.iter().peekable();
        let mask_character = |(offset, character): (usize, char)| {
            items.next_if(|item| item.end <= offset);
            let is_selected = items.peek().is_some_and(|item| item.contains(&offset)) == select_items;
            if is_selected || character == '\n' { character.into() } else { " ".repeat(character.len_utf8()) }
        };
        let mut text = String::from_iter(self.text.char_indices().map(mask_character));
        self.visibility_ranges.iter().for_each(|span| text.replace_range(span.clone(), &" ".repeat(span.len())));
        if select_items { text + &self.static_checks } else { text }
    }
}

/// Returns every word of `text` that could name a variable, including those inside format strings.
pub fn split_words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric() && character != '_')
}

/// Classifies a lexer `error`, which points either at an unclosed delimiter or at an invalid token.
fn classify_lex_error(text: &str, error: LexError) -> ParseError {
    let offset = error.span().byte_range().start;
    let rest = text[offset..].trim_start_matches(['b', 'c', 'r', '#']);
    let span = offset..text.ceil_char_boundary(offset + 1);
    if rest.starts_with(['(', '[', '{', '"']) || rest.starts_with("/*") {
        ParseError::Incomplete(
            EntryDiagnostic::new("this delimiter is not closed, or is closed incorrectly").with_span(span),
        )
    } else {
        ParseError::Invalid(
            EntryDiagnostic::new("this is not valid Rust; check the brackets and quotes").with_span(span),
        )
    }
}

fn exceeds_nesting_depth(tokens: TokenStream, max_depth: usize) -> bool {
    tokens.into_iter().any(|token| match token {
        proc_macro2::TokenTree::Group(group) => max_depth == 0 || exceeds_nesting_depth(group.stream(), max_depth - 1),
        _ => false,
    })
}

struct BindingCollector<'a>(&'a mut Vec<Binding>, Option<Closure>);

impl Visit<'_> for BindingCollector<'_> {
    fn visit_pat_ident(&mut self, pattern: &syn::PatIdent) {
        let name = pattern.ident.to_string();
        if name != "None" {
            self.0.retain(|shadowed| shadowed.name != name);
            self.0.push(Binding { name, is_mutable: pattern.mutability.is_some(), closure: self.1.clone() });
        }
        visit::visit_pat_ident(self, pattern);
    }

    fn visit_expr(&mut self, _: &Expr) {}
}

impl Closure {
    fn from_expression(value: &Expr, statement: &str) -> Option<Self> {
        let Expr::Closure(closure) = value else { return None };
        let (mut parsed_closure, mut parameters) =
            (Self { statement: statement.into(), referenced_names: BTreeSet::new() }, Vec::new());
        parsed_closure.visit_expr(&closure.body);
        closure.inputs.iter().for_each(|pattern| BindingCollector(&mut parameters, None).visit_pat(pattern));
        parameters.iter().for_each(|parameter| _ = parsed_closure.referenced_names.remove(&parameter.name));
        Some(parsed_closure)
    }
}

impl Visit<'_> for Closure {
    fn visit_expr_path(&mut self, expression: &syn::ExprPath) {
        self.referenced_names.extend(expression.path.get_ident().map(ToString::to_string));
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.referenced_names.extend(split_words(&call.tokens.to_string()).map(String::from));
    }
}

/// Finds the byte range of the name of a mutable static.
struct MutableStaticFinder(Option<Range<usize>>);

impl Visit<'_> for MutableStaticFinder {
    fn visit_item_static(&mut self, item: &syn::ItemStatic) {
        let text = item.span().source_text().unwrap_or_default();
        let is_cell = |word: &str| word.starts_with("Atomic") || ["Mutex", "RwLock", "OnceLock"].contains(&word);
        if matches!(item.mutability, syn::StaticMutability::Mut(_)) || split_words(&text).any(is_cell) {
            self.0 = Some(item.ident.span().byte_range());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_distinguishes_incomplete_from_invalid_entries() {
        let incomplete_entries =
            ["fn f() {", "let x = 1", "#[derive(Clone)]", "f(\"a", "r#\"a", "/* a", "1 +", "a.", "struct S"];
        for text in incomplete_entries {
            assert!(matches!(Entry::parse(text), Err(ParseError::Incomplete(_))), "{text}");
        }
        let (deep, long) = ("(".repeat(5000) + &")".repeat(5000), "1;".repeat(MAX_ENTRY_BYTES));
        for text in ["f(1]", "}", "let = 1;", "f(1 +)", "“a”", "static N: Mutex<u8> = f();", &deep, &long] {
            assert!(matches!(Entry::parse(text), Err(ParseError::Invalid(_))), "{text:.20}");
        }
    }

    #[test]
    fn extracted_items_and_statements_keep_their_offsets() {
        let Ok(entry) = Entry::parse("let (a, mut b) = é();\nfn é() {}\nlet a = |x| x; a(b)") else { panic!() };
        assert_eq!(entry.extract_source(true), format!("{:22}\nfn é() {{}}\n{:19}", "", ""));
        assert_eq!(entry.extract_source(false), format!("let (a, mut b) = é();\n{:10}\nlet a = |x| x; a(b)", ""));
        assert_eq!(&entry.text[entry.tail_expression.clone().unwrap()], "a(b)");
        let bindings = entry
            .bindings
            .iter()
            .map(|item| (&*item.name, item.is_mutable, item.closure.as_ref().map(|item| &*item.statement)));
        assert_eq!(Vec::from_iter(bindings), [("b", true, None), ("a", false, Some("let a = |x| x;"))]);
    }
}
