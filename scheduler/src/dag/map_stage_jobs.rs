//! Jobs that only complete a shuffle and return its sizes. Such a job has no result stage, and waits for the map stage
//! that all jobs share.

use super::{JobId, Scheduler};
use crate::Error;
use crate::lineage::Shuffle;
use firesteel_executor::codec;
use firesteel_executor::messages::{ShuffleId, StageId};
use std::{sync::Arc, time::Instant};

impl Scheduler {
    pub(super) fn submit_map_stage_job(&mut self, now: Instant, job: JobId, shuffle: &Arc<Shuffle>) {
        self.map_stage_jobs.insert(job, shuffle.id);
        if self.map_output_tracker.is_shuffle_complete(shuffle) {
            return self.finish_map_stage_jobs(shuffle);
        }
        let stage = self.get_or_add_map_stage(shuffle.clone());
        self.record_job_stage(job, stage);
        self.activate_stages(now, vec![stage]);
    }

    /// Returns whether a map stage job waits for stage `id`.
    pub(super) fn has_map_stage_job(&self, id: StageId) -> bool {
        self.map_stage_jobs.values().any(|shuffle| self.map_stages.get(shuffle) == Some(&id))
    }

    /// Ends the jobs of the complete `shuffle`. Their only result is its encoded statistics.
    pub(super) fn finish_map_stage_jobs(&mut self, shuffle: &Shuffle) {
        for job in self.take_map_stage_jobs(shuffle.id) {
            let statistics = codec::encode(&self.map_output_tracker.get_statistics(shuffle));
            self.end_job_once_replicated(job, vec![statistics.expect("statistics hold only numbers and bytes").into()]);
        }
    }

    /// Removes and returns the jobs that wait for `shuffle`. The caller must end them.
    pub(super) fn take_map_stage_jobs(&mut self, shuffle: ShuffleId) -> Vec<JobId> {
        self.map_stage_jobs.extract_if(.., |_, id| *id == shuffle).map(|(job, _)| job).collect()
    }

    /// Fails each map stage job for which `get_error` returns an error. The caller must then call
    /// [`replan_jobs`](Self::replan_jobs).
    pub(super) fn abort_map_stage_jobs(&mut self, get_error: impl Fn(JobId) -> Option<Error>) {
        for job in Vec::from_iter(self.map_stage_jobs.keys().copied()) {
            if let Some(error) = get_error(job) {
                self.map_stage_jobs.remove(&job);
                self.end_job(job, Err(error));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::MapOutputStatistics;
    use crate::dag::{fixtures::*, test_harness::*, *};
    use crate::lineage::Dependency;
    use firesteel_executor::{codec, messages::MapStatus};

    fn submit_map_stage(harness: &mut TestHarness, job_id: u64, reduced: &RddDescriptor) -> JobId {
        let Dependency::Wide(shuffle) = &reduced.layout.dependencies[0] else { panic!("the RDD reads no shuffle") };
        harness.apply_event(Event::MapStageSubmitted {
            job: JobId(job_id),
            shuffle: shuffle.clone(),
            description: None,
        });
        JobId(job_id)
    }

    fn finish_map_task(harness: &mut TestHarness, executor: ExecutorId, reducer_bytes: &[u64]) {
        let status = MapStatus::new(reducer_bytes.iter().sum(), reducer_bytes);
        harness.end_task_with(executor, |status_update, _| status_update.outcome = Ok(status.into_bytes()));
    }

    fn get_statistics(harness: &TestHarness, job: JobId) -> MapOutputStatistics {
        codec::decode(&harness.job_results[&job].as_ref().unwrap()[0]).unwrap()
    }

    #[test]
    fn job_returns_block_sizes_and_later_jobs_reuse_the_shuffle() {
        let mut harness = TestHarness::with_executors(&[A]);
        let source = create_source_rdd(2);
        let reduced = create_shuffled_rdd(&source, 3);
        let first_job = submit_map_stage(&mut harness, 100, &reduced);
        finish_map_task(&mut harness, A, &[1, 20, 0]);
        let progress = harness.scheduler.list_job_progress().map(|(job, _, finished, total)| (job, finished, total));
        assert_eq!(Vec::from_iter(progress), [(first_job, 1, 2)]);
        finish_map_task(&mut harness, A, &[300, 4000, 0]);
        assert_eq!(
            Vec::from_iter(get_statistics(&harness, first_job).iter_block_bytes()),
            [[1, 20, 0], [300, 4000, 0]]
        );

        let second_job = submit_map_stage(&mut harness, 101, &reduced);
        assert_eq!(get_statistics(&harness, second_job).sum_reducer_bytes(), [301, 4020, 0]);
        let result_job = harness.submit_job(&reduced);
        harness.run_until_idle();
        assert!(harness.has_succeeded(result_job));
        assert_eq!(harness.count_attempts(&source), [1, 1]);
    }

    #[test]
    fn job_recomputes_lost_outputs_and_reports_their_new_sizes() {
        let mut harness = TestHarness::with_executors(&[A]);
        let reduced = create_shuffled_rdd(&create_source_rdd(2), 1);
        let job = submit_map_stage(&mut harness, 100, &reduced);
        finish_map_task(&mut harness, A, &[1]);
        harness.remove_executor(A);
        harness.add_executor(B);
        finish_map_task(&mut harness, B, &[20]);
        finish_map_task(&mut harness, B, &[300]);
        assert_eq!(get_statistics(&harness, job).sum_reducer_bytes(), [320]);
    }

    #[test]
    fn cancellation_ends_the_stage_only_if_no_other_job_needs_it() {
        let mut harness = TestHarness::with_executors(&[A]);
        let reduced = create_shuffled_rdd(&create_source_rdd(2), 1);
        let jobs = [
            harness.submit_job(&reduced),
            submit_map_stage(&mut harness, 100, &reduced),
            submit_map_stage(&mut harness, 101, &reduced),
        ];
        for job in jobs {
            assert_eq!(harness.scheduler.map_stages.len(), 1);
            harness.apply_event(Event::JobCancelled(job));
        }
        assert!(harness.scheduler.stages.is_empty());
        harness.run_until_idle();
        assert_eq!(jobs.map(|job| harness.get_error(job)), ["the job was cancelled"; 3]);
    }

    #[test]
    fn malformed_status_in_an_earlier_stage_fails_the_job() {
        let mut harness = TestHarness::with_executors(&[A]);
        let reduced = create_shuffled_rdd(&create_shuffled_rdd(&create_source_rdd(1), 1), 1);
        let job = submit_map_stage(&mut harness, 100, &reduced);
        harness.end_task_with(A, |status_update, _| status_update.outcome = Ok(Bytes::new()));
        assert!(harness.get_error(job).contains("no valid map status"), "{}", harness.get_error(job));
    }
}
