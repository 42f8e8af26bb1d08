//! Pregel on RDDs. Vertices send each other messages in supersteps, until all have voted to halt.
//!
//! Vertices, edges and messages share one partitioner, so a superstep shuffles only its combined messages.
//!
//! ```
//! # let sc = firesteel::Context::local(2);
//! use firesteel::pregel::{Graph, Vote};
//!
//! // Each vertex computes the greatest id from which it is reachable.
//! let vertices = sc.parallelize(1..=3).map(|id| (*id, *id));
//! let mut graph = Graph::new(&vertices, &sc.parallelize([(3, (1, ())), (1, (2, ()))]));
//! graph.run(
//!     |greatest, edges, out| out.extend(edges.iter().map(|(target, ())| (*target, *greatest))),
//!     |a, b| *a.max(b),
//!     |greatest, heard| match heard {
//!         Some(heard) if heard > greatest => {
//!             *greatest = *heard;
//!             Vote::Continue
//!         }
//!         _ => Vote::Halt,
//!     },
//! )?;
//! assert_eq!(graph.vertices().values().collect()?, [3, 3, 3]);
//! # Ok::<(), firesteel::Error>(())
//! ```

use crate::rdd::with_operation_name;
use crate::{Data, Emitter, Key, Rdd, Result, Ship};

/// Whether a vertex takes part in the next superstep.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// use firesteel::pregel::{Graph, Vote};
///
/// let mut graph = Graph::new(&sc.parallelize([(1, 0)]), &sc.parallelize([(1, (1, ()))]));
/// let count_to_three = |value: &mut i32, _: Option<&()>| {
///     *value += 1;
///     if *value < 3 { Vote::Continue } else { Vote::Halt }
/// };
/// graph.run(|_, _, _| {}, |_, _| (), count_to_three)?;
/// assert_eq!(graph.vertices().collect()?, [(1, 3)]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Vote {
    /// The vertex stays active: in the next superstep it sends messages and is updated.
    Continue,
    /// The vertex becomes inactive: it sends no messages, and is not updated until it receives one.
    Halt,
}

/// A directed graph with vertex ids of type `I`, vertex values of type `V` and edge values of type `E`. The [module
/// documentation](self) has a complete program.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let (towns, roads) = (sc.parallelize([(1, 'a'), (2, 'b')]), sc.parallelize([(1, (2, 7.5))]));
/// assert_eq!(firesteel::pregel::Graph::new(&towns, &roads).vertices().count()?, 2);
/// # Ok::<(), firesteel::Error>(())
/// ```
pub struct Graph<I, V, E> {
    /// Each vertex's id, its value, and whether it is active.
    vertices: Rdd<(I, (V, bool))>,
    edges: Rdd<(I, Vec<(I, E)>)>,
}

