//! Conversions between [`Resources`] and Mesos's resource lists.

use super::{Resource, Scalar};
use crate::resources::{Resources, to_thousandths};

impl Resources {
    /// Sums a Mesos resource list. A zero amount of any resource, even an unsupported one, is ignored.
    pub fn from_mesos(list: &[Resource]) -> Result<Self, String> {
        let mut sum = Self::NONE;
        for Resource { name, scalar, .. } in list {
            let amount = scalar.as_ref().map(|scalar| scalar.value);
            sum += match (name.as_str(), amount.map(to_thousandths)) {
                (_, Some(None)) => return Err(format!("the amount of {name} is negative or too large")),
                (_, Some(Some(0))) => Self::NONE,
                ("cpus", Some(Some(cpu_millis))) => Self { cpu_millis, ..Self::NONE },
                ("mem", Some(Some(memory_millis))) => Self { memory_millis, ..Self::NONE },
                _ => return Err(format!("agents offer scalar cpus and mem, and no {name}")),
            };
        }
        Ok(sum)
    }

    /// Returns the Mesos resource list, without zero amounts.
    pub fn to_mesos(self) -> Vec<Resource> {
        let parts = [("cpus", self.cpu_millis), ("mem", self.memory_millis)].into_iter().filter(|part| part.1 > 0);
        let resource = |(name, millis): (&str, u64)| Resource {
            name: name.into(),
            kind: Some("SCALAR".into()),
            scalar: Some(Scalar { value: millis as f64 / 1000.0 }),
            role: Some("*".into()),
            ..Resource::default()
        };
        parts.map(resource).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fractional_amounts_round_trip_in_both_apis() {
        let amount = Resources { cpu_millis: 100, memory_millis: 32_001 };
        assert_eq!(Resources::from_mesos(&amount.to_mesos()), Ok(amount));
        assert_eq!(serde_json::from_value::<Resources>(serde_json::json!(amount)).unwrap(), amount);
    }

    #[test]
    fn unknown_resource_is_rejected_unless_its_amount_is_zero() {
        let read = |name: &str, value: f64| {
            let list = serde_json::json!([{"name": name, "scalar": {"value": value}}]);
            Resources::from_mesos(&serde_json::from_value::<Vec<Resource>>(list).unwrap())
        };
        assert_eq!(read("gpus", 0.0), Ok(Resources::NONE));
        assert!(read("gpus", 1.0).is_err() && read("cpus", -1.0).is_err());
    }
}
