//! Serializes functions as offsets, and closures as their captured values.
//!
//! The safety argument has three parts:
//!
//! 1. Bytes that contain a [`FunctionOffset`] come only from this process, or from a peer that has authenticated
//!    with the app's secret and has loaded the engine from a file with the same SHA-256. An offset into that
//!    [`LoadedObject`] identifies the same function in both processes, and so does an offset into a [`shared_library`]
//!    with the same hash. A function outside those objects is rejected. The types that contain an offset or a closure
//!    are private to the crate, so no record can be decoded as one.
//! 2. Cloning a closure clones each capture in place, so [`Captured::clone`] observes the capture's address. A
//!    closure is serialized only if those handles cover all of its bytes. Writing an equal handle at each offset
//!    then produces an equal closure.
//! 3. A zero-sized capture, such as another closure, has no handle and cannot be observed. It has no bytes to restore,
//!    and its type is inhabited, because the sender held a value. But its `Clone` and `Drop` may maintain a count, so
//!    the receiver never owns the closure that it assembles: it treats that as a borrow of the sender's closure, clones
//!    it, and then drops only the handles. Every zero-sized value that is dropped was thus created by its own `Clone`.
//!
//! One assumption cannot be checked, and [`Ship`] documents it: a zero-sized capture must not be a token that proves
//! something about its process, such as that a library is initialized or that the CPU has a feature.

use super::shared_library;
use crate::{Data, Ship};
use bytes::Bytes;
use firesteel_executor::{LoadedObject, codec};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use std::any::Any;
use std::cell::RefCell;
use std::marker::PhantomData;
use std::mem::{MaybeUninit, transmute};
use std::{fmt, ops::Deref, sync::Arc};

/// A function of type `F`, as an offset into one of the shell's libraries or into the object that contains the engine.
#[derive(Serialize, Deserialize, Clone, Copy)]
pub(super) struct FunctionOffset<F>(Option<shared_library::LibraryId>, usize, #[serde(skip)] PhantomData<F>);

pub(crate) type DeserializeFn = fn(&[u8]) -> Result<Box<dyn Any + Send + Sync>, codec::Error>;
type RestoreFn = unsafe fn(*mut u8, &[u8]) -> Result<RestoredCapture, codec::Error>;

impl<F> FunctionOffset<F> {
    fn from_address(function: *const ()) -> Result<Self, codec::Error> {
        let address = function.expose_provenance();
        if let Some(offset) = LoadedObject::get_current().find_offset(address) {
            return Ok(Self(None, offset, PhantomData));
        }
        let (library_id, offset) = shared_library::find_function_offset(address).ok_or_else(|| {
            codec::Error::new(
                "the function is outside the executable or library that contains firesteel, so executors cannot locate \
                 it; link firesteel statically into the crate that defines the function",
            )
        })?;
        Ok(Self(Some(library_id), offset, PhantomData))
    }

    fn resolve_address(&self) -> Result<*const (), codec::Error> {
        let Self(library_id, offset, _) = *self;
        let address = match library_id {
            Some(library_id) => shared_library::get_or_load_library(library_id)?.find_address(offset),
            None => LoadedObject::get_current().find_address(offset),
        };
        let create_error =
            || codec::Error::new(format!("the function offset {offset:#x} is outside the program's code"));
        address.map(std::ptr::with_exposed_provenance).ok_or_else(create_error)
    }
}

impl FunctionOffset<DeserializeFn> {
    pub fn from_function(function: DeserializeFn) -> Result<Self, codec::Error> {
        Self::from_address(function as *const ())
    }

    pub fn resolve_function(&self) -> Result<DeserializeFn, codec::Error> {
        // SAFETY: by (1), this is the address of the function that was passed to `from_function`.
        Ok(unsafe { transmute::<*const (), DeserializeFn>(self.resolve_address()?) })
    }
}

/// A variable that [`capture!`](crate::capture) has captured. The closure reads it through `Deref`.
// The unusual size and alignment let `Closure::new` detect captures of other types at compile time.
#[repr(C, align(64))]
pub struct Captured<T>(Arc<T>, [MaybeUninit<u8>; 128]);

const HANDLE_BYTES: usize = size_of::<Captured<()>>();

struct CaptureSlot {
    address: usize,
    restore_capture: RestoreFn,
    encode: Box<dyn FnOnce() -> Result<Vec<u8>, codec::Error>>,
}

thread_local! {
    /// The handles that have been cloned so far, while a closure is cloned for serialization.
    static CAPTURE_SLOTS: RefCell<Option<Vec<CaptureSlot>>> = const { RefCell::new(None) };
}

impl<T> Captured<T> {
    /// Wraps a value. [`capture!`](crate::capture) calls this.
    ///
    /// ```
    /// assert_eq!(*firesteel::Captured::new(7), 7);
    /// ```
    pub fn new(value: T) -> Self {
        Self::from_arc(Arc::new(value))
    }

    fn from_arc(value: Arc<T>) -> Self {
        Self(value, [MaybeUninit::uninit(); _])
    }
}

impl<T: Data> Clone for Captured<T> {
    fn clone(&self) -> Self {
        CAPTURE_SLOTS.with_borrow_mut(|recorded_slots| {
            if let Some(slots) = recorded_slots {
                let value = self.0.clone();
                slots.push(CaptureSlot {
                    address: std::ptr::from_ref(self).addr(),
                    restore_capture: restore_capture::<T>,
                    encode: Box::new(move || codec::encode(&*value)),
                });
            }
        });
        Self::from_arc(self.0.clone())
    }
}

/// Owns a handle that has been written into a closure's memory.
struct RestoredCapture {
    slot: *mut u8,
    drop_handle: unsafe fn(*mut u8),
}

impl Drop for RestoredCapture {
    fn drop(&mut self) {
        // SAFETY: `restore_capture` wrote a handle of the matching type to `slot`, which its caller keeps valid.
        unsafe { (self.drop_handle)(self.slot) }
    }
}

/// # Safety
/// `slot` must be aligned, and valid for a `Captured<T>` until the result is dropped. Nothing else may drop the handle.
unsafe fn restore_capture<T: Data>(slot: *mut u8, bytes: &[u8]) -> Result<RestoredCapture, codec::Error> {
    let handle = Captured::new(codec::decode::<T>(bytes)?);
    // SAFETY: the caller guarantees that `slot` is valid and aligned.
    unsafe { slot.cast::<Captured<T>>().write(handle) };
    // SAFETY: `RestoredCapture` calls this function once, with `slot`.
    Ok(RestoredCapture { slot, drop_handle: |slot| unsafe { slot.cast::<Captured<T>>().drop_in_place() } })
}

impl<T> Deref for Captured<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: fmt::Display> fmt::Display for Captured<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl<T: fmt::Debug> fmt::Debug for Captured<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A closure that serializes as its captures.
pub(crate) struct Closure<F>(pub F);

impl<F: Ship> Closure<F> {
    pub fn new(closure: F) -> Self {
        const {
            assert!(
                size_of::<F>() == 0
                    || align_of::<F>() == align_of::<Captured<()>>() && size_of::<F>().is_multiple_of(HANDLE_BYTES),
                "this closure uses a variable from outside, which cannot reach the executors as it is; \
                 name each such variable: firesteel::capture!([a, b] move |record| ...)"
            );
        }
        Self(closure)
    }
}

impl<F: Ship> Serialize for Closure<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        CAPTURE_SLOTS.set(Some(Vec::new()));
        drop(self.0.clone());
        write_captures(std::ptr::from_ref(&self.0).addr(), size_of::<F>(), serializer)
    }
}

