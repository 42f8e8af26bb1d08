//! Record batches. Within a task, each operator pushes up to [`MAX_BATCH_SIZE`] records at a time to the next one.

use firesteel_executor::codec::{self, Decoder};
use firesteel_executor::{CHUNK_BYTES, Fingerprint, Record, catch_cancellation, get_current_rdd_id, messages::Failure};
use prefetch_index::prefetch_index;
use std::cell::Cell;

/// The most records that a [`Batch`] may have. It is large enough to amortize a dynamic call, and small enough that a
/// batch stays in the CPU's L1 cache.
pub const MAX_BATCH_SIZE: usize = 256;

thread_local! {
    static LIMIT_HINT: Cell<usize> = const { Cell::new(0) };
}

/// Makes every operator of this task emit its first `record_count` records in batches of one, so that
/// `take(record_count)` computes no further records. 0 disables this.
pub(crate) fn set_limit_hint(record_count: usize) {
    LIMIT_HINT.set(record_count);
}

pub(crate) fn get_limit_hint() -> usize {
    LIMIT_HINT.get()
}

/// Returns a sink that forwards its first `remaining` records to `sink` in batches of one, and later batches unchanged.
pub(crate) fn split_leading_records<T>(mut remaining: usize, sink: Sink<T>) -> impl FnMut(Batch<T>) -> OperatorResult {
    move |mut batch| {
        while remaining > 0 && batch.len() > 1 {
            remaining -= 1;
            sink(batch.take_front(1, &mut Vec::new()))?;
        }
        remaining = remaining.saturating_sub(batch.len());
        sink(batch)
    }
}

/// Chooses how many records an operator buffers before it emits them: up to [`MAX_BATCH_SIZE`], and fewer if the
/// records are large.
pub(crate) struct BatchSizer<T> {
    pub batch_size: usize,
    limit_hint: usize,
    estimate_size: fn(&T) -> u64,
}

impl<T> BatchSizer<T> {
    /// If `T` can own heap memory, the first batch has one record, because the size of a record is not known yet.
    pub fn new() -> Self
    where
        T: Record,
    {
        let limit_hint = get_limit_hint();
        Self {
            batch_size: if std::mem::needs_drop::<T>() || limit_hint > 0 { 1 } else { MAX_BATCH_SIZE },
            limit_hint,
            estimate_size: T::estimate_heap_size,
        }
    }

    /// Sets the size of the next batch, using the last record of `batch` as a sample of the record size.
    #[inline]
    pub fn update_batch_size(&mut self, batch: &[T]) {
        if self.limit_hint > 1 {
            self.limit_hint = self.limit_hint.saturating_sub(batch.len());
        } else if !std::mem::needs_drop::<T>() {
            self.batch_size = MAX_BATCH_SIZE;
        } else if let Some(last_record) = batch.last() {
            let size_limit = CHUNK_BYTES / ((self.estimate_size)(last_record) as usize).max(1);
            self.batch_size = size_limit.clamp(1, MAX_BATCH_SIZE.min(4 * self.batch_size));
        }
    }
}

/// The reason why an operator stops before the end of its input.
#[derive(Debug)]
#[non_exhaustive]
pub enum Interrupt {
    /// The consumer needs no more records, as when `take` has reached its limit.
    LimitReached,
    /// The task has failed or has been cancelled.
    Failed(Box<Failure>),
}

impl Interrupt {
    /// Creates a failure that is not retried.
    pub fn fatal(cause: impl ToString) -> Self {
        Failure::Fatal(cause.to_string()).into()
    }

    /// Creates a failure that is not retried, and attributes it to the operator that is running.
    #[cold]
    pub fn invalid_argument(message: impl ToString) -> Self {
        Failure::InvalidArgument(get_current_rdd_id(), message.to_string()).into()
    }
}

impl From<Failure> for Interrupt {
    #[cold]
    fn from(failure: Failure) -> Self {
        Self::Failed(Box::new(failure))
    }
}

impl From<Box<Failure>> for Interrupt {
    fn from(failure: Box<Failure>) -> Self {
        Self::Failed(failure)
    }
}

