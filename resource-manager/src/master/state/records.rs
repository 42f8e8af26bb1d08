//! The records that the state machine writes, and from which it is restored.

use serde::{Serialize, de::DeserializeOwned};
use std::collections::BTreeMap;

/// A table that maps string keys to JSON values.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub enum Table {
    /// The tenants, and the roles that have a weight or a quota, by name.
    Groups,
    Apps,
    Agents,
}

impl Table {
    pub const ALL: [Self; 3] = [Self::Groups, Self::Apps, Self::Agents];
}

/// Replaces or removes one record.
#[derive(Clone, PartialEq, Debug)]
pub struct Write {
    pub table: Table,
    pub key: String,
    /// `None` removes the record.
    pub json: Option<String>,
}

impl Write {
    pub fn new(table: Table, key: &str, record: Option<&impl Serialize>) -> Self {
        let json = record.map(|record| serde_json::to_string(record).expect("a record's maps have string keys"));
        Self { table, key: key.into(), json }
    }
}

/// The contents of all tables, in memory.
#[derive(Clone, Default)]
pub struct StoredRecords(BTreeMap<Table, BTreeMap<String, String>>);

impl StoredRecords {
    pub fn apply_write(&mut self, write: Write) {
        let records = self.0.entry(write.table).or_default();
        match write.json {
            Some(json) => records.insert(write.key, json),
            None => records.remove(&write.key),
        };
    }

    /// Parses the records of `table`, and returns them in key order.
    pub fn parse_table<T: DeserializeOwned>(&self, table: Table) -> serde_json::Result<Vec<(String, T)>> {
        let records = self.0.get(&table).into_iter().flatten();
        records.map(|(key, json)| Ok((key.clone(), serde_json::from_str(json)?))).collect()
    }
}
