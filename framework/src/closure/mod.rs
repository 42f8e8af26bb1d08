//! Serializes functions and captured values for another process that runs the same binary.

mod broadcast_scope;
#[expect(unsafe_code, reason = "converts offsets to function pointers, and bytes to closures")]
mod function_offset;
mod serialized_operator;
#[expect(unsafe_code, reason = "loads shared libraries")]
mod shared_library;

pub(crate) use broadcast_scope::{add_to_scope, find_in_scope};
pub use function_offset::Captured;
pub(crate) use function_offset::{Closure, StatefulFunction};
pub(crate) use serialized_operator::{deserialize_operator, serialize_operator};
pub use shared_library::Library;

/// A closure or function that can be sent to executors.
///
/// It must capture nothing but [`Broadcast`](crate::Broadcast)s and the values named in [`capture!`](crate::capture).
/// Any other capture fails the build:
///
/// ```compile_fail,E0080
/// let limit = std::env::args().count();
/// firesteel::Context::local(1).parallelize(0..9).filter(move |n| *n < limit).count();
/// ```
///
/// The build also fails if the closure has other, valid captures:
///
/// ```compile_fail,E0080
/// let (low, high) = (1, std::env::args().count());
/// let in_range = firesteel::capture!([low] move |n: &usize| (*low..high).contains(n));
/// firesteel::Context::local(1).parallelize(0..9).filter(in_range).count();
/// ```
///
/// A zero-sized value is the exception: the build cannot detect it, and each executor gets a clone. Do not capture one
/// that proves something about its process, such as a token for a CPU feature. Create it inside the closure.
pub trait Ship: Clone + Send + Sync + 'static {}

impl<F: Clone + Send + Sync + 'static> Ship for F {}

/// Lets a closure use variables from outside: `capture!([a, b] move |record| ...)`.
///
/// Each named variable is copied with its current value, and is sent with the closure. Inside the closure it is a
/// read-only [`Captured`] that dereferences to the value, so a number is written `*limit`. For a large value that
/// several stages use, prefer [`Context::broadcast`](crate::Context::broadcast).
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// use firesteel::capture;
///
/// let (prefix, limit) = ("n", 3);
/// let small = sc.parallelize(1..=5).filter(capture!([limit] move |n| *n < *limit));
/// assert_eq!(small.map(capture!([prefix] move |n| format!("{prefix}{n}"))).collect()?, ["n1", "n2"]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[macro_export]
macro_rules! capture {
    ([$($name:ident),+ $(,)?] $closure:expr) => {{
        $(let $name = $crate::Captured::new($name.to_owned());)+
        $closure
    }};
}
