//! Alternating least squares. The user factors and the item factors are fitted in turn, each with the other fixed.

use super::{read_rows, split_fields};
use firesteel::{Context, Rdd, Result};
use std::{array, path::Path};

const RANK: usize = 8;
const RIDGE: f64 = 0.1;

type Factors = [f64; RANK];
/// Ratings grouped by user, as `(item, rating)`, or grouped by item, as `(user, rating)`.
type Ratings = Rdd<(u32, Vec<(u32, f64)>)>;

pub fn run(sc: &Context, input: &Path, iterations: std::num::NonZeroUsize) -> Result<()> {
    let ratings = read_rows(sc, input).try_map(|line| {
        let [user, item, rating] = split_fields(line)?;
        Ok((user.parse::<u32>()?, (item.parse::<u32>()?, rating.parse::<f64>()?)))
    });
    let by_user = ratings.group_by_key().cache();
    let by_item = ratings.map(|&(user, (item, rating))| (item, (user, rating))).group_by_key().cache();

    let create_initial_factors =
        |item: u32| array::from_fn(|d| f64::from((item % 97 + 1) * (d as u32 + 3) % 11 + 1) / 11.0);
    let mut users = fit_factors(&by_item, &by_item.map(move |(item, _)| (*item, create_initial_factors(*item))));
    for _ in 1..iterations.get() {
        users = fit_factors(&by_item, &fit_factors(&by_user, &users));
    }
    let errors = gather_factors(&by_user, &users).flat_map_into(|(_, observations), out| {
        let item = solve_ridge_regression(observations);
        out.extend(observations.iter().map(|(user, rating)| (dot(user, &item) - rating).powi(2)));
    });
    println!("rmse\t{:.6}", errors.mean()?.ok_or("the input has no ratings")?.sqrt());
    Ok(())
}

/// Given the `ratings` and `factors` by user, returns for each item the factors and ratings of the users who rated it.
/// The same holds with users and items swapped.
fn gather_factors(ratings: &Ratings, factors: &Rdd<(u32, Factors)>) -> Rdd<(u32, Vec<(Factors, f64)>)> {
    let messages = ratings.join(factors).flat_map_into(|(_, (rated, factors)), out| {
        out.extend(rated.iter().map(|(other, rating)| (*other, (*factors, *rating))));
    });
    messages.group_by_key()
}

fn fit_factors(ratings: &Ratings, factors: &Rdd<(u32, Factors)>) -> Rdd<(u32, Factors)> {
    gather_factors(ratings, factors).map_values(|observations| solve_ridge_regression(observations))
}

fn dot(a: &Factors, b: &Factors) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Ridge regression, by Gauss-Jordan elimination of the normal equations.
fn solve_ridge_regression(observations: &[(Factors, f64)]) -> Factors {
    let (mut matrix, mut right_hand_side) = ([[0.0; RANK]; RANK], [0.0; RANK]);
    for (factors, rating) in observations {
        for row in 0..RANK {
            matrix[row] = array::from_fn(|column| matrix[row][column] + factors[row] * factors[column]);
            right_hand_side[row] += factors[row] * rating;
        }
    }
    (0..RANK).for_each(|d| matrix[d][d] += RIDGE * observations.len() as f64);
    for pivot in 0..RANK {
        for row in (0..RANK).filter(|row| *row != pivot) {
            let ratio = matrix[row][pivot] / matrix[pivot][pivot];
            matrix[row] = array::from_fn(|column| matrix[row][column] - ratio * matrix[pivot][column]);
            right_hand_side[row] -= ratio * right_hand_side[pivot];
        }
    }
    array::from_fn(|d| right_hand_side[d] / matrix[d][d])
}
