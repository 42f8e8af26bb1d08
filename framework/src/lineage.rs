//! The types with which operations describe an RDD to the scheduler.

pub(crate) use firesteel_scheduler::lineage::{
    Dependency, InputCheck, NarrowDependency, PartitionLayout, Persistence, RddDescriptor, Shuffle,
    drop_without_recursion,
};

use crate::Error;
use bytes::Bytes;
use firesteel_executor::codec;
use serde::Serialize;
use std::{cell::Cell, fmt, panic::Location};

/// Encodes the input of each partition, for
/// [`PartitionContext::decode_split`](crate::pipeline::PartitionContext::decode_split).
pub(crate) fn encode_splits(
    call_site: CallSite,
    splits: impl IntoIterator<Item: Serialize>,
) -> Result<Vec<Bytes>, Error> {
    splits
        .into_iter()
        .map(|split| codec::encode(&split).map(Bytes::from).map_err(|error| call_site.invalid_argument(error)))
        .collect()
}

/// An operation, and the line of the app that called it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct CallSite {
    operation: &'static str,
    location: &'static Location<'static>,
}

thread_local! {
    static CALL_SITE_OVERRIDE: Cell<Option<CallSite>> = const { Cell::new(None) };
}

impl CallSite {
    #[track_caller]
    pub fn capture_caller(operation: &'static str) -> Self {
        CALL_SITE_OVERRIDE.get().unwrap_or(Self { operation, location: Location::caller() })
    }

    /// Runs `operation` with this call site as an override, so that the operations that it calls report the app's line
    /// instead of a line of this library.
    pub fn with_call_site<R>(self, operation: impl FnOnce() -> R) -> R {
        struct RestoreGuard(Option<CallSite>);

        impl Drop for RestoreGuard {
            fn drop(&mut self) {
                CALL_SITE_OVERRIDE.set(self.0);
            }
        }
        let _outer = RestoreGuard(CALL_SITE_OVERRIDE.replace(Some(self)));
        operation()
    }

    pub fn invalid_argument(self, reason: impl fmt::Display) -> Error {
        Error::Usage { step: self.to_string(), problem: reason.to_string() }
    }
}

impl From<CallSite> for firesteel_scheduler::CallSite {
    fn from(CallSite { operation, location }: CallSite) -> Self {
        Self { operation: operation.into(), file: location.file().into(), line: location.line() }
    }
}

impl fmt::Display for CallSite {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        firesteel_scheduler::CallSite::from(*self).fmt(formatter)
    }
}
