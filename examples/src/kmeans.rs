use crate::Stopwatch;
use crate::points::{self, Point, Vector};
use firesteel::{Context, Result, capture};
use std::path::Path;

/// The sum and the count of the points that are nearest to one center.
type Cluster = (Vector, u64);

pub fn run(sc: &Context, input: &Path, k: usize, iterations: usize, stopwatch: &mut Stopwatch) -> Result<()> {
    let points = points::read_points(sc, input).cache();
    let point_count = points.count()?;
    if point_count < k {
        return Err(format!("the input has {point_count} points, too few for {k} centers").into());
    }
    stopwatch.record_load_time();

    let mut centers: Vec<Vector> = points.take(k)?.iter().map(|point| point.x).collect();
    for _ in 0..iterations {
        let clusters = points.aggregate(
            vec![Cluster::default(); k],
            capture!([centers] move |clusters, point: &Point| merge_cluster(&mut clusters[find_nearest_center(&centers, point.x)], (point.x, 1))),
            |clusters, others| clusters.iter_mut().zip(others).for_each(|(cluster, other)| merge_cluster(cluster, other)),
        )?;
        for (center, (sum, count)) in centers.iter_mut().zip(clusters).filter(|(_, (_, count))| *count > 0) {
            *center = sum * (1.0 / count as f64);
        }
        stopwatch.record_iteration();
    }
    centers.iter().for_each(|center| println!("{}", center.0.map(|x| format!("{x:.6}")).join(" ")));
    Ok(())
}

fn merge_cluster(cluster: &mut Cluster, (sum, count): Cluster) {
    *cluster = (cluster.0 + sum, cluster.1 + count);
}

fn find_nearest_center(centers: &[Vector], x: Vector) -> usize {
    let distances = centers.iter().map(|center| (*center - x).dot(*center - x)).enumerate();
    distances.fold((0, f64::INFINITY), |closest, candidate| if candidate.1 < closest.1 { candidate } else { closest }).0
}
