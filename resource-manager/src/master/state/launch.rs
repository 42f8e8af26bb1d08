//! Handles offers after they are sent: launching tasks from them, declining them, and rescinding them.

use super::MasterState;
use super::apps::MAX_NAME_CHARS;
use super::frameworks::is_valid_id;
use super::tasks::Task;
use super::time::convert_seconds;
use crate::agent_protocol::{MasterToAgent, ProcessId, ProcessKind, TaskSnapshot};
use crate::allocator::{Allocation, AllocationKind, AllocationOwner, Offer};
use firesteel_protocol::api::OfferState;
use firesteel_protocol::mesos::scheduler::{Accept, Decline, Event, Filters, Rescind};
use firesteel_protocol::mesos::validation::{TASK_GROUP_ERROR, validate_task_features};
use firesteel_protocol::mesos::{ExecutorInfo, Source, TaskInfo, TaskState, TaskStatus, executor};
use firesteel_protocol::{FrameworkId, OfferId, Resources, sanitize_text};
use std::time::Duration;

const DEFAULT_REFUSE_DURATION: Duration = Duration::from_secs(5);

fn get_refuse_duration(filters: &Option<Filters>) -> Duration {
    convert_seconds(filters.as_ref().and_then(|filters| filters.refuse_seconds)).unwrap_or(DEFAULT_REFUSE_DURATION)
}

impl MasterState {
    pub(super) fn decline_offers(&mut self, framework: &FrameworkId, decline: &Decline) {
        for (id, offer) in self.take_offers(framework, &decline.offer_ids) {
            self.allocator.add_offer_filter(self.now, &offer, offer.resources, get_refuse_duration(&decline.filters));
            self.record_offer(&id, &offer, OfferState::Declined);
        }
    }

    pub(super) fn accept_offers(&mut self, framework: &FrameworkId, Accept { offer_ids, operations, filters }: Accept) {
        let offers = self.take_offers(framework, &offer_ids);
        let groups = operations.iter().filter_map(|operation| operation.launch_group.as_ref());
        for task in groups.flat_map(|group| &group.task_group.tasks) {
            self.reject_task(framework, task, TaskState::Error, "REASON_TASK_GROUP_INVALID", TASK_GROUP_ERROR);
        }
        let tasks =
            operations.into_iter().filter_map(|operation| operation.launch).flat_map(|launch| launch.task_infos);
        let first = offers.first().map(|(_, offer)| offer);
        let is_valid = |first: &&Offer| {
            offers.len() == offer_ids.len() && offers.iter().all(|(_, offer)| offer.owner == first.owner)
        };
        let Some(first) = first.filter(is_valid) else {
            let state = self.frameworks[framework].to_supported_state(TaskState::Dropped);
            let message = "an offer is already used, rescinded, listed twice or for another framework, or the offers span agents or roles";
            for task in tasks {
                self.reject_task(framework, &task, state, "REASON_INVALID_OFFERS", message);
            }
            for (id, offer) in &offers {
                self.record_offer(id, offer, OfferState::Declined);
            }
            return;
        };

        let holder = &first.owner;
        let offered: Resources = offers.iter().map(|(_, offer)| offer.resources).sum();
        let mut remaining = offered;
        for task in tasks {
            match self.validate_task(framework, holder, &task, remaining) {
                Ok((resources, executor_resources)) => {
                    remaining -= resources + executor_resources;
                    self.launch_task(holder, task, resources, executor_resources);
                }
                Err(message) => self.reject_task(framework, &task, TaskState::Error, "REASON_TASK_INVALID", &message),
            }
        }

        let has_launched = remaining != offered;
        let refuse_duration = get_refuse_duration(&filters);
        for (id, offer) in &offers {
            if has_launched {
                self.allocator.record_offer_used(offer);
            }
            self.record_offer(id, offer, if has_launched { OfferState::Accepted } else { OfferState::Declined });
        }
        if remaining != Resources::NONE && !(has_launched && refuse_duration.is_zero()) {
            self.allocator.add_offer_filter(self.now, first, remaining, refuse_duration);
        }
    }

