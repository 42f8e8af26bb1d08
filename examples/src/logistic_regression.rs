//! The RDD paper's gradient descent, with one pass over the cached points for each iteration.

use crate::Stopwatch;
use crate::points::{self, Point, Vector};
use firesteel::{Context, Result, capture};
use std::path::Path;

pub fn run(sc: &Context, input: &Path, iterations: usize, stopwatch: &mut Stopwatch) -> Result<()> {
    let points = points::read_points(sc, input).cache();
    let point_count = points.count()? as f64;
    if point_count == 0.0 {
        return Err("the input has no points".into());
    }
    stopwatch.record_load_time();

    let mut w = Vector::default();
    for _ in 0..iterations {
        let gradient = points.aggregate(
            Vector::default(),
            capture!([w] move |sum, p: &Point| *sum = *sum + p.x * ((1.0 / (1.0 + (-p.y * w.dot(p.x)).exp()) - 1.0) * p.y)),
            |sum, partial_sum| *sum = *sum + partial_sum,
        )?;
        w = w - gradient * (1.0 / point_count);
        stopwatch.record_iteration();
    }
    w.0.iter().for_each(|weight| println!("{weight:.6}"));
    Ok(())
}
