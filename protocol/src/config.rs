//! The engine's configuration. It is defined here so that `submit` and the master can check it before an app starts.

use crate::Size;
use std::ops::RangeInclusive;
use std::{env, fmt, str::FromStr, time::Duration};

/// The prefix of the environment variables that set a [`Config`]. The key follows it in upper case.
const VARIABLE_PREFIX: &str = "FIRESTEEL_CONF_";
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);
/// An executor sends a heartbeat about once a second, so a shorter timeout would remove healthy executors.
const MIN_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);

/// The settings of an app's scheduler and executors. The key of each setting is the name of its field.
#[derive(Clone, Copy, PartialEq, Debug)]
#[non_exhaustive]
pub struct Config {
    /// A job fails when one of its tasks has failed this many times. The default is 4.
    pub max_task_failures: u32,
    /// How long a stage's tasks wait for the executors that hold their input. The default is 500 ms.
    pub locality_wait: Duration,
    /// Whether a task that is slow, or has lost its core, may get a second attempt. The default is `true`.
    pub speculation: bool,
    /// A task is slow only after it has run this long. The default is 1.5 s.
    pub speculation_min_runtime: Duration,
    /// A task is slow only after it has run this many times the mean of its stage. The default is 4.
    pub speculation_multiplier: f64,
    /// The size limit of a job's result, in bytes. The default, `None`, is a fifth of the driver's memory.
    pub max_result_size: Option<u64>,
    /// The minimum number of partitions that a source or a shuffle gets by default. The default is 32.
    pub default_parallelism: usize,
    /// The bytes that an executor leases for each of its cores. The default and minimum is 64 MiB.
    pub memory_per_core: u64,
    /// An executor that sends no heartbeat for this long is removed. The default is 8 s.
    pub executor_heartbeat_timeout: Duration,
    /// An executor that has had no core and no block for this long is shut down. The default is 10 s.
    pub executor_idle_timeout: Duration,
    /// Which of the engine's events the driver and the executors write to stderr. The default is none.
    pub log_level: LogLevel,
}

/// The least severe events that are logged.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[non_exhaustive]
pub enum LogLevel {
    /// No events.
    Off,
    /// Failed tasks and jobs, lost executors and rollbacks.
    Warn,
    /// Also the start and end of each job, stage and executor.
    Info,
    /// Also each task and lease.
    Debug,
}

/// An unknown key, or an invalid value. The message names the key, and what is valid.
#[derive(thiserror::Error, Debug)]
#[error("{0}")]
pub struct ConfigError(String);

/// Parses a value and stores it in a field. The error describes the expected form.
type Setter = fn(&mut Config, &str) -> Result<(), &'static str>;

/// Lists each field's name with a setter that uses the given parser.
macro_rules! list_setters {
    ($($field:ident: $parse:expr,)*) => {
        &[$((stringify!($field), |config, value| $parse(value).map(|value| config.$field = value)),)*]
    };
}

const SETTERS: &[(&str, Setter)] = list_setters! {
    default_parallelism: parse_integer,
    executor_heartbeat_timeout: parse_duration,
    executor_idle_timeout: parse_duration,
    locality_wait: parse_duration,
    log_level: parse_log_level,
    max_result_size: |value| parse_size(value).map(Some),
    max_task_failures: parse_integer,
    memory_per_core: parse_size,
    speculation: parse_boolean,
    speculation_min_runtime: parse_duration,
    speculation_multiplier: |value: &str| value.parse().map_err(|_| "a number"),
};

impl Default for Config {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl Config {
    /// The default of every setting.
    pub const DEFAULT: Self = Self {
        max_task_failures: 4,
        locality_wait: Duration::from_millis(500),
        speculation: true,
        speculation_min_runtime: Duration::from_millis(1500),
        speculation_multiplier: 4.0,
        max_result_size: None,
        default_parallelism: 32,
        memory_per_core: 64 << 20,
        executor_heartbeat_timeout: Duration::from_secs(8),
        executor_idle_timeout: Duration::from_secs(10),
        log_level: LogLevel::Off,
    };