impl<'de, F: Ship> Deserialize<'de> for Closure<F> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut storage = MaybeUninit::<F>::uninit();
        let borrowed = storage.as_mut_ptr();
        // SAFETY: by (1), the bytes were written for an `F`; by (2), its handles are all of its bytes; and by (3), it may
        // be cloned. `storage` outlives the captures, and does not drop its content.
        unsafe {
            let _captures = read_captures(borrowed.cast(), size_of::<F>(), deserializer)?;
            Ok(Self((*borrowed).clone()))
        }
    }
}

// The next two functions are not generic over the closure type, so an app compiles them once, not once per closure.

/// Serializes the handles in `CAPTURE_SLOTS`. Fails unless they cover the `size` bytes of the closure at
/// `start_address`.
fn write_captures<S: Serializer>(start_address: usize, size: usize, serializer: S) -> Result<S::Ok, S::Error> {
    let mut slots = CAPTURE_SLOTS.take().unwrap_or_default();
    slots.sort_by_key(|slot| slot.address);
    let expected_addresses = (start_address..start_address + size).step_by(HANDLE_BYTES);
    if !size.is_multiple_of(HANDLE_BYTES) || !expected_addresses.eq(slots.iter().map(|slot| slot.address)) {
        return Err(ser::Error::custom(
            "the closure uses a variable that cannot reach the executors; name it in capture!([...])",
        ));
    }
    let encode = |slot: CaptureSlot| {
        let function_offset = FunctionOffset::<RestoreFn>::from_address(slot.restore_capture as *const ())?;
        Ok((function_offset, Bytes::from((slot.encode)()?)))
    };
    let captures: Result<Vec<_>, codec::Error> = slots.into_iter().map(encode).collect();
    captures.map_err(ser::Error::custom)?.serialize(serializer)
}

