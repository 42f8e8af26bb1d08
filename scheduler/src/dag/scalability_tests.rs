//! Runs the scheduler with up to a thousand fake executors. bench/README.md describes the measurement.

use super::fixtures::*;
use super::*;
use firesteel_executor::messages::{TaskMetrics, TaskStatusUpdate};
use std::collections::VecDeque;

/// Runs a shuffle with `partition_count` map tasks and as many reduce tasks, and handles `batch_size` status updates
/// between two launches, as the driver does. Returns the number of map output locations that were sent.
fn run_shuffle(executor_count: u64, partition_count: usize, batch_size: usize) -> usize {
    let (mut scheduler, now) = (Scheduler::default(), Instant::now());
    scheduler.event_log = Some(EventLog::new(now, 0.0));
    for id in (0..executor_count).map(ExecutorId) {
        scheduler.handle_event(
            now,
            Event::ExecutorRegistered { peer: BlockManagerId::without_address(id), host: format!("host-{id}") },
        );
        scheduler.handle_event(now, Event::FromExecutor(id, FromExecutor::SlotCount(4)));
    }
    let job = Job {
        max_result_bytes: u64::MAX,
        ..create_job(9, &create_shuffled_rdd(&create_source_rdd(partition_count), partition_count))
    };
    scheduler.handle_event(now, Event::JobSubmitted(JobId(1), job));
    let (mut running, mut locations_sent) = (VecDeque::new(), 0);
    loop {
        scheduler.launch_tasks(now);
        std::hint::black_box(scheduler.compute_demand(now));
        for effect in scheduler.effects.drain(..) {
            match effect {
                Effect::Send(executor_id, ToExecutor::LaunchTask(task)) => running.push_back((executor_id, task.id)),
                Effect::Send(_, ToExecutor::MapOutputs(_, locations)) => {
                    locations_sent += locations.iter().map(|(_, map_outputs)| map_outputs.len()).sum::<usize>();
                }
                Effect::JobEnded(_, results) => {
                    assert_eq!(
                        (results.unwrap().len(), scheduler.metrics.tasks),
                        (partition_count, 2 * partition_count as u64)
                    );
                    return locations_sent;
                }
                _ => {}
            }
        }
        assert!(!running.is_empty(), "the job is unfinished, but no task is running");
        for (executor, task) in Vec::from_iter(running.drain(..batch_size.min(running.len()))) {
            let task_metrics = TaskMetrics { elapsed: Duration::from_secs(1), ..TaskMetrics::default() };
            let status_update = TaskStatusUpdate { task, outcome: Ok(vec![0; 8].into()), metrics: task_metrics };
            scheduler.handle_event(now, Event::FromExecutor(executor, FromExecutor::TaskFinished(status_update)));
        }
    }
}

#[test]
fn map_output_locations_are_sent_once_per_executor() {
    assert_eq!(run_shuffle(20, 200, 7), 20 * 200);
}

#[test]
#[ignore = "a benchmark"]
fn benchmark_thousand_executors() {
    for (executor_count, batch_size) in [(10, 1), (10, 266), (1000, 1), (1000, 1256)] {
        let start = Instant::now();
        assert_eq!(run_shuffle(executor_count, 10_000, batch_size), executor_count as usize * 10_000);
        println!("{executor_count} executors, {batch_size} reports at a time: {:.1?} a task", start.elapsed() / 20_000);
    }
}