    /// Returns the defaults, changed by this process's `FIRESTEEL_CONF_KEY` variables. An empty variable is ignored.
    pub fn from_env() -> Result<Self, ConfigError> {
        let variables = Vec::from_iter(env::vars_os());
        Self::from_variables(variables.iter().map(|(name, value)| (name.to_string_lossy(), value.to_string_lossy())))
    }

    /// Like [`from_env`](Self::from_env), for the environment `variables` of another process.
    #[doc(hidden)]
    pub fn from_variables(
        variables: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Result<Self, ConfigError> {
        let mut config = Self::DEFAULT;
        for (name, value) in variables {
            if let Some(key) = name.as_ref().strip_prefix(VARIABLE_PREFIX)
                && !value.as_ref().is_empty()
            {
                let result = config.set(&key.to_ascii_lowercase(), value.as_ref());
                result.map_err(|error| ConfigError(format!("the variable {}: {error}", name.as_ref())))?;
            }
        }
        Ok(config)
    }

    /// Sets `key` from text, as `submit --conf KEY=VALUE` does. After an error, the configuration is unchanged.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), ConfigError> {
        let Some((_, set_field)) = SETTERS.iter().find(|(name, _)| *name == key) else {
            let keys = Vec::from_iter(SETTERS.iter().map(|(name, _)| *name)).join(", ");
            return Err(ConfigError(format!("unknown configuration key {key:?}; the keys are {keys}")));
        };
        let mut config = *self;
        set_field(&mut config, value.trim())
            .map_err(|expected| ConfigError(format!("{key} is {value:?}; expected {expected}")))?;
        config.validate()?;
        *self = config;
        Ok(())
    }

    /// Checks that each setting is within its range.
    #[doc(hidden)]
    pub fn validate(&self) -> Result<(), ConfigError> {
        check_range("max_task_failures", self.max_task_failures, 1..=1000, |count| count)?;
        check_range("default_parallelism", self.default_parallelism, 1..=1 << 20, |count| count)?;
        check_range("speculation_multiplier", self.speculation_multiplier, 1.0..=1000.0, |factor| factor)?;
        check_range("memory_per_core", self.memory_per_core, Self::DEFAULT.memory_per_core..=1 << 40, Size)?;
        if let Some(bytes) = self.max_result_size {
            check_range("max_result_size", bytes, 1 << 10..=1 << 40, Size)?;
        }
        for (key, duration, minimum) in [
            ("locality_wait", self.locality_wait, Duration::ZERO),
            ("speculation_min_runtime", self.speculation_min_runtime, Duration::ZERO),
            ("executor_heartbeat_timeout", self.executor_heartbeat_timeout, MIN_HEARTBEAT_TIMEOUT),
            ("executor_idle_timeout", self.executor_idle_timeout, Duration::from_millis(100)),
        ] {
            check_range(key, duration, minimum..=MAX_DURATION, format_duration)?;
        }
        Ok(())
    }
}

/// Checks `key` and `value`, and returns the name of the environment variable that sets `key`.
pub fn resolve_config_variable(key: &str, value: &str) -> Result<String, ConfigError> {
    Config::default().set(key, value)?;
    Ok(format!("{VARIABLE_PREFIX}{}", key.to_ascii_uppercase()))
}

/// Splits `KEY=VALUE`, and checks both parts.
pub fn parse_config_entry(entry: &str) -> Result<(String, String), ConfigError> {
    let (key, value) = entry
        .split_once('=')
        .ok_or_else(|| ConfigError(format!("the setting {entry:?} has no value; write KEY=VALUE")))?;
    Config::default().set(key, value)?;
    Ok((key.into(), value.into()))
}

fn check_range<T: PartialOrd + Copy, D: fmt::Display>(
    key: &str,
    value: T,
    range: RangeInclusive<T>,
    display: fn(T) -> D,
) -> Result<(), ConfigError> {
    if range.contains(&value) {
        return Ok(());
    }
    let [value, minimum, maximum] = [value, *range.start(), *range.end()].map(display);
    Err(ConfigError(format!("{key} is {value}; expected a value from {minimum} to {maximum}")))
}

fn format_duration(duration: Duration) -> String {
    const SECONDS_PER_DAY: u64 = 24 * 3600;
    match duration.as_secs() {
        seconds if seconds > 0 && seconds.is_multiple_of(SECONDS_PER_DAY) => format!("{}d", seconds / SECONDS_PER_DAY),
        _ => format!("{duration:?}"),
    }
}

fn parse_integer<T: FromStr>(value: &str) -> Result<T, &'static str> {
    value.parse().map_err(|_| "a positive whole number")
}