/// # Safety
/// `closure` must be valid and aligned for writing a closure of the type that was serialized, which has `size` bytes,
/// until the result is dropped.
unsafe fn read_captures<'de, D: Deserializer<'de>>(
    closure: *mut u8,
    size: usize,
    deserializer: D,
) -> Result<Vec<RestoredCapture>, D::Error> {
    let captures = Vec::<(FunctionOffset<RestoreFn>, Bytes)>::deserialize(deserializer)?;
    assert_eq!(captures.len() * HANDLE_BYTES, size, "a closure is decoded as the type that was sent");
    let mut restored_captures = Vec::new();
    for (index, (function_offset, bytes)) in captures.iter().enumerate() {
        // SAFETY: by (1) and (2), `function_offset` is `restore_capture` for the type of the handle at this offset.
        unsafe {
            let restore =
                transmute::<*const (), RestoreFn>(function_offset.resolve_address().map_err(de::Error::custom)?);
            restored_captures.push(restore(closure.add(index * HANDLE_BYTES), bytes).map_err(de::Error::custom)?);
        }
    }
    Ok(restored_captures)
}

/// A zero-sized function and the state that it is called with. It serializes as `state` alone. `T` is the record type
/// that the function computes, if it computes one.
pub(crate) struct StatefulFunction<S, F, T> {
    pub state: S,
    pub function: F,
    output: PhantomData<fn() -> T>,
}

impl<S, F: Copy, T> StatefulFunction<S, F, T> {
    #[inline(always)]
    pub fn new(state: S, function: F) -> Self {
        const { assert!(size_of::<F>() == 0, "the function must not capture a value; pass the value as its state") };
        Self { state, function, output: PhantomData }
    }
}

impl<S: Serialize, F, T> Serialize for StatefulFunction<S, F, T> {
    #[inline(always)]
    fn serialize<W: Serializer>(&self, serializer: W) -> Result<W::Ok, W::Error> {
        self.state.serialize(serializer)
    }
}

impl<'de, S: Deserialize<'de>, F: Ship + Copy, T> Deserialize<'de> for StatefulFunction<S, F, T> {
    #[inline(always)]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // SAFETY: `new` asserts that `F` has no bytes, and by (1) the sender held an `F`. This is a copy of that value.
        Ok(Self::new(S::deserialize(deserializer)?, unsafe { std::mem::zeroed() }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::{AtomicIsize, Ordering};

    fn round_trip_closure<F: Ship>(closure: F) -> Result<F, codec::Error> {
        Ok(codec::decode::<Closure<F>>(&codec::encode(&Closure::new(closure))?)?.0)
    }

    #[test]
    fn captures_of_different_types_round_trip() {
        let (weights, name, flag) = (vec![1, 2, 3], "four", true);
        let closure = crate::capture!([weights, name, flag] move |n: usize| (weights[n], name.len(), *flag));
        assert_eq!(round_trip_closure(closure).unwrap()(1), (2, 4, true));
    }

    #[test]
    fn zero_sized_capture_is_dropped_once_for_each_clone() {
        static LIVE_COUNT: AtomicIsize = AtomicIsize::new(0);
        struct Counted;

        impl Counted {
            fn new() -> Self {
                LIVE_COUNT.fetch_add(1, Ordering::SeqCst);
                Self
            }
        }

        impl Clone for Counted {
            fn clone(&self) -> Self {
                Self::new()
            }
        }

        impl Drop for Counted {
            fn drop(&mut self) {
                LIVE_COUNT.fetch_sub(1, Ordering::SeqCst);
            }
        }

        let counted = Counted::new();
        let without_handle = round_trip_closure(move || size_of_val(&counted)).unwrap();
        let counted = Counted::new();
        let name = "four";
        let with_handle =
            round_trip_closure(crate::capture!([name] move || size_of_val(&counted) + name.len())).unwrap();
        assert_eq!((without_handle(), with_handle(), LIVE_COUNT.load(Ordering::SeqCst)), (0, 4, 2));
        drop((without_handle, with_handle));
        assert_eq!(LIVE_COUNT.load(Ordering::SeqCst), 0);
    }

    #[test]
    fn restored_capture_has_one_owner() {
        let value = 7;
        let get_owner_count = crate::capture!([value] move || Arc::strong_count(&std::hint::black_box(&value).0));
        assert_eq!(round_trip_closure(get_owner_count).unwrap()(), 1);
    }

    #[test]
    fn address_or_offset_outside_the_code_is_rejected() {
        static DATA: AtomicIsize = AtomicIsize::new(0);
        let heap_value = Box::new(0);
        for address in [(&raw const DATA).cast(), (&raw const *heap_value).cast()] {
            let error = FunctionOffset::<DeserializeFn>::from_address(address).err().unwrap();
            assert!(error.to_string().contains("outside the executable"), "{error}");
        }
        let error = FunctionOffset::<DeserializeFn>(None, usize::MAX, PhantomData).resolve_function().unwrap_err();
        assert!(error.to_string().contains("outside the program's code"), "{error}");
    }

    #[test]
    fn capture_with_handle_layout_fails_to_serialize() {
        #[derive(Clone)]
        #[repr(align(64))]
        struct FakeHandle([u8; HANDLE_BYTES]);

        let fake_handle = FakeHandle([7; _]);
        let error = round_trip_closure(move || std::hint::black_box(&fake_handle).0[0]).err().unwrap();
        assert!(error.to_string().contains("capture!"), "{error}");
    }
}
