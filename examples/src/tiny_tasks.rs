//! Measures the scheduling overhead, with tasks that do no work.

use crate::Stopwatch;
use firesteel::{Context, Result};

const TASK_COUNT: usize = 10_000;
const JOB_COUNT: usize = 500;

pub fn run(sc: &Context, stopwatch: &mut Stopwatch) -> Result<()> {
    let run_job = |task_count| sc.parallelize_into(0..task_count, task_count).count();
    run_job(TASK_COUNT)?;
    (0..JOB_COUNT).try_for_each(|_| run_job(2).map(drop))?;

    stopwatch.finish_lap();
    let task_count = run_job(TASK_COUNT)?;
    let seconds = stopwatch.finish_lap();
    stopwatch.record_metric("tasks_per_s", task_count as f64 / seconds);
    let mut job_count = 0;
    for _ in 0..JOB_COUNT {
        job_count += run_job(2)? / 2;
        stopwatch.record_iteration();
    }
    println!("tasks\t{task_count}\njobs\t{job_count}");
    Ok(())
}
