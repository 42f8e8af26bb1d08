//! The `tenant` command.

use anyhow::Context;
use firesteel_examples::example;
use firesteel_protocol::api::{Tenant, TenantSettings, TenantToken};
use firesteel_protocol::{Client, Cpus, Size};
use firesteel_resource_manager::config::{self, Tenants};
use std::io::{self, Write};
use std::{path::PathBuf, str::FromStr};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add a tenant, and print its token
    #[command(after_help = example!("tenant add research --weight 3 --max-mem 16GiB"))]
    Add(TenantArgs),
    /// Change some of a tenant's settings; `none` removes one
    #[command(after_help = example!("tenant set research --max-cpus 8 --max-mem none"))]
    Set(TenantArgs),
    /// Add or replace the tenants that a TOML file describes
    #[command(after_help = example!("tenant apply config/tenants.toml"))]
    Apply { file: PathBuf },
    /// Revoke a tenant's token, and print a new one; `admin` is the administrator
    #[command(after_help = example!("tenant token research"))]
    Token {
        #[arg(value_parser = parse_tenant_name)]
        parse_tenant_name: String,
    },
    /// Revoke a tenant's token; its running apps continue
    #[command(after_help = example!("tenant revoke research"))]
    Revoke {
        #[arg(value_parser = parse_tenant_name)]
        parse_tenant_name: String,
    },
}

#[derive(clap::Args)]
pub struct TenantArgs {
    /// Letters, digits and -_.
    #[arg(value_parser = parse_tenant_name)]
    parse_tenant_name: String,
    /// The tenant's share relative to other tenants [default: 1]
    #[arg(long)]
    weight: Option<Setting<f64>>,
    /// The maximum total cores of the tenant's apps
    #[arg(long, value_name = "CPUS")]
    max_cpus: Option<Setting<Cpus>>,
    /// The maximum total memory of the tenant's apps
    #[arg(long, value_name = "SIZE")]
    max_mem: Option<Setting<Size>>,
    /// The cores that are guaranteed to the tenant
    #[arg(long, value_name = "CPUS")]
    min_cpus: Option<Setting<Cpus>>,
    /// The memory that is guaranteed to the tenant
    #[arg(long, value_name = "SIZE")]
    min_mem: Option<Setting<Size>>,
    /// Under a root agent, the Unix user that the tenant's apps run as [default: a dedicated user id]
    #[arg(long)]
    user: Option<Setting<String>>,
    /// Under a non-root agent, a directory that the tenant may read; may be repeated, and replaces the previous list
    #[arg(long, value_name = "DIR", value_parser = parse_allowed_path)]
    read_only: Vec<Setting<String>>,
    /// Under a non-root agent, a directory that the tenant may read and write; may be repeated, and replaces the
    /// previous list
    #[arg(long, value_name = "DIR", value_parser = parse_allowed_path)]
    read_write: Vec<Setting<String>>,
}

/// Checks only that the name is safe in a URL path. The master performs the full validation.
fn parse_tenant_name(text: &str) -> Result<String, String> {
    let has_valid_characters =
        text.chars().all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character));
    let is_valid = has_valid_characters && text.starts_with(|first: char| first.is_ascii_alphanumeric());
    if is_valid { Ok(text.into()) } else { Err(format!("{text:?} cannot name a tenant; use letters, digits and -_.")) }
}

/// Parses `text` as an absolute path, or as `none`. The path need not exist on this host.
fn parse_allowed_path(text: &str) -> anyhow::Result<Setting<String>> {
    let Setting(Some(path)) = text.parse::<Setting<PathBuf>>()? else { return Ok(Setting(None)) };
    let path = if path.is_relative() { path.canonicalize().or_else(|_| std::path::absolute(&path))? } else { path };
    Ok(Setting(Some(path.to_str().context("the absolute path is not UTF-8; rename the directory")?.into())))
}

/// A flag's value, where `none` removes the setting.
#[derive(Clone)]
struct Setting<T>(Option<T>);

impl<T: FromStr> FromStr for Setting<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        Ok(Self((text != "none").then(|| text.parse()).transpose()?))
    }
}

impl TenantArgs {
    fn apply_to_settings(self, current: TenantSettings) -> TenantSettings {
        fn merge_setting<T>(flag_value: Option<Setting<T>>, current: Option<T>) -> Option<T> {
            flag_value.map_or(current, |setting| setting.0)
        }
        fn merge_list(flag_value: Vec<Setting<String>>, current: Vec<String>) -> Vec<String> {
            if flag_value.is_empty() {
                current
            } else {
                flag_value.into_iter().filter_map(|setting| setting.0).collect()
            }
        }
        TenantSettings {
            weight: merge_setting(self.weight, current.weight),
            max_cpus: merge_setting(self.max_cpus, current.max_cpus),
            max_mem: merge_setting(self.max_mem, current.max_mem),
            min_cpus: merge_setting(self.min_cpus, current.min_cpus),
            min_mem: merge_setting(self.min_mem, current.min_mem),
            user: merge_setting(self.user, current.user),
            read_only: merge_list(self.read_only, current.read_only),
            read_write: merge_list(self.read_write, current.read_write),
        }
    }
}

impl Command {
    pub async fn run(self, master: &Client) -> anyhow::Result<()> {
        let build_path = |name: &str| format!("/api/tenants/{name}");
        let print_token = |issued: TenantToken| writeln!(io::stdout(), "{}", issued.token.reveal());
        match self {
            Self::Add(settings) => print_token(
                master
                    .post(
                        &build_path(&settings.parse_tenant_name),
                        &settings.apply_to_settings(TenantSettings::default()),
                    )
                    .await?,
            )?,
            Self::Token { parse_tenant_name: name } => {
                print_token(master.post(&format!("{}/token", build_path(&name)), &()).await?)?
            }
            Self::Revoke { parse_tenant_name: name } => master.delete(&format!("{}/token", build_path(&name))).await?,
            Self::Set(settings) => {
                let tenants: Vec<Tenant> = master.list("/api/tenants").await?;
                let Some(current) = tenants.into_iter().find(|tenant| tenant.name == settings.parse_tenant_name) else {
                    anyhow::bail!(
                        "there is no tenant {}; add it with `firesteel tenant add`",
                        settings.parse_tenant_name
                    );
                };
                master.put(&build_path(&current.name), &settings.apply_to_settings(current.settings)).await?;
            }
            Self::Apply { file } => {
                for (tenant, settings) in config::load_config::<Tenants>(Some(&file))? {
                    master
                        .put(&build_path(&parse_tenant_name(&tenant).map_err(anyhow::Error::msg)?), &settings)
                        .await?;
                }
            }
        }
        Ok(())
    }
}
