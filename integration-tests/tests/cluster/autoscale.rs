//! `firesteel autoscale` on real Slurm and Nomad servers, each in its own network namespace. No Firesteel process runs
//! as root.

use crate::harness::*;
use rustix::process::Signal;
use serde_json::{Value, json};

struct AutoscaledCluster {
    cluster: Cluster,
    cluster_manager: &'static str,
}

impl AutoscaledCluster {
    fn new(cluster_manager: &'static str) -> Self {
        let mut cluster = Cluster::unprivileged_without_daemons().on_host("localhost");
        cluster.variables.push(("SLURM_CONF", format!("{HOST_ROOT}/bin/slurm.d/slurm.conf")));
        cluster.start_service(cluster_manager);
        cluster.start_daemon(&["master"]);
        cluster.write_file("words.txt", "steel flint steel\n");
        Self { cluster, cluster_manager }
    }

    fn start_autoscaler(&mut self, options: &str) {
        let command_line = format!("autoscale {} --idle-timeout 2s {options}", self.cluster_manager);
        self.cluster.start_daemon(&Vec::from_iter(command_line.split(' ')));
    }

    fn stop_autoscaler(&mut self, stop_signal: Signal) {
        let mut autoscaler = self.cluster.daemons.pop().unwrap();
        send_signal(autoscaler.id(), stop_signal);
        wait_for_child(&mut autoscaler);
    }

    /// Returns the number of jobs that the cluster manager lists as pending or running.
    fn count_live_jobs(&self) -> usize {
        let (program, arguments) = if self.cluster_manager == "slurm" {
            ("squeue", &["--noheader"][..])
        } else {
            ("nomad", &["job", "status"][..])
        };
        let listing = run_to_completion(&mut self.cluster.build_command(program, arguments)).expect_success();
        listing.lines().filter(|line| line.contains("firestee") && !line.contains("dead")).count()
    }

    fn wait_until_empty(&self) {
        wait_until("no agent or job remains", || {
            (self.cluster.list_json("agents").is_empty() && self.count_live_jobs() == 0).then_some(())
        });
    }

    fn wait_for_pool(&self, description: &str, predicate: impl Fn(&Value) -> bool) -> Value {
        wait_until(description, || Some(self.cluster.get_json("/api/pools")[0].clone()).filter(&predicate))
    }

    fn submit_word_count(&self) -> String {
        self.cluster.submit_detached(&["firesteel", "example", "wordcount", "words.txt"])
    }
}

fn assert_scales_up_and_down(cluster_manager: &'static str) {
    let mut deployment = AutoscaledCluster::new(cluster_manager);
    deployment.start_autoscaler("--max-agents 2 --mem 600MiB");
    assert_eq!(deployment.count_live_jobs(), 0);
    assert_contains_all(
        &deployment.cluster.run_cli(&["logs", "-f", &deployment.submit_word_count()]).expect_success(),
        &["steel\t2", "flint\t1"],
    );
    deployment.wait_until_empty();

    // Demand exceeds `--max-agents`, and the limit must hold across a crash of the autoscaler.
    let id = deployment.cluster.submit_detached(&["firesteel", "example", "sleep", "16", "600000"]);
    deployment.wait_for_pool("both agents run", |pool| pool["running_jobs"] == 2);
    deployment.stop_autoscaler(Signal::KILL);
    deployment.start_autoscaler("--max-agents 2 --mem 600MiB");
    deployment.cluster.wait_for_cores(&[(&id, 2.0)]);
    let offered =
        deployment.cluster.list_json("agents").into_iter().map(|agent| json!([agent["cpus"], agent["memory_bytes"]]));
    assert_eq!((Vec::from_iter(offered), deployment.count_live_jobs()), (vec![json!([1.0, 600 << 20]); 2], 2));

    // Idle agents exit without the autoscaler.
    deployment.stop_autoscaler(Signal::KILL);
    deployment.cluster.run_cli(&["kill", &id]).expect_success();
    deployment.wait_until_empty();
}