impl<I: Key, V: Data, E: Data> Graph<I, V, E> {
    /// Creates a graph from `vertices` of the form `(id, value)` and `edges` of the form `(source, (target, value))`.
    /// Every vertex starts active.
    ///
    /// If several vertices have the same id, the first is used. An edge whose source is not a vertex is ignored, and a
    /// message whose target is not a vertex is dropped.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let graph = firesteel::pregel::Graph::new(&sc.parallelize([(1, 'a'), (1, 'b')]), &sc.parallelize([(1, (1, ()))]));
    /// assert_eq!(graph.vertices().collect()?, [(1, 'a')]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn new(vertices: &Rdd<(I, V)>, edges: &Rdd<(I, (I, E))>) -> Self {
        with_operation_name("Graph::new", || {
            let cogrouped = vertices.cogroup(edges).filter(|(_, (values, _))| !values.is_empty());
            Self {
                vertices: cogrouped.map_values(|(values, _)| (values[0].clone(), true)).cache(),
                edges: cogrouped.map_values(|(_, edges)| edges.clone()).cache(),
            }
        })
    }

    /// Returns the id and current value of each vertex. Run an action on this RDD between supersteps where Pregel would
    /// use an aggregator.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let graph = firesteel::pregel::Graph::new(&sc.parallelize([(1, 0.5), (2, 1.0)]), &sc.parallelize([(1, (2, ()))]));
    /// assert_eq!(graph.vertices().values().sum()?, 1.5);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn vertices(&self) -> Rdd<(I, V)> {
        self.vertices.map_values(|(value, _)| value.clone())
    }

    /// Runs one superstep, and returns the number of vertices that are active after it.
    ///
    /// 1. `send` is called for each active vertex, with its value and its outgoing edges, and emits
    ///    `(target, message)` pairs.
    /// 2. `combine`, which must be associative, merges the messages for each vertex into one.
    /// 3. `update` is called for each vertex that is active or has a message. It may change the value, and returns
    ///    the vertex's vote.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// use firesteel::pregel::{Graph, Vote};
    ///
    /// let mut graph = Graph::new(&sc.parallelize([(1, 0), (2, 0)]), &sc.parallelize([(1, (2, ())), (2, (2, ()))]));
    /// let active = graph.superstep(
    ///     |_, edges, out| out.extend(edges.iter().map(|(target, ())| (*target, 1))),
    ///     |a, b| a + b,
    ///     |in_degree, count| {
    ///         *in_degree = *count.unwrap_or(&0);
    ///         Vote::Halt
    ///     },
    /// )?;
    /// assert_eq!((active, graph.vertices().sort_by_key().collect()?), (0, vec![(1, 0), (2, 2)]));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn superstep<M: Data>(
        &mut self,
        send: impl Fn(&V, &[(I, E)], &mut Emitter<(I, M)>) + Ship,
        combine: impl Fn(&M, &M) -> M + Ship,
        update: impl Fn(&mut V, Option<&M>) -> Vote + Ship,
    ) -> Result<usize> {
        with_operation_name("superstep", || {
            let senders = self.edges.join(&self.filter_active_vertices());
            let messages = senders.flat_map_into(move |(_, (edges, (value, _))), out| send(value, edges, out));
            let vertices_with_messages = self.vertices.left_outer_join(&messages.reduce_by_key(combine));
            let updated = vertices_with_messages.map_values(move |((value, is_active), message)| {
                let mut value = value.clone();
                let is_active =
                    (*is_active || message.is_some()) && update(&mut value, message.as_ref()) == Vote::Continue;
                (value, is_active)
            });
            let active_count = updated.cache().filter(|(_, (_, is_active))| *is_active).count()?;
            self.vertices = updated;
            Ok(active_count)
        })
    }

    /// Repeats [`superstep`](Self::superstep) until every vertex has voted to halt, and returns the number of
    /// supersteps.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// use firesteel::pregel::{Graph, Vote};
    ///
    /// let mut graph = Graph::new(&sc.parallelize([(1, 3)]), &sc.empty_rdd::<(i32, (i32, ()))>());
    /// let count_down = |left: &mut i32, _: Option<&()>| {
    ///     *left -= 1;
    ///     if *left > 0 { Vote::Continue } else { Vote::Halt }
    /// };
    /// assert_eq!(graph.run(|_, _, _| (), |(), ()| (), count_down)?, 3);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn run<M: Data>(
        &mut self,
        send: impl Fn(&V, &[(I, E)], &mut Emitter<(I, M)>) + Ship,
        combine: impl Fn(&M, &M) -> M + Ship,
        update: impl Fn(&mut V, Option<&M>) -> Vote + Ship,
    ) -> Result<usize> {
        let mut superstep_count = 1;
        while self.superstep(send.clone(), combine.clone(), update.clone())? > 0 {
            superstep_count += 1;
        }
        Ok(superstep_count)
    }

    fn filter_active_vertices(&self) -> Rdd<(I, (V, bool))> {
        self.vertices.filter(|(_, (_, is_active))| *is_active)
    }
}