    /// Validates `task` against the `remaining` resources of its offers. Returns the task's resources, and its
    /// executor's resources if that executor must be started.
    fn validate_task(
        &self,
        framework: &FrameworkId,
        holder: &AllocationOwner,
        task: &TaskInfo,
        remaining: Resources,
    ) -> Result<(Resources, Resources), String> {
        let require = |condition: bool, message: &str| condition.ok_or_else(|| message.to_string());
        require(is_valid_id(&task.task_id.0), "the task id is not valid")?;
        require(!self.frameworks[framework].tasks.contains_key(&task.task_id), "the task id is in use")?;
        require(task.agent_id == holder.agent, "the task names another agent than its offers")?;
        validate_task_features(task)?;
        require(task.command.is_some() != task.executor.is_some(), "a task needs either a command or an executor")?;
        let command = task.command.as_ref().or(task.executor.as_ref().map(|executor| &executor.command));
        if let Some(hash) = command.and_then(|command| command.program.as_ref())
            && !self.may_use_upload(&self.frameworks[framework].tenant, hash)
        {
            return Err(format!("the master has no program {hash}; PUT it to /api/programs/{hash}"));
        }
        let allocated_to =
            task.resources.iter().filter_map(|resource| resource.allocation_info.as_ref()?.role.as_ref());
        let role = holder.identity.framework.as_ref().map(|(_, role)| role);
        require(
            allocated_to.map(Some).all(|allocated_role| allocated_role == role),
            "the task names another role than its offers",
        )?;
        let resources = Resources::from_mesos(&task.resources)?;
        require(resources != Resources::NONE, "the task uses no resources")?;

        let mut executor_resources = Resources::NONE;
        if let Some(info) = &task.executor {
            require(is_valid_id(&info.executor_id.0), "the executor id is not valid")?;
            require(
                info.framework_id.as_ref().is_none_or(|id| id == framework),
                "the executor names another framework",
            )?;
            match self.find_running_executor(framework, holder, info).map(|process| &self.processes[&process].kind) {
                Some(ProcessKind::Executor(running)) => {
                    let is_same =
                        ExecutorInfo { framework_id: running.framework_id.clone(), ..info.clone() } == **running;
                    require(is_same, "the ExecutorInfo differs from that of the running executor with this id")?;
                }
                _ => executor_resources = Resources::from_mesos(&info.resources)?,
            }
        }
        let needed = resources + executor_resources;
        require(remaining.contains(needed), &format!("the task needs {needed}, but its offers have {remaining} left"))?;
        Ok((resources, executor_resources))
    }

    fn find_running_executor(
        &self,
        framework: &FrameworkId,
        holder: &AllocationOwner,
        info: &ExecutorInfo,
    ) -> Option<ProcessId> {
        self.frameworks[framework].executors.get(&(holder.agent.clone(), info.executor_id.clone())).copied()
    }

    fn launch_task(
        &mut self,
        holder: &AllocationOwner,
        task: TaskInfo,
        resources: Resources,
        executor_resources: Resources,
    ) {
        let (framework, role) = holder.identity.framework.as_ref().expect("only frameworks have offers");
        let allocation = Allocation {
            owner: holder.clone(),
            resources,
            kind: self.allocator.get_demand_mut(holder.client).get_allocation_kind(resources),
        };
        self.allocator.add_allocation(&allocation);
        let process = match (&task.executor, task.command.clone()) {
            (Some(info), _) => {
                let running = self.find_running_executor(framework, holder, info);
                running.unwrap_or_else(|| self.start_executor(framework, holder, info, executor_resources))
            }
            (None, command) => self.start_process(
                holder.clone(),
                Vec::new(),
                ProcessKind::Command(task.task_id.clone()),
                command.expect("a validated task has a command or an executor"),
            ),
        };
        let snapshot = TaskSnapshot {
            id: task.task_id.clone(),
            name: sanitize_text(&task.name, MAX_NAME_CHARS),
            role: role.clone(),
            resources,
            state: TaskState::Staging,
            launched_at: self.unix_seconds,
            kill_policy: task.kill_policy.clone(),
        };

        let staging = Task::new(snapshot.clone(), allocation, process, &self.processes[&process].kind);
        self.frameworks
            .get_mut(framework)
            .expect("a calling framework is subscribed")
            .tasks
            .insert(task.task_id.clone(), staging);
        let launch = task.executor.is_some().then(|| Box::new(executor::Launch { task }));
        self.send_to_process_agent(process, MasterToAgent::LaunchTask(process, Box::new(snapshot), launch));
    }