fn parse_duration(value: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(value).map_err(|_| "a duration with a unit, such as 500ms, 30s or 2m")
}

fn parse_size(value: &str) -> Result<u64, &'static str> {
    value.parse().map(|Size(bytes)| bytes).map_err(|_| "a size with a unit, such as 512MiB or 4g")
}

fn parse_boolean(value: &str) -> Result<bool, &'static str> {
    value.to_ascii_lowercase().parse().map_err(|_| "true or false")
}

fn parse_log_level(value: &str) -> Result<LogLevel, &'static str> {
    match value.to_ascii_lowercase().as_str() {
        "off" => Ok(LogLevel::Off),
        "warn" => Ok(LogLevel::Warn),
        "info" => Ok(LogLevel::Info),
        "debug" => Ok(LogLevel::Debug),
        _ => Err("off, warn, info or debug"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_set_every_key() {
        let entries = [
            "default_parallelism=200",
            "executor_heartbeat_timeout=2m",
            "executor_idle_timeout=1.5s",
            "locality_wait=0s",
            "log_level=INFO",
            "max_result_size=1g",
            "max_task_failures=1",
            "memory_per_core=512MiB",
            "speculation=false",
            "speculation_min_runtime=100ms",
            "speculation_multiplier=1.5",
        ];
        assert_eq!(entries.len(), SETTERS.len());
        let variables = entries.map(|entry| {
            let (key, value) = parse_config_entry(entry).unwrap();
            (resolve_config_variable(&key, &value).unwrap(), value)
        });
        let expected = Config {
            default_parallelism: 200,
            executor_heartbeat_timeout: Duration::from_secs(120),
            executor_idle_timeout: Duration::from_millis(1500),
            locality_wait: Duration::ZERO,
            log_level: LogLevel::Info,
            max_result_size: Some(1 << 30),
            max_task_failures: 1,
            memory_per_core: 512 << 20,
            speculation: false,
            speculation_min_runtime: Duration::from_millis(100),
            speculation_multiplier: 1.5,
        };
        assert_eq!(Config::from_variables(variables).unwrap(), expected);
    }

    #[test]
    fn only_nonempty_variables_with_the_prefix_are_read() {
        let ignored = [("FIRESTEEL_HOME", "/"), ("FIRESTEEL_CONF_SPECULATION", "")];
        assert_eq!(Config::from_variables(ignored).unwrap(), Config::DEFAULT);
        let error = Config::from_variables([("FIRESTEEL_CONF_RETRIES", "1")]).unwrap_err().to_string();
        assert!(
            error.starts_with("the variable FIRESTEEL_CONF_RETRIES: unknown configuration key \"retries\""),
            "{error}"
        );
        assert!(SETTERS.iter().all(|(key, _)| error.contains(key)), "{error}");
    }

    #[test]
    fn invalid_value_is_described_and_changes_nothing() {
        for (key, value, expected) in [
            ("max_task_failures", "0", "is 0; expected a value from 1 to 1000"),
            ("max_task_failures", "-1", "is \"-1\"; expected a positive whole number"),
            ("locality_wait", "3", "is \"3\"; expected a duration with a unit, such as 500ms, 30s or 2m"),
            ("locality_wait", "9999d", "is 9999d; expected a value from 0ns to 365d"),
            ("executor_heartbeat_timeout", "1s", "is 1s; expected a value from 3s to 365d"),
            ("memory_per_core", "1m", "is 1 MiB; expected a value from 64 MiB to 1 TiB"),
            ("speculation_multiplier", "NaN", "is NaN; expected a value from 1 to 1000"),
            ("speculation", "", "is \"\"; expected true or false"),
        ] {
            let mut config = Config::DEFAULT;
            assert_eq!(config.set(key, value).unwrap_err().to_string(), format!("{key} {expected}"));
            assert_eq!(config, Config::DEFAULT);
        }
    }
}
