//! The registry, which persists across master restarts: tenants, the weights and quotas of roles, apps, and agents.
//!
//! Format 1 is a redb file with up to four tables. `meta` maps `format` to 1, `port` to the last port used, and
//! `cluster` to a random id once one is needed. `groups` maps a name to a JSON [`Group`](super::state::Group), `apps`
//! maps an id to a JSON [`App`](super::state::App), and `agents` maps an id to a JSON
//! [`AgentRecord`](super::state::AgentRecord). A missing table counts as empty.

use super::state::{StoredRecords, Table, Write};
use anyhow::{Context, ensure};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};
use std::{fs::File, os::unix::fs::OpenOptionsExt, path::PathBuf};

const FORMAT: u64 = 1;
/// The cache is small, because the master reads the file only at startup.
const CACHE_BYTES: usize = 64 << 10;
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");

fn get_definition(table: Table) -> TableDefinition<'static, &'static str, &'static str> {
    TableDefinition::new(match table {
        Table::Groups => "groups",
        Table::Apps => "apps",
        Table::Agents => "agents",
    })
}

pub struct Registry {
    path: PathBuf,
    /// `None` after a failed write, because redb then rejects all writes until the file is reopened.
    database: Option<Database>,
}

impl Registry {
    /// Opens the file at `path`, or creates it.
    pub fn open(path: PathBuf) -> anyhow::Result<Self> {
        let mut registry = Self { path, database: None };
        registry.check_format().with_context(|| registry.describe_read_failure())?;
        Ok(registry)
    }

    pub fn describe_read_failure(&self) -> String {
        format!("cannot read the master's state in {}", self.path.display())
    }

    fn check_format(&mut self) -> anyhow::Result<()> {
        if !self.path.exists() {
            // The file is created under a temporary name, so that `path` never exists without a format number.
            let temporary_path = self.path.with_extension("new");
            let file =
                File::options().read(true).write(true).create(true).truncate(true).mode(0o600).open(&temporary_path)?;
            drop(file);
            self.database = Some(Database::builder().set_cache_size(CACHE_BYTES).create(&temporary_path)?);
            self.set_metadata("format", FORMAT)?;
            std::fs::rename(temporary_path, &self.path)?;
            File::open(self.path.with_file_name("."))?.sync_all()?;
        }
        let format = self.get_metadata("format")?.unwrap_or(0);
        ensure!(
            format == FORMAT,
            "the file has format {format}, and this version reads format {FORMAT}; run a newer firesteel"
        );
        Ok(())
    }

    fn get_or_open_database(&mut self) -> anyhow::Result<&Database> {
        Ok(match &mut self.database {
            Some(database) => database,
            closed => closed.insert(Database::builder().set_cache_size(CACHE_BYTES).open(&self.path)?),
        })
    }

