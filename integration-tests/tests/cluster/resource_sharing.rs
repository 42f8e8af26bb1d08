//! Resource sharing between several apps on one cluster.

use crate::harness::*;

/// An app that runs for 500 s on eight cores, so that it cannot end while a test waits for its share.
const LONG_RUNNING_APP: [&str; 5] = ["firesteel", "example", "sleep", "20000", "200"];

fn start_eight_cores() -> Cluster {
    let mut cluster = Cluster::without_daemons();
    cluster.start_daemon(&["up", "--port", "0", "--agents", "2", "--cpus", "4", "--mem", "4g"]);
    cluster
}

#[test]
fn single_app_uses_all_cores_and_shares_by_weight() {
    let cluster = start_eight_cores();
    let first = cluster.submit_detached(&LONG_RUNNING_APP);
    cluster.wait_for_cores(&[(&first, 8.0)]);

    cluster.add_tenant(&["heavy", "--weight", "3"]);
    let second = cluster.submit_detached(&[&["--tenant", "heavy"][..], &LONG_RUNNING_APP].concat());
    cluster.wait_for_cores(&[(&first, 2.0), (&second, 6.0)]);

    cluster.run_cli(&["tenant", "set", "heavy", "--max-cpus", "8", "--weight", "none"]).expect_success();
    cluster.wait_for_cores(&[(&first, 4.0), (&second, 4.0)]);
    cluster.run_cli(&["kill", &second]).expect_success();
    cluster.wait_for_cores(&[(&first, 8.0)]);
}

#[test]
fn idle_app_keeps_executors_and_releases_cores() {
    let cluster = Cluster::with_agents(2);
    let id = cluster.submit_detached(&[TEST_APP, "lineage"]);
    cluster.wait_for_output(&id);
    cluster.wait_for_cores(&[(&id, 0.0)]);
    assert_eq!(cluster.list_json("executors").len(), 2);
}

#[test]
fn rdd_app_requesting_whole_agent_gets_executors() {
    let args = ["submit", "--cpus", "1", "--mem", "2g", "firesteel", "example", "sleep", "2", "1"];
    assert_eq!(Cluster::with_agents(1).run_cli(&args).expect_success(), "tasks\t2\n");
}

#[test]
fn ten_apps_on_one_core_all_finish() {
    let mut cluster = Cluster::without_daemons();
    cluster.start_daemon(&["up", "--port", "0", "--cpus", "1", "--mem", "256m"]);
    let apps = [(); 10].map(|()| cluster.submit_detached(&["firesteel", "example", "sleep", "3", "20"]));
    apps.iter().for_each(|id| assert_eq!(cluster.run_cli(&["logs", "-f", id]).expect_success(), "tasks\t3\n"));
    cluster.wait_for_idle_agents();
}

#[test]
fn long_tasks_park_for_new_app_and_resume() {
    let mut cluster = Cluster::without_daemons();
    cluster.start_daemon(&["up", "--port", "0", "--cpus", "2", "--mem", "2g"]);
    let first = cluster.submit_detached(&[TEST_APP, "long-tasks"]);
    wait_until("both tasks run", || (std::fs::read_dir(cluster.get_path("starts")).ok()?.count() == 2).then_some(()));

    assert_eq!(
        cluster.run_cli(&["submit", "firesteel", "example", "sleep", "4", "200"]).expect_success(),
        "tasks\t4\n"
    );
    cluster.run_cli(&["submit", "--cpus", "2", "sleep", "0.3"]).expect_success();
    cluster.write_file("stop", "");
    assert_eq!(cluster.run_cli(&["logs", "-f", &first]).expect_success(), "2\n");
    assert_eq!(cluster.list_json("tasks --all").iter().filter(|task| task["state"] == "TASK_FAILED").count(), 0);
}

#[test]
fn large_cache_spills_for_new_app_and_keeps_result() {
    let mut cluster = Cluster::without_daemons();
    cluster.start_daemon(&["up", "--port", "0", "--cpus", "1", "--mem", "768m"]);
    let first = cluster.submit_detached(&[TEST_APP, "big-cache", "1024"]);
    let first_result = cluster.wait_for_output(&first);
    let executor = cluster.list_json("executors").remove(0);
    assert!(
        executor["memory_bytes"].as_u64().unwrap() > 300 << 20,
        "the only app should lease the idle memory: {executor}"
    );

    cluster.write_file("stop", "");
    cluster.run_cli(&["submit", "--mem", "600m", TEST_APP, "allocate", "500"]).expect_success();
    cluster.write_file("continue", "");
    assert_eq!(cluster.run_cli(&["logs", "-f", &first]).expect_success(), first_result.repeat(2));
    assert!(
        cluster.list_json("tasks --all").iter().all(|task| task["executor"] == "1"),
        "the cache should not have been lost"
    );
}

#[test]
fn wait_reason_names_resource_and_holder() {
    let cluster = Cluster::with_agents(1);
    let holder = cluster.submit_detached(&["--cpus", "1", "sleep", "100"]);
    let waiting = [
        cluster.submit_detached(&["--cpus", "1", "true"]),
        cluster.submit_detached(&["firesteel", "example", "sleep", "1", "1"]),
    ];
    for id in &waiting {
        let reason =
            wait_until("the app has a wait reason", || cluster.get_app(id)["reason"].as_str().map(String::from));
        assert_contains_all(&reason, &["waiting for 1 cpu", &format!("{holder} of admin holds 1 cpu")]);
    }
    cluster.run_cli(&["kill", &holder]).expect_success();
    waiting.iter().for_each(|id| drop(cluster.run_cli(&["wait", id]).expect_success()));
}

#[test]
#[ignore = "needs Debian's openmpi-bin and libopenmpi-dev"]
fn an_mpi_gang_command_and_rdd_app_share_cluster() {
    let cluster = start_eight_cores();
    cluster.write_file("ranks.c", include_str!("../../programs/ranks.c"));
    run_to_completion(&mut cluster.build_command("mpicc", &["-o", "ranks", "ranks.c"])).expect_success();
    let rdd = cluster.submit_detached(&LONG_RUNNING_APP);
    cluster.wait_for_cores(&[(&rdd, 8.0)]);
    let command = cluster.submit_detached(&["--cpus", "1", "sleep", "100"]);
    let gang = cluster.submit_detached(&["firesteel", "example", "mpi", "3", "./ranks"]);

    assert_eq!(cluster.wait_for_output(&gang), "3 ranks sum to 3\n");
    cluster.wait_for_cores(&[(&command, 1.0), (&gang, 3.0), (&rdd, 4.0)]);
    cluster.write_file("stop", "");
    cluster.run_cli(&["wait", &gang]).expect_success();

    cluster.run_cli(&["kill", &rdd]).expect_success();
    assert_eq!(
        cluster.run_cli(&["submit", "firesteel", "example", "mpi", "6", "./ranks"]).expect_success(),
        "6 ranks sum to 15\n",
        "a gang should be able to span two agents"
    );
}
