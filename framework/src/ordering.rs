//! The ordering of keys: by `Ord`, or by Spark's total order for floats.

use crate::specialization::downcast_leading;
use crate::{CompactString, Data};
use serde::{Deserialize, Serialize};
use std::any::Any;
use std::cmp::{Ordering, Reverse};
use std::hash::{Hash, Hasher};
use std::{fmt, marker::PhantomData};

/// A type that can be sorted and ranked. It is implemented for every record type that is `Ord`, for `f32` and `f64`,
/// and for `Option`s, [`Reverse`]s and tuples of up to three elements that contain floats. Floats sort as -∞, -0.0,
/// 0.0, ∞, NaN.
///
/// The marker type `By` only distinguishes these implementations. The compiler infers it.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let scores = sc.parallelize([(0.5, 'b'), (f64::NEG_INFINITY, 'z'), (0.5, 'a')]);
/// assert_eq!(scores.sorted().values().collect()?, ['z', 'a', 'b']);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no order, so it cannot be sorted or ranked",
    note = "derive PartialEq, Eq, PartialOrd and Ord for it, with `firesteel::Float` in place of each float; \
        or pass a key function to `sort_by`, `top_by` or `max_by`"
)]
pub trait Sortable<By>: Data {
    /// Compares `self` with `other`. This must be a total order.
    fn compare(&self, other: &Self) -> Ordering;

    /// Returns a sort key prefix, which avoids most calls of [`compare`](Self::compare). If `a.prefix() < b.prefix()`,
    /// then `a` must compare as less than `b`. Equal values must have equal prefixes.
    fn prefix(&self) -> u64;
}

/// The `By` marker of a [`Sortable`] type that implements `Ord`.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let sorted = sc.parallelize([2, 1]).sorted::<firesteel::ByOrd>();
/// assert_eq!(sorted.collect()?, [1, 2]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ByOrd;

/// The `By` marker of a [`Sortable`] type that is or contains a float.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let sorted = sc.parallelize([2.5, 1.5]).sorted::<firesteel::ByFloat>();
/// assert_eq!(sorted.collect()?, [1.5, 2.5]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ByFloat<Parts = ()>(PhantomData<Parts>);

#[diagnostic::do_not_recommend]
impl<T: Data + Ord> Sortable<ByOrd> for T {
    #[inline]
    fn compare(&self, other: &Self) -> Ordering {
        self.cmp(other)
    }

    /// Returns 0 for every value of a type that is not listed below. The type checks are resolved at compile time.
    #[inline]
    fn prefix(&self) -> u64 {
        #[inline]
        fn get_bytes_prefix(bytes: &[u8]) -> u64 {
            let padded = || std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0));
            u64::from_be_bytes(bytes.first_chunk().copied().unwrap_or_else(padded))
        }
        macro_rules! return_prefix_by_type {
            ($($($type:ty),+ => |$key:ident| $prefix:expr;)*) => {$($(
                if let Some($key) = downcast_leading::<$type>(self) {
                    return $prefix;
                } else if let Some(Reverse($key)) = (self as &dyn Any).downcast_ref::<Reverse<$type>>() {
                    return !$prefix;
                }
            )+)*};
        }
        return_prefix_by_type! {
            String, CompactString, Box<str> => |text| get_bytes_prefix(text.as_bytes());
            Vec<u8> => |bytes| get_bytes_prefix(bytes);
            u64 => |number| *number;
            u32, usize => |number| *number as u64;
            i32, i64 => |number| (i128::from(*number) - i128::from(i64::MIN)) as u64;
            Float => |number| number.to_ordered_bits();
        }
        0
    }
}

/// An `f64` that implements `Ord` and `Hash`, for use as a key or as a field of a type that derives those traits.
///
/// All NaNs are equal, and sort last. -0.0 and 0.0 are not equal, and sort in that order.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// use firesteel::Float;
///
/// let counts = sc.parallelize([0.0, f64::NAN, -0.0, -f64::NAN]).map(|x| Float(*x)).count_by_value()?;
/// assert_eq!(Vec::from_iter(counts), [(Float(-0.0), 1), (Float(0.0), 1), (Float(f64::NAN), 2)]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Serialize, Deserialize, Clone, Copy, Default, Debug)]
#[serde(transparent)]
pub struct Float(pub f64);

impl Float {
    #[inline]
    fn to_ordered_bits(self) -> u64 {
        match self.0.to_bits() {
            _ if self.0.is_nan() => u64::MAX,
            bits if self.0.is_sign_negative() => !bits,
            bits => bits | 1 << 63,
        }
    }
}