    /// Runs `change` in a transaction, and commits that durably.
    fn write(&mut self, change: impl FnOnce(&WriteTransaction) -> anyhow::Result<()>) -> anyhow::Result<()> {
        let write_result = self.get_or_open_database().and_then(|database| {
            let transaction = database.begin_write()?;
            change(&transaction)?;
            Ok(transaction.commit()?)
        });
        write_result
            .inspect_err(|_| self.database = None)
            .with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub fn get_metadata(&mut self, name: &str) -> anyhow::Result<Option<u64>> {
        Ok(self.get_or_open_database()?.begin_read()?.open_table(META)?.get(name)?.map(|number| number.value()))
    }

    pub fn set_metadata(&mut self, name: &str, number: u64) -> anyhow::Result<()> {
        self.write(|transaction| Ok(transaction.open_table(META)?.insert(name, number).map(drop)?))
    }

    /// Returns a random id by which an autoscaler distinguishes its jobs from those of another cluster.
    pub fn get_or_create_cluster_id(&mut self) -> anyhow::Result<String> {
        let id = match self.get_metadata("cluster")? {
            Some(id) => id,
            None => {
                let id = rand::random::<u32>().into();
                self.set_metadata("cluster", id)?;
                id
            }
        };
        Ok(format!("{id:08x}"))
    }

    pub fn load_records(&mut self) -> anyhow::Result<StoredRecords> {
        let transaction = self.get_or_open_database()?.begin_read()?;
        let mut records = StoredRecords::default();
        for table in Table::ALL {
            let entries = match transaction.open_table(get_definition(table)) {
                Err(redb::TableError::TableDoesNotExist(_)) => continue,
                entries => entries?,
            };
            for entry in entries.iter()? {
                let (key, json) = entry?;
                records.apply_write(Write { table, key: key.value().into(), json: Some(json.value().into()) });
            }
        }
        Ok(records)
    }

    /// Commits `writes` atomically and durably.
    pub fn commit(&mut self, writes: &[Write]) -> anyhow::Result<()> {
        self.write(|transaction| {
            for table_writes in writes.chunk_by(|a, b| a.table == b.table) {
                let mut table = transaction.open_table(get_definition(table_writes[0].table))?;
                for Write { key, json, .. } in table_writes {
                    match json {
                        Some(json) => table.insert(key.as_str(), json.as_str())?,
                        None => table.remove(key.as_str())?,
                    };
                }
            }
            Ok(())
        })
    }

    /// Closes the file, so that the next commit must reopen it.
    #[cfg(test)]
    pub fn close_file(&mut self) {
        self.database = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::master::state::{AgentRecord, App, Group};
    use serde::{Serialize, de::DeserializeOwned};
    use serde_json::{Value, json};

    /// Parses the records of `table` as `T`, and returns them as a JSON list of key-value pairs.
    fn load_table<T: Serialize + DeserializeOwned>(registry: &mut Registry, table: Table) -> Value {
        json!(registry.load_records().unwrap().parse_table::<T>(table).unwrap())
    }

    #[test]
    fn reads_format_1_completely_and_rejects_newer_format() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("state.redb");
        let settings =
            json!({"weight": 3.0, "max_cpus": 8.0, "max_mem": 1024, "min_cpus": 0.5, "min_mem": null, "user": "u"});
        let group = json!({"settings": settings, "number": 1, "token_fingerprint": "ab"});
        let log_location = json!({"agent": {"value": "agent-1"}, "process": 7, "keep_bytes": 1024});
        let app = json!({
            "name": "n", "tenant": "research", "state": "running", "exit_code": null, "reason": null,
            "submitted_at": 1.5, "ended_at": null, "memory_limit": 4096, "killed": false,
            "program": {
                "command": {"value": "ls", "shell": false, "arguments": ["ls"]},
                "resources": {"cpus": 1.0, "memory_bytes": 1048576}, "retries": 2, "submitted_under": "ab",
            },
            "token_fingerprint": "cd", "frameworks": [{"user": "", "name": "f", "id": {"value": "framework-1"}}],
            "agents": [{"value": "agent-1"}], "uploads": ["ef"], "attempts": [log_location], "executor_logs": {"1": log_location},
        });
        let mut registry = Registry::open(path.clone()).unwrap();
        registry
            .commit(&[
                Write::new(Table::Groups, "research", Some(&group)),
                Write::new(Table::Apps, "app-1", Some(&app)),
            ])
            .unwrap();
        drop(registry);

        let mut registry = Registry::open(path.clone()).unwrap();
        assert_eq!(load_table::<Group>(&mut registry, Table::Groups), json!([["research", group]]));
        assert_eq!(load_table::<App>(&mut registry, Table::Apps), json!([["app-1", app]]));
        assert_eq!(load_table::<AgentRecord>(&mut registry, Table::Agents), json!([]));
        let agent = json!({
            "hostname": "h", "address": "10.0.0.2:7", "job": "slurm 1", "total": {"cpus": 1.0, "memory_bytes": 1048576},
            "drain": {"mark_gone": true, "deadline_at": 2.5},
            "departure": {"is_confirmed": false, "reason": "r", "left_at": 1.5},
        });
        registry
            .commit(&[
                Write::new(Table::Agents, "agent-1", Some(&agent)),
                Write::new(Table::Apps, "app-1", None::<&Value>),
            ])
            .unwrap();
        assert_eq!(load_table::<AgentRecord>(&mut registry, Table::Agents), json!([["agent-1", agent]]));
        assert_eq!(load_table::<App>(&mut registry, Table::Apps), json!([]));

        registry.set_metadata("format", 2).unwrap();
        drop(registry);
        assert!(format!("{:#}", Registry::open(path).err().unwrap()).contains("the file has format 2"));
    }
}
