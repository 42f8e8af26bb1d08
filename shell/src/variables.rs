//! The values that outlive their entries.

use crate::{Outcome, Slot};
use std::any::{Any, TypeId};
use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::marker::PhantomData;

/// The shell's variables. Each value's type is checked before the value is taken.
#[derive(Default)]
pub struct Variables(BTreeMap<Slot, Box<dyn Any>>);

impl Variables {
    /// Stores a value.
    pub fn put<T: Any>(&mut self, slot: Slot, value: T) {
        self.put_any(slot, Box::new(value));
    }

    /// Fails unless `slot` holds a `T`. An entry checks all of its variables before it takes any, so none is lost.
    pub fn check_type<T: Any>(&self, slot: Slot, _: PhantomData<T>, variable_name: &str) -> Outcome {
        self.check_type_id(slot, TypeId::of::<T>(), variable_name)
    }

    /// Takes a value out, for as long as an entry runs.
    pub fn take<T: Any>(&mut self, slot: Slot, _: PhantomData<T>) -> T {
        *self.take_any(slot).downcast().expect("a variable keeps its type")
    }

    // These three are not generic, so that no entry has to compile a map.

    #[inline(never)]
    fn check_type_id(&self, slot: Slot, expected: TypeId, variable_name: &str) -> Outcome {
        if self.0.get(&slot).is_some_and(|value| (**value).type_id() == expected) {
            return Ok(());
        }
        Err(format!("`{variable_name}` has another type than this entry infers; define it again inside a struct"))
    }

    #[inline(never)]
    fn put_any(&mut self, slot: Slot, value: Box<dyn Any>) {
        self.0.insert(slot, value);
    }

    #[inline(never)]
    fn take_any(&mut self, slot: Slot) -> Box<dyn Any> {
        self.0.remove(&slot).expect("the shell asks only for slots that are filled")
    }

    pub(crate) fn slots(&self) -> BTreeSet<Slot> {
        self.0.keys().copied().collect()
    }

    pub(crate) fn retain(&mut self, slots: &BTreeSet<Slot>) {
        self.0.retain(|slot, _| slots.contains(slot));
    }
}

/// A type, under a number by which the shell finds it in the compiler's listing of an entry.
pub struct TypeOf<const SLOT: Slot, T: ?Sized>(PhantomData<T>);

/// Puts a value's type into that listing, which spells it as source code may.
#[inline(never)]
pub fn type_of<const SLOT: Slot, T: ?Sized>(_: &T) -> TypeOf<SLOT, T> {
    TypeOf(PhantomData)
}

/// Has the compiler infer the type that `_statements` return, without running them.
pub fn infer_type<T>(_statements: impl FnOnce() -> Result<T, Box<dyn Error>>) -> PhantomData<T> {
    PhantomData
}

/// Stands for an earlier variable inside the closure of [`infer_type`].
pub fn make_placeholder<T>(_: PhantomData<T>) -> T {
    unreachable!("`infer_type` never calls its closure")
}

/// `(&Copyable(&value)).copy()` clones the value if its type allows. A failed entry restores moved variables from these clones.
pub struct Copyable<'a, T>(pub &'a T);

/// Method lookup tries this first.
pub trait CopyIfAble<T> {
    /// Returns a clone of the value.
    fn copy(&self) -> Option<T>;
}

impl<T: Clone> CopyIfAble<T> for Copyable<'_, T> {
    fn copy(&self) -> Option<T> {
        Some(self.0.clone())
    }
}

/// Method lookup falls back on this trait if the value is not `Clone`.
pub trait NoCopy<T> {
    /// Returns `None`.
    fn copy(&self) -> Option<T> {
        None
    }
}

impl<T> NoCopy<T> for &Copyable<'_, T> {}