fn assert_failures_are_reported_and_cleaned_up(
    cluster_manager: &'static str,
    unschedulable_options: &str,
    expected_reason: &str,
) {
    let mut deployment = AutoscaledCluster::new(cluster_manager);
    let id = deployment.submit_word_count();
    deployment.start_autoscaler("--max-agents 1 --program /no/such/firesteel");
    let pool = deployment.wait_for_pool("the autoscaler backs off", |pool| pool["retry_seconds"].as_f64() > Some(2.0));
    assert_contains_all(pool["problem"].as_str().unwrap(), &["failed", "/no/such/firesteel"]);
    assert_contains_all(
        &deployment.cluster.run_curl(&deployment.cluster.get_token(), "/", &[]).1,
        &["Autoscaling", "/no/such/firesteel"],
    );
    assert_contains_all(deployment.cluster.get_app(&id)["reason"].as_str().unwrap(), &["/no/such/firesteel"]);
    deployment.stop_autoscaler(Signal::TERM);

    // The autoscaler finds its pending job again after a crash, and cancels the job on a clean shutdown.
    for stop_signal in [Signal::KILL, Signal::TERM] {
        deployment.start_autoscaler(&format!("--max-agents 3 {unschedulable_options}"));
        deployment.wait_for_pool("the pool reports why the job is pending", |pool| {
            pool["problem"].as_str().is_some_and(|message| message.contains(expected_reason))
        });
        assert_eq!(deployment.count_live_jobs(), 1);
        deployment.stop_autoscaler(stop_signal);
    }
    deployment.wait_until_empty();
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn slurm_scales_up_from_zero_and_back() {
    assert_scales_up_and_down("slurm");
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn nomad_scales_up_from_zero_and_back() {
    assert_scales_up_and_down("nomad");
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn slurm_failures_are_reported_and_cleaned_up() {
    assert_failures_are_reported_and_cleaned_up("slurm", "-- --begin=now+1hour", "BeginTime");
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn nomad_failures_are_reported_and_cleaned_up() {
    assert_failures_are_reported_and_cleaned_up("nomad", "--mem 1024GiB", "memory exhausted");
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn agent_near_time_limit_migrates_blocks() {
    let mut deployment = AutoscaledCluster::new("slurm");
    deployment.start_autoscaler("--max-agents 2 --mem 600MiB -- --partition=none");
    let mut app = deployment.cluster.build_command(MULTI_HOST_APP, &["spread", "1", "local-checkpoint"]);
    let app = app
        .env("FIRESTEEL_MASTER", deployment.cluster.read_address())
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    deployment.cluster.daemons.insert(2, app);
    deployment.wait_for_pool("sbatch rejects the job", |pool| {
        pool["problem"].as_str().is_some_and(|message| message.contains("invalid partition"))
    });
    deployment.stop_autoscaler(Signal::TERM);

    // The drain then lasts 10 s, in which Slurm must start a replacement agent even on a loaded machine.
    deployment.start_autoscaler("--max-agents 2 --mem 600MiB --time-limit 70s");
    let first_agent_id =
        wait_until("an executor runs", || deployment.cluster.list_json("executors").pop())["agent"].clone();
    wait_until("the executor's agent has exited", || {
        (!deployment.cluster.list_ids("agents").contains(&first_agent_id)).then_some(())
    });
    deployment.cluster.write_file("continue", "");
    let output = std::io::read_to_string(deployment.cluster.daemons[2].stdout.take().unwrap()).unwrap();
    assert!(output.ends_with("\n1128\n"), "{output}");
    deployment.wait_until_empty();
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn join_token_is_in_nomad_variable_and_not_in_job() {
    let mut deployment = AutoscaledCluster::new("nomad");
    let app_id = deployment.cluster.submit_detached(&["sleep", "600"]);
    deployment.start_autoscaler("--max-agents 1 --mem 600MiB");
    wait_until("an agent joins", || deployment.cluster.list_json("agents").pop());
    let join_response = deployment.cluster.get_json("/api/join-token");
    let token = join_response["token"].as_str().unwrap();
    let read_api = |path: &str| {
        run_to_completion(&mut deployment.cluster.build_command("nomad", &["operator", "api", "-X", "GET", path]))
            .expect_success()
    };
    let read_first_id = |path| serde_json::from_str::<Value>(&read_api(path)).unwrap()[0]["ID"].take();

    let job_id = read_first_id("/v1/jobs");
    let job_id = job_id.as_str().unwrap();
    let allocation_id = read_first_id("/v1/allocations");
    for path in [format!("/v1/job/{job_id}"), format!("/v1/allocation/{}", allocation_id.as_str().unwrap())] {
        let description = read_api(&path);
        assert!(description.contains("raw_exec") && !description.contains(token), "{path}: {description}");
    }
    assert_contains_all(&read_api(&format!("/v1/var/nomad/jobs/{job_id}")), &[token]);

    deployment.cluster.run_cli(&["kill", &app_id]).expect_success();
    wait_until("the variable is purged", || (read_api("/v1/vars").trim() == "[]").then_some(()));
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn nomad_variable_of_garbage_collected_job_is_purged() {
    let mut deployment = AutoscaledCluster::new("nomad");
    let run_nomad = |cluster: &Cluster, arguments: &[&str]| {
        run_to_completion(&mut cluster.build_command("nomad", arguments)).expect_success()
    };
    let cluster_id = deployment.cluster.get_json("/api/join-token")["cluster"].take();
    let [own_path, other_pool_path] = ["nomad", "nomad-2"]
        .map(|pool| format!("nomad/jobs/firesteel-{}-{pool}_0123abcd", cluster_id.as_str().unwrap()));
    for path in [&own_path, &other_pool_path] {
        run_nomad(&deployment.cluster, &["var", "put", "-out=none", path, "FIRESTEEL_TOKEN=secret"]);
    }
    let list_variables = |cluster: &Cluster| run_nomad(cluster, &["operator", "api", "-X", "GET", "/v1/vars"]);
    deployment.start_autoscaler("--max-agents 1");
    wait_until("the variable is purged", || (!list_variables(&deployment.cluster).contains(&own_path)).then_some(()));
    deployment.stop_autoscaler(Signal::TERM);
    assert_contains_all(&list_variables(&deployment.cluster), &[&other_pool_path]);
}

/// Starts a master whose PATH has `mocks`, each a program name and the shell script that replaces it.
fn start_master_with_mocks(mocks: &[(&str, &str)]) -> Cluster {
    let cluster = Cluster::with_separate_daemons(0);
    for (program, script) in mocks {
        cluster.write_file(program, format!("#!/bin/sh\n{script}\n"));
        // Execute a copy made by `install`. Another test's fork could have inherited this process's write descriptor
        // for the original, which causes ETXTBSY.
        run_to_completion(&mut cluster.build_command("install", &[program, "../bin"])).expect_success();
    }
    cluster
}

#[test]
fn shutdown_attempts_every_removal_after_one_fails() {
    let mut cluster = start_master_with_mocks(&[
        ("squeue", "echo '1|PENDING|None|'; echo '2|PENDING|None|'"),
        ("scancel", "echo $2 >>cancellations; [ $2 != 1 ]"),
    ]);
    cluster.start_daemon(&["autoscale", "slurm", "--max-agents", "2"]);
    send_signal(cluster.daemons[1].id(), Signal::TERM);
    assert_eq!(cluster.daemons[1].wait().unwrap().code(), Some(1));
    let cancellations = std::fs::read_to_string(cluster.get_path("cancellations")).unwrap();
    assert!(cancellations.ends_with("1\n2\n"), "{cancellations}");
}

/// Runs the autoscaler against `mocks`, shell scripts that accept each submission and list no job.
fn assert_max_agents_holds_with_empty_listing(cluster_manager: &str, mocks: &[(&str, &str)]) {
    let mut cluster = start_master_with_mocks(mocks);
    cluster.submit_detached(&["true"]);
    cluster.start_daemon(&["autoscale", cluster_manager, "--max-agents", "1"]);
    let count_lines = |file| std::fs::read_to_string(cluster.get_path(file)).unwrap_or_default().lines().count();
    wait_until("a job is submitted", || (count_lines("submissions") > 0).then_some(()));
    let listing_count = count_lines("listings");
    wait_until("two more polling cycles have begun", || (count_lines("listings") >= listing_count + 2).then_some(()));
    assert_eq!(count_lines("submissions"), 1);
    assert_contains_all(
        cluster.get_json("/api/pools")[0]["problem"].as_str().unwrap(),
        &["is not listed", "--max-agents"],
    );
}

#[test]
fn max_agents_holds_when_slurm_does_not_list_a_job() {
    let mocks = [("sbatch", "echo >>submissions; echo \"$$;other\""), ("squeue", "echo >>listings")];
    assert_max_agents_holds_with_empty_listing("slurm", &mocks);
}

#[test]
fn max_agents_holds_when_nomad_does_not_list_a_job() {
    let script = "case $2 in run) echo >>submissions ;; api) echo >>listings; echo [] ;; esac";
    assert_max_agents_holds_with_empty_listing("nomad", &[("nomad", script)]);
}