impl From<codec::Error> for Interrupt {
    #[cold]
    fn from(error: codec::Error) -> Self {
        Failure::from(error).into()
    }
}

/// The result of an operator. Return every error of a sink or of an input unchanged, because it selects the recovery.
pub type OperatorResult<T = ()> = Result<T, Interrupt>;

/// Runs engine code, `work`, that a user's closure has called. If the task is cancelled, this returns an error instead
/// of unwinding through the closure.
#[inline]
pub(crate) fn run_for_closure<R>(work: impl FnOnce() -> OperatorResult<R>) -> OperatorResult<R> {
    catch_cancellation(work).unwrap_or_else(|| Err(Failure::TaskKilled.into()))
}

/// The consumer of an operator's output batches.
pub type Sink<'a, T> = &'a mut dyn FnMut(Batch<T>) -> OperatorResult;

/// At most [`MAX_BATCH_SIZE`] records.
pub enum Batch<'a, T> {
    /// Records that the producer still owns: a cached block, or a buffer that it reuses.
    Borrowed(&'a [T]),
    /// References to a subset of another batch's records, so that a filter copies none.
    Selected(&'a [&'a T]),
    /// Records that the consumer may move out of the vector.
    Owned(&'a mut Vec<T>),
}

impl<'a, T> Batch<'a, T> {
    /// Returns whether the batch has no records.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the number of records.
    pub fn len(&self) -> usize {
        match self {
            Self::Borrowed(records) => records.len(),
            Self::Selected(records) => records.len(),
            Self::Owned(records) => records.len(),
        }
    }

    /// Splits off the first `count` records. Owned records are moved to `scratch`, unless `count` covers the batch.
    #[inline]
    pub(crate) fn take_front<'b>(&'b mut self, count: usize, scratch: &'b mut Vec<T>) -> Batch<'b, T> {
        match self {
            Self::Borrowed(records) => {
                Batch::Borrowed(records.split_off(..count).expect("count is at most the batch length"))
            }
            Self::Selected(records) => {
                Batch::Selected(records.split_off(..count).expect("count is at most the batch length"))
            }
            Self::Owned(records) => {
                if count == records.len() {
                    return Batch::Owned(records);
                }
                scratch.clear();
                scratch.extend(records.drain(..count));
                Batch::Owned(scratch)
            }
        }
    }

    /// Iterates over the records.
    // One loop serves every variant, so that a closure has one call site, where the compiler inlines it.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &T> + Clone {
        let (contiguous, selected): (&[T], &[&T]) = match self {
            Self::Borrowed(records) => (records, &[]),
            Self::Owned(records) => (records, &[]),
            Self::Selected(records) => (&[], records),
        };
        (0..self.len()).map(move |index| {
            // The hardware prefetcher does not run far enough ahead when each record takes some work.
            if size_of::<T>() >= 48 {
                prefetch_index(contiguous, index + 24);
            }
            contiguous.get(index).unwrap_or_else(|| selected[index])
        })
    }
}

impl<T: Record> Batch<'_, T> {
    #[inline(never)]
    pub(crate) fn add_to_fingerprint(&self, fingerprint: &mut Fingerprint) {
        fingerprint.add_records(self.iter());
    }
}

impl<'a, T: Clone> Batch<'a, T> {
    /// Returns the records in a vector that the caller may drain. Borrowed records are cloned into `copies`.
    #[inline]
    pub fn into_owned(self, copies: &'a mut Vec<T>) -> &'a mut Vec<T> {
        if let Self::Owned(records) = self {
            return records;
        }
        copies.clear();
        self.append_to(copies);
        copies
    }

    /// Moves or clones the records to the end of `destination`.
    pub fn append_to(self, destination: &mut Vec<T>) {
        match self {
            Self::Owned(records) => destination.append(records),
            borrowed => destination.extend(borrowed.iter().cloned()),
        }
    }
}

/// Receives the output records of a closure. See [`Rdd::flat_map_into`](crate::Rdd::flat_map_into).
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let both = sc.parallelize([1, 5]).flat_map_into(|n, out| out.extend([*n, n + 1]));
/// assert_eq!(both.collect()?, [1, 2, 5, 6]);
/// # Ok::<(), firesteel::Error>(())
/// ```
pub struct Emitter<'a, T> {
    records: Vec<T>,
    sink: Sink<'a, T>,
    batch_sizer: BatchSizer<T>,
    /// The sink's error, deferred until the closure returns so that `push` does not return a `Result`.
    interrupt: Option<Interrupt>,
    is_accepting: bool,
}

