//! Real masters, agents, drivers and executors on loopback. Each test has a cluster of its own.

mod activity;
mod apps;
mod browser;
mod chaos;
mod cli;
mod daemons;
mod docs;
mod examples;
mod faults;
mod harness;
mod http;
mod isolation;
mod mesos;
mod models;
mod operator;
mod restarts;
mod sharing;
mod shell;
mod shell_terminal;
mod status_page;
mod storage;
mod tenants;
mod terminal;
mod wide;
