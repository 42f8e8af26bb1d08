//! Escapes text that a spreadsheet would evaluate as a formula, by prefixing `'`. Text that already looks escaped gets
//! another prefix, so that escaping is reversible.

#[inline]
pub(super) fn needs_formula_escape(text: &str) -> bool {
    match text.trim_start_matches(['\'', '\t', '\r']).as_bytes() {
        [b'=', ..] => true,
        // Without an operator or a function call, such text is a number, a user handle or a dash.
        [b'+' | b'-' | b'@', rest @ ..] => rest.iter().any(|byte| b"(|!+-*/^&=".contains(byte)),
        _ => false,
    }
}

#[inline]
pub(super) fn unescape_formula(text: &str) -> &str {
    text.strip_prefix('\'').filter(|rest| needs_formula_escape(rest)).unwrap_or(text)
}
