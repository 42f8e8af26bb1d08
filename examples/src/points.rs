//! Labeled points, and the vector arithmetic that the examples need.

use firesteel::{Context, Rdd};
use serde::{Deserialize, Serialize};
use std::ops::{Add, Mul, Sub};
use std::{array, path::Path};

#[derive(Serialize, Deserialize, Clone, Copy, Default)]
pub struct Vector(pub [f64; 10]);

#[derive(Serialize, Deserialize, Clone)]
pub struct Point {
    pub y: f64,
    pub x: Vector,
}

/// Reads lines of `y x1 .. x10`, skipping blank ones.
pub fn read_points(sc: &Context, input: &Path) -> Rdd<Point> {
    let parse = |line: &String| Point::parse(line).unwrap_or_else(|| panic!("expected 11 numbers, found {line:?}"));
    sc.text_file(input).filter(|line| !line.trim_ascii().is_empty()).map(parse)
}

impl Point {
    fn parse(line: &str) -> Option<Self> {
        let (mut numbers, mut rest) = ([0.0; 11], line.trim_ascii_start());
        for number in &mut numbers {
            let (value, length) = fast_float2::parse_partial(rest).ok()?;
            (*number, rest) = (value, rest[length..].trim_ascii_start());
        }
        let [y, x @ ..] = numbers;
        rest.is_empty().then_some(Self { y, x: Vector(x) })
    }
}

impl Vector {
    /// Computes the dot product with two partial sums, which the compiler can keep in one SIMD register.
    pub fn dot(self, other: Self) -> f64 {
        let sum = |first: usize| (first..10).step_by(2).map(|d| self.0[d] * other.0[d]).sum::<f64>();
        sum(0) + sum(1)
    }
}

impl Add for Vector {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(array::from_fn(|d| self.0[d] + other.0[d]))
    }
}

impl Sub for Vector {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(array::from_fn(|d| self.0[d] - other.0[d]))
    }
}

impl Mul<f64> for Vector {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self(array::from_fn(|d| self.0[d] * factor))
    }
}
