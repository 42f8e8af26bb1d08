//! The daemons' settings, which `config/` documents. Command-line flags override them.

use anyhow::Context;
use firesteel_protocol::{Cpus, MASTER_PORT, PortRange, Resources, Size, api::TenantSettings, sanitize_text};
use serde::{Deserialize, Deserializer, de, de::DeserializeOwned};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

/// The master's settings.
#[derive(Deserialize, PartialEq, Debug)]
#[serde(default, deny_unknown_fields)]
pub struct MasterConfig {
    /// The port to listen on; 0 selects a free port.
    pub port: u16,
    /// The address to listen on. The default is loopback, or all addresses if `advertise` is set.
    pub bind: Option<IpAddr>,
    /// The host name or address at which other hosts reach the master.
    pub advertise: Option<String>,
    /// A PEM file with the master's certificate chain. It replaces the certificate that the master generates.
    pub tls_cert: Option<PathBuf>,
    /// A PEM file with the private key of `tls_cert`.
    pub tls_key: Option<PathBuf>,
    /// Disables authentication, and treats every caller as the administrator.
    pub no_auth: bool,
    /// A file of [`Tenants`] to apply at startup.
    pub tenants: Option<PathBuf>,
    /// The format of the master's own log.
    pub log_format: LogFormat,
}

/// The format of the log that a daemon writes to stderr.
#[derive(Deserialize, Clone, Copy, Default, PartialEq, Debug)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    /// Human-readable lines.
    #[default]
    Text,
    /// One JSON object per line.
    Json,
}

impl std::str::FromStr for LogFormat {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name))
    }
}

/// Each tenant's settings, by name.
pub type Tenants = BTreeMap<String, TenantSettings>;

impl Default for MasterConfig {
    fn default() -> Self {
        let (bind, advertise, tls_cert, tls_key, tenants) = Default::default();
        Self {
            port: MASTER_PORT,
            bind,
            advertise,
            tls_cert,
            tls_key,
            no_auth: false,
            tenants,
            log_format: LogFormat::Text,
        }
    }
}

/// An agent's settings.
#[derive(Deserialize, Default, Clone, PartialEq, Debug)]
#[serde(default, deny_unknown_fields)]
pub struct AgentConfig {
    /// The cores to offer. The default is all cores that the agent may use.
    #[serde(deserialize_with = "deserialize_cpus")]
    pub cpus: Option<Cpus>,
    /// The memory to offer. The default is most of the memory that the agent may use.
    #[serde(deserialize_with = "deserialize_memory")]
    pub mem: Option<Size>,
    /// The loopback port of the executor API. The default is a free port.
    pub port: u16,
    /// The address that the agent's drivers and executors listen on.
    pub bind: Option<IpAddr>,
    /// The host name or address at which other hosts reach those processes. The default is the local address of the
    /// agent's connection to the master.
    pub advertise: Option<String>,
    /// The ports that drivers and executors listen on, one for each process. The default is any port.
    pub ports: PortRange,
    /// The size of the end of each log that is kept. The default is 1 GiB.
    pub max_log: Option<Size>,
    /// The format of the agent's own log.
    pub log_format: LogFormat,
}

/// The minimum resources that can run an app: one driver, one executor and one CPU lease.
pub(crate) const MIN_APP_RESOURCES: Resources = Resources::new(1, 128);

fn deserialize_cpus<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Cpus>, D::Error> {
    let cpus = Some(Cpus::deserialize(deserializer)?).filter(|cpus| cpus.0 >= MIN_APP_RESOURCES.cpu_millis);
    cpus.map(Some).ok_or_else(|| de::Error::custom("too few cores to run an app; give at least 1"))
}

fn deserialize_memory<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Size>, D::Error> {
    let memory = Some(Size::deserialize(deserializer)?).filter(|memory| memory.0 >= MIN_APP_RESOURCES.memory().0);
    memory
        .map(Some)
        .ok_or_else(|| de::Error::custom("too little memory to run an app; give at least \"128MiB\", with its unit"))
}

/// Reads the TOML `file`, or returns the defaults if `file` is `None`.
pub fn load_config<T: DeserializeOwned + Default>(file: Option<&Path>) -> anyhow::Result<T> {
    let Some(file) = file else { return Ok(T::default()) };
    let text = std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    let format_error = |error: &toml::de::Error, key: String| {
        let line = 1 + text[..error.span().map_or(0, |span| span.start)].matches('\n').count();
        anyhow::anyhow!("{}, line {line}{key}: {}", file.display(), error.message().trim())
    };
    let document = toml::Deserializer::parse(&text).map_err(|error| {
        // A syntax error has no key, so the message quotes the line instead.
        let start = text[..error.span().map_or(0, |span| span.start)].rfind('\n').map_or(0, |end| end + 1);
        format_error(
            &error,
            format!(", `{}`", sanitize_text(text[start..].lines().next().unwrap_or_default().trim(), 80)),
        )
    })?;
    serde_path_to_error::deserialize(document)
        .map_err(|error| format_error(error.inner(), format!(", key `{}`", error.path())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load_example_config<T: DeserializeOwned + Default>(name: &str) -> anyhow::Result<T> {
        load_config(Some(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../config").join(name)))
    }

    #[test]
    fn example_configs_load_with_documented_values() {
        assert_eq!(load_example_config::<MasterConfig>("master.toml").unwrap(), MasterConfig::default());
        let expected = AgentConfig {
            cpus: Some(Cpus(2000)),
            mem: Some(Size(4 << 30)),
            max_log: Some(Size(1 << 30)),
            ..AgentConfig::default()
        };
        assert_eq!(load_example_config::<AgentConfig>("agent.toml").unwrap(), expected);
        let research = &load_example_config::<Tenants>("tenants.toml").unwrap()["research"];
        assert_eq!((research.weight, research.min_cpus), (Some(3.0), Some(Cpus(1000))));
    }

    #[test]
    fn invalid_config_error_names_line_and_key() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (text, expected) in [
            ("[a]\r\n\r\nmax_mem = \"lots\"", "line 3, key `a.max_mem`: \"lots\" is not a size"),
            ("\u{feff}[a]\nweight = \"3\"", "line 2, key `a.weight`: invalid type"),
            ("[a]\nweight = 0", "line 2, key `a.weight`: the weight is 0"),
            ("[a]\nWeight = 3", "line 2, key `a.Weight`: unknown field"),
            ("[a]\nmax_mem = 4GiB\n", "line 2, `max_mem = 4GiB`: "),
        ] {
            std::fs::write(&file, text).unwrap();
            let error = load_config::<Tenants>(Some(file.path())).unwrap_err().to_string();
            assert!(error.contains(expected) && error.lines().count() == 1, "{error}");
        }
    }

    #[test]
    fn unknown_key_error_names_line_and_key() {
        let error = format!("{:#}", load_example_config::<MasterConfig>("agent.toml").unwrap_err());
        assert!(error.contains("agent.toml") && error.contains("line 4") && error.contains("`cpus`"), "{error}");
    }
}