    fn start_executor(
        &mut self,
        framework: &FrameworkId,
        holder: &AllocationOwner,
        info: &ExecutorInfo,
        resources: Resources,
    ) -> ProcessId {
        let info = ExecutorInfo { framework_id: Some(framework.clone()), ..info.clone() };
        let key = (holder.agent.clone(), info.executor_id.clone());
        let command = info.command.clone();
        let allocation = Allocation { owner: holder.clone(), resources, kind: AllocationKind::ProcessOverhead };
        self.allocator.add_allocation(&allocation);
        let process =
            self.start_process(holder.clone(), vec![allocation], ProcessKind::Executor(Box::new(info)), command);
        self.frameworks.get_mut(framework).expect("a calling framework is subscribed").executors.insert(key, process);
        process
    }

    fn reject_task(&mut self, framework: &FrameworkId, task: &TaskInfo, state: TaskState, reason: &str, message: &str) {
        let status = self.create_status(task.task_id.clone(), state, Source::Master).with_reason(reason, message);
        self.frameworks[framework]
            .send(&mut self.outbox, Event::update(TaskStatus { agent_id: Some(task.agent_id.clone()), ..status }));
    }

    /// Removes from the allocator, and returns, those offers in `ids` that are outstanding and belong to `framework`.
    fn take_offers(&mut self, framework: &FrameworkId, ids: &[OfferId]) -> Vec<(OfferId, Offer)> {
        let take = |id: &OfferId| {
            self.allocator.offers().get(id).filter(|offer| offer.owner.get_framework_id() == Some(framework))?;
            Some((id.clone(), self.allocator.take_offer(id)?))
        };
        ids.iter().filter_map(take).collect()
    }

    /// Removes the offers that match `predicate` without sending RESCIND. Use it for a framework that is no longer
    /// connected.
    pub(super) fn withdraw_offers(&mut self, predicate: impl Fn(&Offer) -> bool) {
        for (id, offer) in self.take_offers_where(predicate) {
            self.record_offer(&id, &offer, OfferState::Rescinded);
        }
    }

    pub(super) fn rescind_offers(&mut self, predicate: impl Fn(&Offer) -> bool) {
        for (id, offer) in self.take_offers_where(predicate) {
            self.send_rescind(id, &offer, OfferState::Rescinded);
        }
    }

    pub(super) fn send_rescind(&mut self, offer_id: OfferId, offer: &Offer, state: OfferState) {
        self.record_offer(&offer_id, offer, state);
        self.send_to_framework(&offer.owner, Event::Rescind { rescind: Rescind { offer_id } });
    }

    fn take_offers_where(&mut self, predicate: impl Fn(&Offer) -> bool) -> Vec<(OfferId, Offer)> {
        let ids = Vec::from_iter(
            self.allocator.offers().iter().filter(|(_, offer)| predicate(offer)).map(|(id, _)| id.clone()),
        );
        ids.into_iter().filter_map(|id| self.allocator.take_offer(&id).map(|offer| (id, offer))).collect()
    }

    fn record_offer(&mut self, id: &OfferId, offer: &Offer, state: OfferState) {
        *self.counters.offers.entry(state.to_string()).or_default() += 1;
        self.ended_offers.push(self.describe_offer(id, offer, state));
    }
}
