//! The source location that error messages and the status page show for an operation.

use firesteel_protocol::activity::Step;
use std::{borrow::Cow, fmt};

/// An operation, and the line of the app that called it. The app need not be written in Rust, so the strings may be
/// owned.
#[derive(Clone, PartialEq, Eq, Debug)]
pub struct CallSite {
    /// The name of the operation, such as `reduce_by_key`.
    pub operation: Cow<'static, str>,
    /// The source file of the call.
    pub file: Cow<'static, str>,
    /// The line number of the call, from 1.
    pub line: u32,
}

impl CallSite {
    pub(crate) fn to_operator_info(&self) -> Step {
        Step { operation: self.operation.to_string(), line: format!("{}:{}", self.file, self.line), cache: None }
    }
}

impl fmt::Display for CallSite {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} at {}:{}", self.operation, self.file, self.line)
    }
}
