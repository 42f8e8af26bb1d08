//! The invariants that hold between any two scheduler events.

use super::Scheduler;
use super::stage::{StageKind, TaskPhase};

impl Scheduler {
    pub(crate) fn check_invariants(&self) {
        for (id, executor) in &self.executors {
            let attempt_count = self.attempts.values().filter(|attempt| attempt.executor == *id).count();
            assert_eq!(
                executor.in_flight_count, attempt_count,
                "the in-flight count of executor {id} differs from its attempts"
            );
            assert!(
                !executor.is_running_isolated_task || attempt_count == 1,
                "executor {id} runs an isolated task with other tasks"
            );
        }
        assert!(self.attempts.values().all(|attempt| self.executors.contains_key(&attempt.executor)));

        for (id, stage) in &self.stages {
            for (index, task) in stage.tasks.iter().enumerate() {
                let attempt_count =
                    self.attempts.values().filter(|attempt| (attempt.stage, attempt.index) == (*id, index)).count();
                assert_eq!(
                    task.in_flight_count as usize, attempt_count,
                    "wrong attempt count for task {index} of stage {id}"
                );
                assert_eq!(matches!(task.phase, TaskPhase::Queued), stage.queue.contains(index));
                match task.phase {
                    TaskPhase::Running => {
                        assert!(attempt_count > 0, "running task {index} of stage {id} has no attempt")
                    }
                    TaskPhase::Idle => {
                        assert!(
                            !stage.pending_shuffles.is_empty(),
                            "idle task {index} of stage {id} waits for no shuffle"
                        )
                    }
                    TaskPhase::Queued => assert!(self.runnable_stages.contains(id)),
                    TaskPhase::Done(_) => {
                        let has_output = |shuffle| self.map_output_tracker.has_map_output(shuffle, index);
                        assert!(
                            !matches!(&*stage.kind, StageKind::ShuffleMap(shuffle) if !has_output(shuffle.id)),
                            "finished task {index} of stage {id} has no map output"
                        );
                    }
                }
            }
            let unfinished_count = stage.tasks.iter().filter(|task| !matches!(task.phase, TaskPhase::Done(_))).count();
            assert!(
                unfinished_count > 0 && unfinished_count == stage.unfinished_count,
                "wrong unfinished task count for stage {id}"
            );
        }
    }
}
