//! The chunk of an app's stdin that is in transit from its submitter to its driver's agent.

use bytes::Bytes;
use firesteel_protocol::api::StdinPosition;

/// The state of one app's stdin relay.
#[derive(Default)]
pub struct StdinRelay {
    /// The chunk of the submitter's pending request, with the position of its first byte.
    pub chunk: Option<(StdinPosition, Bytes)>,
    /// The length of the whole input, once the submitter has reached its end.
    pub total_bytes: Option<u64>,
    /// The highest position that an agent has requested. The agent has written all earlier bytes to the driver.
    pub acknowledged: Option<StdinPosition>,
}

impl StdinRelay {
    /// Returns the acknowledged offset of `attempt`, if its agent has made a request since the master started.
    pub fn get_acknowledged_offset(&self, attempt: usize) -> Option<u64> {
        self.acknowledged.filter(|position| position.attempt == attempt).map(|position| position.offset)
    }

    pub fn get_bytes_at(&self, requested: StdinPosition) -> Option<Bytes> {
        let (start, bytes) = self.chunk.as_ref().filter(|(start, _)| start.attempt == requested.attempt)?;
        let skipped_bytes = requested.offset.checked_sub(start.offset).filter(|count| *count < bytes.len() as u64)?;
        Some(bytes.slice(skipped_bytes as usize..))
    }
}