impl<'a, T> Emitter<'a, T> {
    /// Adds a record to the output.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let twice = sc.parallelize([1, 2]).flat_map_into(|n, out| (0..2).for_each(|_| out.push(*n)));
    /// assert_eq!(twice.collect()?, [1, 1, 2, 2]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[inline]
    pub fn push(&mut self, record: T) {
        self.records.push(record);
        if self.records.len() == self.batch_sizer.batch_size {
            self.flush();
        }
    }

    /// Adds `records` to the output. Iteration stops once the consumer needs no more, so `records` may be infinite.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([5]).flat_map_into(|start, out| out.extend(*start..)).take(2)?, [5, 6]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[inline]
    pub fn extend(&mut self, records: impl IntoIterator<Item = T>) {
        let mut records = records.into_iter();
        if records
            .size_hint()
            .1
            .is_some_and(|upper_bound| upper_bound < self.batch_sizer.batch_size - self.records.len())
        {
            self.records.extend(records);
            return assert!(
                self.records.len() < self.batch_sizer.batch_size,
                "an iterator yielded more items than its size_hint"
            );
        }
        while self.is_accepting
            && let Some(record) = records.next()
        {
            self.push(record);
        }
    }

    #[inline(never)]
    fn flush(&mut self) {
        self.batch_sizer.update_batch_size(&self.records);
        if self.is_accepting && !self.records.is_empty() {
            self.interrupt = run_for_closure(|| (self.sink)(Batch::Owned(&mut self.records))).err();
            self.is_accepting = self.interrupt.is_none();
        }
        self.records.clear();
    }

    /// Emits the buffered records now, so that a failure on one of them is reported with the current input position.
    pub(crate) fn flush_records(&mut self) -> OperatorResult {
        self.flush();
        self.take_interrupt()
    }

    /// Returns and clears the interrupt that the sink has returned, if there is one.
    #[inline]
    pub(crate) fn take_interrupt(&mut self) -> OperatorResult {
        if self.interrupt.is_none() { Ok(()) } else { self.interrupt.take().map_or(Ok(()), Err) }
    }

    /// Calls `produce` with a new emitter, and sends all records that it emits to `sink`.
    pub(crate) fn run_with_emitter(
        sink: Sink<'a, T>,
        produce: impl FnOnce(&mut Self) -> OperatorResult,
    ) -> OperatorResult
    where
        T: Record,
    {
        let mut out =
            Self { records: Vec::new(), sink, batch_sizer: BatchSizer::new(), interrupt: None, is_accepting: true };
        let result = produce(&mut out);
        // Records from before an error are still emitted, because they may be enough to reach the consumer's limit.
        out.flush();
        out.take_interrupt().and(result)
    }
}

/// Sends `records` to `sink` in owned batches.
pub fn emit_owned<T: Record>(records: impl IntoIterator<Item = T>, sink: Sink<T>) -> OperatorResult {
    let (mut records, mut batch, mut batch_sizer) = (records.into_iter(), Vec::new(), BatchSizer::new());
    loop {
        batch.extend(records.by_ref().take(batch_sizer.batch_size));
        let is_last_batch = batch.len() < batch_sizer.batch_size;
        batch_sizer.update_batch_size(&batch);
        sink(Batch::Owned(&mut batch))?;
        if is_last_batch {
            return Ok(());
        }
        batch.clear();
    }
}

