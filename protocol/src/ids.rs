//! Identifiers. In JSON, each Mesos identifier is wrapped in an object: `{"value": "..."}`.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::fmt;

#[derive(Serialize, Deserialize)]
struct Wrapped<T> {
    value: T,
}

fn serialize_wrapped<S: Serializer>(value: &str, serializer: S) -> Result<S::Ok, S::Error> {
    Wrapped { value }.serialize(serializer)
}

fn deserialize_wrapped<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Wrapped::deserialize(deserializer).map(|wrapped| wrapped.value)
}

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident $(as $write:literal, $read:literal)?;)*) => {$(
        $(#[$doc])*
        #[derive(Serialize, Deserialize, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Debug)]
        #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
        pub struct $name($(#[serde(serialize_with = $write, deserialize_with = $read)])? pub String);

        impl $name {
            /// Generates an id that consists of `prefix`, a dash and ten random hex digits.
            pub fn random(prefix: &str) -> Self {
                Self(format!("{prefix}-{}", &uuid::Uuid::new_v4().simple().to_string()[..10]))
            }
        }

        impl From<&str> for $name {
            fn from(id: &str) -> Self {
                Self(id.into())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    )*};
}

ids! {
    /// A submitted program, or a framework that subscribed by itself.
    AppId;
    /// One run of an agent.
    AgentId as "serialize_wrapped", "deserialize_wrapped";
    /// A framework. The id stays the same across reconnections.
    FrameworkId as "serialize_wrapped", "deserialize_wrapped";
    /// One offer.
    OfferId as "serialize_wrapped", "deserialize_wrapped";
    /// A task, named by its framework.
    TaskId as "serialize_wrapped", "deserialize_wrapped";
    /// An executor, named by its framework.
    ExecutorId as "serialize_wrapped", "deserialize_wrapped";
}
