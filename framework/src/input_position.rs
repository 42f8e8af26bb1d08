//! Tracks the part of an input file that a task is processing, for the error message of a closure that fails on a
//! record.

use std::cell::RefCell;

thread_local! {
    static POSITION_FORMATTER: RefCell<Option<Box<dyn Fn() -> String>>> = const { RefCell::new(None) };
}

/// Sets the function that describes the records that this thread's source emits from now on. `describe` is called only
/// after a failure.
pub(crate) fn set_formatter(describe: impl Fn() -> String + 'static) {
    POSITION_FORMATTER.set(Some(Box::new(describe)));
}

pub(crate) fn clear_formatter() {
    POSITION_FORMATTER.set(None);
}

pub(crate) fn take_description() -> Option<String> {
    POSITION_FORMATTER.take().map(|describe| describe())
}
