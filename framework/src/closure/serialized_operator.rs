//! Converts operators to and from the form in which the scheduler handles them, which has no record types.

use super::broadcast_scope::with_broadcast_scope;
use super::function_offset::{DeserializeFn, FunctionOffset};
use firesteel_executor::codec::{self, Encoder};
use firesteel_scheduler::{BroadcastBlock, SerializedOperator};
use serde::Serialize;
use std::any::Any;
use std::sync::Arc;

/// Serializes `state`, and the function `deserializer` that builds the operator from its encoding.
pub(crate) fn serialize_operator(
    state: &impl Serialize,
    deserializer: DeserializeFn,
) -> Result<SerializedOperator, codec::Error> {
    serialize_with(deserializer, &|encoder| encoder.push(state))
}

fn serialize_with(
    deserializer: DeserializeFn,
    write: &dyn Fn(&mut Encoder) -> Result<(), codec::Error>,
) -> Result<SerializedOperator, codec::Error> {
    let mut state = Encoder::default();
    let (deserializer, broadcasts) = with_broadcast_scope(Vec::new(), || {
        write(&mut state)?;
        codec::encode(&FunctionOffset::<DeserializeFn>::from_function(deserializer)?)
    });
    Ok(SerializedOperator { deserializer: deserializer?.into(), state: state.into_bytes().into(), broadcasts })
}

/// Builds `operator`, which [`serialize_operator`] returned. `broadcasts` must include those that its state refers to.
pub(crate) fn deserialize_operator(
    operator: &SerializedOperator,
    broadcasts: &[Arc<BroadcastBlock>],
) -> Result<Box<dyn Any + Send + Sync>, codec::Error> {
    let deserializer = codec::decode::<FunctionOffset<DeserializeFn>>(&operator.deserializer)?;
    with_broadcast_scope(broadcasts.to_vec(), || deserializer.resolve_function()?(&operator.state)).0
}