/// Sends references to the `records` that satisfy `predicate` to `sink`. `records` must fit in one batch.
#[inline]
pub(crate) fn emit_selected<'a, T: 'a>(
    records: impl Iterator<Item = &'a T> + Clone,
    mut predicate: impl FnMut(&T) -> bool,
    sink: Sink<T>,
) -> OperatorResult {
    let Some(first) = records.clone().next() else { return Ok(()) };
    let (mut selected, mut selected_count) = ([first; MAX_BATCH_SIZE], 0);
    // Storing every record and counting only the matches avoids a branch that could be mispredicted.
    for record in records {
        selected[selected_count] = record;
        selected_count += usize::from(predicate(record));
    }
    sink(Batch::Selected(&selected[..selected_count]))
}

/// Returns a sink that converts each record by value with `convert`, and sends the results to `sink`.
pub(crate) fn map_owned<T: Clone, U>(
    convert: impl Fn(T) -> U,
    sink: Sink<U>,
) -> impl FnMut(Batch<T>) -> OperatorResult {
    let mut converted = Vec::new();
    move |batch| {
        converted.extend(batch.into_owned(&mut Vec::new()).drain(..).map(|record| convert(record)));
        let result = sink(Batch::Owned(&mut converted));
        converted.clear();
        result
    }
}

/// Decodes `streams` and sends their records to `sink`. Batches of large records are shorter.
pub(crate) fn decode_into<T: Record>(
    streams: impl IntoIterator<Item = Result<bytes::Bytes, Failure>>,
    sink: Sink<T>,
) -> OperatorResult {
    let (mut batch, mut remaining_bytes) = (Vec::new(), CHUNK_BYTES);
    for stream in streams {
        let stream = stream?;
        let mut decoder = Decoder::new(&stream);
        while !decoder.is_empty() {
            let (unread_before, unread_at_limit) =
                (decoder.remaining_bytes(), decoder.remaining_bytes().saturating_sub(remaining_bytes));
            T::decode_primitives(&mut decoder, &mut batch, MAX_BATCH_SIZE);
            while batch.len() < MAX_BATCH_SIZE && decoder.remaining_bytes() > unread_at_limit {
                batch.push(T::decode(&mut decoder)?);
            }
            remaining_bytes = remaining_bytes.saturating_sub(unread_before - decoder.remaining_bytes());
            if batch.len() == MAX_BATCH_SIZE || remaining_bytes == 0 {
                sink(Batch::Owned(&mut batch))?;
                batch.clear();
                remaining_bytes = CHUNK_BYTES;
            }
        }
    }
    sink(Batch::Owned(&mut batch))
}

/// An emitter that sends borrowed batches and then overwrites their records in place, to reuse their heap buffers.
pub(crate) struct ReusingEmitter<'a, T> {
    records: Vec<T>,
    record_count: usize,
    batch_sizer: BatchSizer<T>,
    sink: Sink<'a, T>,
}

impl<'a, T: Record> ReusingEmitter<'a, T> {
    pub fn new(sink: Sink<'a, T>) -> Self {
        Self { records: Vec::new(), record_count: 0, batch_sizer: BatchSizer::new(), sink }
    }

    /// Adds a record: by calling `overwrite` on a record of an earlier batch if there is one, and otherwise `create`.
    #[inline]
    pub fn push(&mut self, overwrite: impl FnOnce(&mut T), create: impl FnOnce() -> T) -> OperatorResult {
        match self.records.get_mut(self.record_count) {
            Some(existing) => overwrite(existing),
            None => self.records.push(create()),
        }
        self.advance()
    }

    /// Adds a `record` that is already constructed.
    #[inline]
    pub fn push_owned(&mut self, record: T) -> OperatorResult {
        match self.records.get_mut(self.record_count) {
            Some(existing) => *existing = record,
            None => self.records.push(record),
        }
        self.advance()
    }

    #[inline]
    fn advance(&mut self) -> OperatorResult {
        self.record_count += 1;
        if self.record_count == self.batch_sizer.batch_size { self.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> OperatorResult {
        let record_count = std::mem::take(&mut self.record_count);
        self.batch_sizer.update_batch_size(&self.records[..record_count]);
        (self.sink)(Batch::Borrowed(&self.records[..record_count]))
    }
}
