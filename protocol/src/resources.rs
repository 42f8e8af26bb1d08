//! CPU and memory amounts: as integers for accounting, and in human-readable form.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use std::ops::{Add, AddAssign, Sub, SubAssign};
use std::{fmt, iter::Sum, str::FromStr};

const MIB: u64 = 1 << 20;

/// An amount of CPU and memory. Subtraction saturates at zero.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug)]
pub struct Resources {
    /// Thousandths of a core.
    pub cpu_millis: u64,
    /// Thousandths of a MiB, which is the precision of Mesos's `mem`, so that sums are exact.
    pub memory_millis: u64,
}

impl Resources {
    /// No CPU and no memory.
    pub const NONE: Self = Self::new(0, 0);
    /// One core, in `cpu_millis`.
    pub const MILLIS_PER_CORE: u64 = 1000;

    /// Creates an amount of whole cores and whole MiB.
    pub const fn new(cores: u64, memory_mib: u64) -> Self {
        Self { cpu_millis: cores * Self::MILLIS_PER_CORE, memory_millis: memory_mib * 1000 }
    }

    /// Creates an amount from the units that users specify.
    pub fn from_amounts(cpus: Cpus, memory: Size) -> Self {
        Self { cpu_millis: cpus.0, memory_millis: (u128::from(memory.0) * 1000 / u128::from(MIB)) as u64 }
    }

    /// The CPU part.
    pub fn cpus(self) -> Cpus {
        Cpus(self.cpu_millis)
    }

    /// The memory part.
    pub fn memory(self) -> Size {
        Size((u128::from(self.memory_millis) * u128::from(MIB)).div_ceil(1000) as u64)
    }

    /// Whether `other` fits inside this.
    pub fn contains(self, other: Self) -> bool {
        self.cpu_millis >= other.cpu_millis && self.memory_millis >= other.memory_millis
    }

    /// Returns the component-wise minimum of `self` and `cap`.
    pub fn capped_at(self, cap: Self) -> Self {
        Self {
            cpu_millis: self.cpu_millis.min(cap.cpu_millis),
            memory_millis: self.memory_millis.min(cap.memory_millis),
        }
    }
}

/// Converts `amount` to thousandths. The upper bound is far above any machine's resources, and keeps sums within a
/// `u64`.
pub(crate) fn to_thousandths(amount: f64) -> Option<u64> {
    (0.0..=1e10).contains(&amount).then(|| (amount * 1000.0).round() as u64)
}

impl Add for Resources {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            cpu_millis: self.cpu_millis.saturating_add(other.cpu_millis),
            memory_millis: self.memory_millis.saturating_add(other.memory_millis),
        }
    }
}

impl Sub for Resources {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            cpu_millis: self.cpu_millis.saturating_sub(other.cpu_millis),
            memory_millis: self.memory_millis.saturating_sub(other.memory_millis),
        }
    }
}

impl AddAssign for Resources {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Resources {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Resources {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::NONE, Add::add)
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let unit = if self.cpu_millis == Self::MILLIS_PER_CORE { "cpu" } else { "cpus" };
        write!(formatter, "{} {unit}, {}", self.cpus(), self.memory())
    }
}

/// In Firesteel's own API, resources are cores and bytes.
#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
struct ResourcesJson {
    cpus: Cpus,
    #[cfg_attr(feature = "openapi", schema(value_type = u64))]
    memory_bytes: Size,
}

impl Serialize for Resources {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        ResourcesJson { cpus: self.cpus(), memory_bytes: self.memory() }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Resources {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        ResourcesJson::deserialize(deserializer).map(|json| Self::from_amounts(json.cpus, json.memory_bytes))
    }
}

/// A number of cores, such as `2` or `0.5`, stored in thousandths.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(value_type = f64))]
pub struct Cpus(pub u64);

impl FromStr for Cpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let millis = text.trim().parse().ok().and_then(to_thousandths);
        millis.map(Self).ok_or_else(|| format!("{text:?} is not a number of cores; write it as 2 or 0.5"))
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        (self.0 as f64 / 1000.0).fmt(formatter)
    }
}

impl Serialize for Cpus {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.0 as f64 / 1000.0)
    }
}

impl<'de> Deserialize<'de> for Cpus {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        f64::deserialize(deserializer)?.to_string().parse().map_err(de::Error::custom)
    }
}

/// A number of bytes. Every unit is a power of 1024, as in Spark: `512MiB`, `512m` and `512MB` are the same.
#[derive(Serialize, Clone, Copy, Default, PartialEq, Eq, Debug)]
pub struct Size(pub u64);

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
        let matches_unit = |name: &&str| {
            let letter = name[..1].to_ascii_lowercase();
            unit.strip_prefix(&letter).is_some_and(|suffix| matches!(suffix, "" | "b" | "ib"))
        };
        let bytes = UNITS.iter().position(matches_unit).zip(number.trim().parse::<f64>().ok());
        let bytes = bytes.map(|(power, number)| number * 1024_f64.powi(power as i32));
        let size = bytes.filter(|bytes| (0.0..1e16).contains(bytes)).map(|bytes| Self(bytes as u64));
        size.ok_or_else(|| format!("{text:?} is not a size; write it with a unit, as 512MiB, 4GiB, 512m or 4g"))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let power = (self.0.max(1).ilog(1024) as usize).min(UNITS.len() - 1);
        let amount = self.0 as f64 / 1024_f64.powi(power as i32);
        write!(formatter, "{} {}", (amount * 100.0).round() / 100.0, UNITS[power])
    }
}

/// A number of bytes, or text such as `4GiB`.
#[derive(Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(untagged, expecting = "a size: a number of bytes, or text such as \"4GiB\"")]
enum SizeJson {
    Bytes(u64),
    Text(String),
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match SizeJson::deserialize(deserializer)? {
            SizeJson::Bytes(bytes) => Ok(Self(bytes)),
            SizeJson::Text(text) => text.parse().map_err(de::Error::custom),
        }
    }
}

#[cfg(feature = "openapi")]
mod schemas {
    use utoipa::openapi::{RefOr, Schema};
    use utoipa::{PartialSchema, ToSchema};

    macro_rules! delegate_schema {
        ($($name:ident: $form:ident),*) => {$(
            impl PartialSchema for super::$name {
                fn schema() -> RefOr<Schema> {
                    super::$form::schema()
                }
            }

            impl ToSchema for super::$name {
                fn schemas(schemas: &mut Vec<(String, RefOr<Schema>)>) {
                    super::$form::schemas(schemas);
                }
            }
        )*};
    }

    delegate_schema!(Resources: ResourcesJson, Size: SizeJson);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_in_spark_and_iec_notation() {
        for text in ["512MiB", "512m", "512M", "512mb", " 512 MB ", "0.5g", "524288k"] {
            assert_eq!(text.parse(), Ok(Size(512 * MIB)), "{text}");
        }
        for text in ["512", "", "g", "-1g", "4 gigs", "1e30g", "nan"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
        assert_eq!(Size(1536 * MIB).to_string(), "1.5 GiB");
    }
}
