//! Specialization for common types inside generic code. Each type check is resolved at compile time.

use crate::CompactString;
use std::any::Any;

#[inline]
pub(crate) fn downcast_str(value: &impl Any) -> Option<&str> {
    let value = value as &dyn Any;
    let string = value.downcast_ref::<String>().map(String::as_str);
    string.or_else(|| value.downcast_ref::<CompactString>().map(CompactString::as_str))
}

/// Returns `value` if it is an `A`, or its first element if it is one of the listed pair types `(A, _)`. In both cases,
/// that `A` is the most significant part of the value's ordering.
#[inline]
pub(crate) fn downcast_leading<A: Any>(value: &impl Any) -> Option<&A> {
    let value = value as &dyn Any;
    macro_rules! return_first_of_pair {
        ($($second:ty),*) => {$(
            if let Some((first, _)) = value.downcast_ref::<(A, $second)>() {
                return Some(first);
            }
        )*};
    }
    return_first_of_pair!(u32, u64, i32, i64, usize, String, CompactString);
    value.downcast_ref()
}