impl PartialEq for Float {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.to_ordered_bits() == other.to_ordered_bits()
    }
}

impl Eq for Float {}

impl PartialOrd for Float {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Float {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.to_ordered_bits().cmp(&other.to_ordered_bits())
    }
}

impl Hash for Float {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.to_ordered_bits().hash(state);
    }
}

impl fmt::Display for Float {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Implements [`Sortable`] for types that contain floats. Each entry gives the generics, the type, the `Parts` of its
/// `ByFloat`, the comparison and the prefix. A tuple has one entry for each possible position of its first float, so
/// that exactly one implementation applies.
macro_rules! impl_sortable_for_floats {
    ($([$($generics:tt)*] $type:ty, $parts:ty, |$a:ident, $b:ident| $compare:expr, $prefix:expr;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Sortable<ByFloat<$parts>> for $type {
            #[inline]
            fn compare(&self, other: &Self) -> Ordering {
                let ($a, $b) = (self, other);
                $compare
            }

            #[inline]
            fn prefix(&self) -> u64 {
                let $a = self;
                $prefix
            }
        }
    )*};
}

impl_sortable_for_floats! {
    [] f64, (), |a, b| Float(*a).cmp(&Float(*b)), Float(*a).to_ordered_bits();
    [] f32, (), |a, b| Float((*a).into()).cmp(&Float((*b).into())), Float((*a).into()).to_ordered_bits();
    [A: Sortable<ByFloat<X>>, X] Reverse<A>, X, |a, b| b.0.compare(&a.0), !a.0.prefix();
    [A: Sortable<ByFloat<X>>, X] Option<A>, X,
        |a, b| a.as_ref().zip(b.as_ref()).map_or(a.is_some().cmp(&b.is_some()), |(a, b)| a.compare(b)),
        a.as_ref().map_or(0, A::prefix);
    [A: Sortable<ByFloat<X>>, B: Sortable<Y>, X, Y] (A, B), (X, Y),
        |a, b| a.0.compare(&b.0).then_with(|| a.1.compare(&b.1)), a.0.prefix();
    [A: Data + Ord, B: Sortable<ByFloat<Y>>, Y] (A, B), (Y,),
        |a, b| a.0.cmp(&b.0).then_with(|| a.1.compare(&b.1)), a.0.prefix();
    [A: Sortable<ByFloat<X>>, B: Sortable<Y>, C: Sortable<Z>, X, Y, Z] (A, B, C), (X, Y, Z),
        |a, b| a.0.compare(&b.0).then_with(|| a.1.compare(&b.1)).then_with(|| a.2.compare(&b.2)), a.0.prefix();
    [A: Data + Ord, B: Sortable<ByFloat<Y>>, C: Sortable<Z>, Y, Z] (A, B, C), (Y, Z),
        |a, b| a.0.cmp(&b.0).then_with(|| a.1.compare(&b.1)).then_with(|| a.2.compare(&b.2)), a.0.prefix();
    [A: Data + Ord, B: Data + Ord, C: Sortable<ByFloat<Z>>, Z] (A, B, C), (Z,),
        |a, b| (&a.0, &a.1).cmp(&(&b.0, &b.1)).then_with(|| a.2.compare(&b.2)), a.0.prefix();
}

/// A comparator for `K`: the order of a [`Sortable`], or its reverse.
pub(crate) trait Comparator<K> {
    fn compare(a: &K, b: &K) -> Ordering;
    fn prefix(key: &K) -> u64;
}

pub(crate) struct SortableComparator<By, const DESCENDING: bool>(PhantomData<By>);

impl<K: Sortable<By>, By, const DESCENDING: bool> Comparator<K> for SortableComparator<By, DESCENDING> {
    #[inline]
    fn compare(a: &K, b: &K) -> Ordering {
        if DESCENDING { b.compare(a) } else { a.compare(b) }
    }

    #[inline]
    fn prefix(key: &K) -> u64 {
        if DESCENDING { !key.prefix() } else { key.prefix() }
    }
}

/// Orders pairs by their keys, with the comparator `D`.
pub(crate) struct KeyComparator<D>(PhantomData<D>);

impl<K, V, D: Comparator<K>> Comparator<(K, V)> for KeyComparator<D> {
    #[inline]
    fn compare(a: &(K, V), b: &(K, V)) -> Ordering {
        D::compare(&a.0, &b.0)
    }

    #[inline]
    fn prefix((key, _): &(K, V)) -> u64 {
        D::prefix(key)
    }
}
