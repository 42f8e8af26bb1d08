//! Tests of the runtime's files, on a master in this process.

use super::uploads::CLEANUP_INTERVAL;
use crate::agent_protocol::{AgentSnapshot, AgentToMaster, TerminationReason};
use crate::config::MasterConfig;
use crate::master::Master;
use crate::master::state::tests::{create_registration, create_submission};
use crate::master::state::{App, Caller, Table};
use bytes::Bytes;
use firesteel_protocol::api::LogStream;
use firesteel_protocol::{ProgramHash, StateDirectory};
use std::{fs, io, time::Instant};

async fn start_master(home: &StateDirectory) -> Master {
    Master::start(home, &MasterConfig { port: 0, ..MasterConfig::default() }).await.unwrap()
}

async fn upload_text(master: &Master, text: &'static str) -> ProgramHash {
    let content = futures_util::stream::iter([io::Result::Ok(Bytes::from(text))]);
    master.shared.store_program("research", content).await.unwrap()
}

#[tokio::test]
async fn uploads_are_scanned_once_per_interval() {
    let directory = tempfile::tempdir().unwrap();
    let master = start_master(&StateDirectory::new(&directory)).await;
    let may_use = |hash| master.shared.read(|state| state.may_use_upload("research", hash));
    // This moves the next cleanup far beyond the duration of the test.
    let last_cleanup_at = Instant::now() + 1000 * CLEANUP_INTERVAL;
    master.shared.clean_up_uploads_if_due(last_cleanup_at).await;

    let deleted = upload_text(&master, "a").await;
    fs::remove_file(master.shared.programs.find(&deleted).unwrap()).unwrap();
    let retained = upload_text(&master, "b").await;
    assert_eq!([&deleted, &retained].map(may_use), [true, true]);

    master.shared.clean_up_uploads_if_due(last_cleanup_at + CLEANUP_INTERVAL).await;
    assert_eq!([&deleted, &retained].map(may_use), [false, true]);
    let stored_hashes = Vec::from_iter(master.shared.upload_owner_files.list_owners().map(|owner| owner.hash));
    assert_eq!(stored_hashes, [retained.to_string()]);
}

#[tokio::test]
async fn logs_are_trimmed_while_commits_fail() {
    let directory = tempfile::tempdir().unwrap();
    let home = StateDirectory::new(&directory);
    let master = start_master(&home).await;
    let shared = &master.shared;
    let _stream = shared.register_agent(create_registration("agent", AgentSnapshot::default())).unwrap();
    let caller = Caller::administrator();
    let app = shared.commit_proposal(|state| state.propose_submission(&caller, create_submission(0), None)).unwrap();
    let process = shared.read(|state| state.apps[&app].attempts[0].process);
    let report = AgentToMaster::ProcessTerminated(process, TerminationReason::SubscribeTimedOut);
    shared.apply_event(|state| state.handle_agent_reports(&"agent".into(), vec![report])).unwrap();
    fs::create_dir_all(shared.logs.get_app_directory(&app)).unwrap();
    fs::write(shared.logs.get_log_path(&app, process, LogStream::Stdout), vec![b'x'; 1 << 20]).unwrap();

    // Each commit fails until the file is renamed back.
    let hidden_file = directory.path().join("hidden");
    shared.lock().registry.close_file();
    fs::rename(home.state_file(), &hidden_file).unwrap();
    shared.trim_ended_logs(1);
    assert!(shared.logs.measure_process_bytes(&app, process) < 256 << 10);

    fs::rename(hidden_file, home.state_file()).unwrap();
    shared.begin_shutdown();
    let apps = shared.lock().registry.load_records().unwrap().parse_table::<App>(Table::Apps).unwrap();
    assert_eq!(apps[0].1.attempts[0].keep_bytes, 64 << 10);
}
