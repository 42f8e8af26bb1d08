//! Lenient JSON deserializers. Mesos parses JSON leniently, and its clients rely on that.

use serde::de::{Deserialize, DeserializeOwned, Deserializer, Error};
use serde_json::Value;

/// Deserializes a number or boolean, which may be quoted as a string.
pub fn value<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<T, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(text) => {
            serde_json::from_str(&text).map_err(|_| Error::custom(format!("{text:?} is not a number or boolean")))
        }
        other => serde_json::from_value(other).map_err(Error::custom),
    }
}

/// Deserializes an optional enum. An unknown variant becomes `None`.
pub fn known<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<Option<T>, D::Error> {
    Ok(serde_json::from_value(Value::deserialize(deserializer)?).ok())
}
