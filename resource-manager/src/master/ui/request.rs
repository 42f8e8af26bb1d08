//! The caller and parameters of a status page request. The URL determines everything that a view shows.

use crate::master::state::Caller;
use std::{collections::BTreeMap, net::SocketAddr, str::FromStr};

/// The field of the sign-in form that carries the query of the requested view.
pub const QUERY_FIELD: &str = "query";

pub struct PageRequest {
    pub caller: Caller,
    pub path: String,
    pub query: BTreeMap<String, String>,
    pub is_refresh: bool,
    /// False under `--no-auth`, which has no sign-in.
    pub can_sign_out: bool,
    pub now: f64,
    /// The master's address for clients on its own host.
    pub master_address: SocketAddr,
}

impl PageRequest {
    pub fn get_parameter(&self, name: &str) -> &str {
        self.query.get(name).map_or("", String::as_str)
    }

    pub fn parse_parameter<T: FromStr>(&self, name: &str) -> Option<T> {
        self.get_parameter(name).parse().ok()
    }

    /// Returns this view's URL with `changes` applied. An empty value removes a parameter. The `page` parameter is
    /// reset unless `changes` sets it.
    pub fn build_url(&self, changes: &[(&str, &str)]) -> String {
        let retained =
            self.query.iter().map(|(name, value)| (name.as_str(), value.as_str())).filter(|(name, _)| *name != "page");
        let mut query = BTreeMap::from_iter(retained.chain(changes.iter().copied()));
        query.retain(|_, value| !value.is_empty());
        let query = serde_urlencoded::to_string(query).expect("a map of strings is a valid query");
        if query.is_empty() { self.path.clone() } else { format!("{}?{query}", self.path) }
    }

    /// Returns the URL of tab `name` of this view, with only `parameters` and the current `driver` parameter.
    pub fn build_tab_url(&self, name: &str, parameters: &[(&str, &str)]) -> String {
        let cleared = self.query.keys().filter(|name| *name != "driver").map(|name| (name.as_str(), ""));
        self.build_url(&Vec::from_iter(cleared.chain([("tab", name)]).chain(parameters.iter().copied())))
    }
}
