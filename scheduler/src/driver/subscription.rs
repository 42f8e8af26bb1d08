//! The driver's connection to the master. It sends calls and reports, receives events, and resubscribes after a
//! disconnection.

use super::Message;
use super::fencing::{MASTER_RECONNECT_TIMEOUT, RETRY_INTERVAL, exit_if_replaced};
use firesteel_protocol::activity::{self, Activity, Report};
use firesteel_protocol::mesos::scheduler::{Call, Event};
use firesteel_protocol::mesos::{FrameworkInfo, Label, Labels};
use firesteel_protocol::{
    Client, ClientError, EventStream, FrameworkId, Network, NetworkSettings, ProgramHash, SchedulerClient,
};
use std::{env, error::Error, path::Path, sync::mpsc::Sender, time::Duration};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{sleep, timeout};

/// How long a finished app retries sending its final report to the master.
const FINAL_REPORT_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) enum OutgoingMessage {
    Call(Call),
    Report(Box<Activity>),
}

type Subscription = (SchedulerClient, EventStream<Event>);

/// Uploads this binary if the master lacks it, subscribes, and sends the result to `subscription_sender`. Then relays
/// calls and events until `outbox` closes.
pub(super) async fn run_subscription(
    client: &Client,
    subscription_sender: &Sender<Result<(ProgramHash, Network), String>>,
    mut outbox: UnboundedReceiver<OutgoingMessage>,
    inbox: &Sender<Message>,
) {
    let initial_subscription = async {
        let program_and_network =
            (client.upload(Path::new(ProgramHash::SELF_PATH)).await?, resolve_network(client).await?);
        Ok::<_, Box<dyn Error>>((program_and_network, subscribe(client, None).await?))
    };
    let (mut scheduler, mut events) = match initial_subscription.await {
        Ok((program_and_network, subscription)) => {
            let _ = subscription_sender.send(Ok(program_and_network));
            subscription
        }
        Err(error) => return drop(subscription_sender.send(Err(error.to_string()))),
    };
    let send_to_driver = |message| drop(inbox.send(message));
    let mut reporter = Reporter {
        client,
        driver_id: scheduler.id().to_string(),
        pending_report: None,
        unfinished: Activity::default(),
    };
    loop {
        let send = async {
            loop {
                reporter.send_report(scheduler.id()).await?;
                match outbox.recv().await {
                    Some(OutgoingMessage::Call(call)) => scheduler.send_call(call).await?,
                    Some(OutgoingMessage::Report(update)) => reporter.buffer_update(*update),
                    None => return Ok::<_, ClientError>(()),
                }
            }
        };
        let receive = async {
            while let Some(event) = events.next().await? {
                let is_final = matches!(event, Event::Error { .. });
                if is_final {
                    let _ = exit_if_replaced(client).await;
                }
                send_to_driver(Message::FromMaster(event));
                if is_final {
                    return Ok(());
                }
            }
            Err(ClientError::ConnectionLost(client.url().into(), "the event stream ended".into()))
        };
        let result = tokio::select! {
            biased;
            result = receive => result,
            result = send => result,
        };
        if result.is_ok() {
            return;
        }

        send_to_driver(Message::MasterDisconnected);
        let resubscription = tokio::select! {
            resubscription = timeout(MASTER_RECONNECT_TIMEOUT, resubscribe(client, scheduler.id().clone())) => resubscription,
            () = reporter.buffer_until_closed(&mut outbox) => return reporter.send_final_report(scheduler.id()).await,
        };
        let format_timeout_error = |_| {
            format!(
                "the master at {} has been unreachable for 10 minutes; start the master, then run the app again",
                client.url()
            )
        };
        match resubscription
            .map_err(format_timeout_error)
            .and_then(|resubscription| resubscription.map_err(|error| error.to_string()))
        {
            Ok(subscription) => (scheduler, events) = subscription,
            Err(reason) => return send_to_driver(Message::FromMaster(Event::error(reason))),
        }
        reporter.resend_unfinished();
        send_to_driver(Message::MasterReconnected);
    }
}

/// Resolves the driver's network addresses. Under an agent, environment variables define them. Otherwise they depend on
/// whether the master's cluster spans several hosts.
async fn resolve_network(master: &Client) -> Result<Network, Box<dyn Error>> {
    let settings = NetworkSettings::from_env()?;
    let version = if settings.advertise.is_none() { Some(master.get("/version").await?) } else { None };
    Ok(settings.resolve_addresses(version.as_ref().map(|version| (master, version)))?)
}

/// Buffers activity reports until the master has received them.
struct Reporter<'a> {
    client: &'a Client,
    driver_id: String,
    pending_report: Option<Report>,
    /// The latest state of the jobs, stages and tasks that have not ended, and of the RDDs that are cached.
    unfinished: Activity,
}

impl Reporter<'_> {
    fn buffer_update(&mut self, update: Activity) {
        let mut cached_rdds = std::mem::take(&mut self.unfinished.cached_rdds);
        cached_rdds.extend(update.cached_rdds.clone());
        cached_rdds.retain(|_, rdd| rdd.freed_at.is_none());
        let mut unfinished = update.clone_unfinished();
        unfinished.jobs.extend(self.unfinished.jobs.extract_if(.., |id, _| !update.jobs.contains_key(id)));
        unfinished.stages.extend(self.unfinished.stages.extract_if(.., |id, _| !update.stages.contains_key(id)));
        self.unfinished = Activity { cached_rdds, live_tasks: update.live_tasks.clone(), ..unfinished };
        self.merge_into_pending(update);
    }

    /// Queues the unfinished work to be reported again. A master that removed the framework while it was disconnected
    /// has marked that work as cancelled.
    fn resend_unfinished(&mut self) {
        if self.unfinished.totals.jobs > 0 {
            self.merge_into_pending(self.unfinished.clone());
        }
    }

    fn merge_into_pending(&mut self, update: Activity) {
        match &mut self.pending_report {
            Some(report) => report.activity.merge(update),
            empty_report => {
                *empty_report =
                    Some(Report { driver: self.driver_id.clone(), framework: String::new(), activity: update })
            }
        }
    }

    /// Buffers the reports from `outbox` until it closes. Calls are dropped, because the next subscription reconciles
    /// the leases.
    async fn buffer_until_closed(&mut self, outbox: &mut UnboundedReceiver<OutgoingMessage>) {
        while let Some(outgoing) = outbox.recv().await {
            if let OutgoingMessage::Report(update) = outgoing {
                self.buffer_update(*update);
            }
        }
    }

    async fn send_report(&mut self, framework: &FrameworkId) -> Result<(), ClientError> {
        let Some(report) = &mut self.pending_report else { return Ok(()) };
        report.framework = framework.to_string();
        match self.client.post_call(activity::PATH, None, report).await {
            Err(error) if error.is_transient() => return Err(error),
            // A rejected report is dropped, so that it does not affect running jobs.
            _ => self.pending_report = None,
        }
        Ok(())
    }

    async fn send_final_report(&mut self, framework: &FrameworkId) {
        let retry_loop = async {
            while self.send_report(framework).await.is_err() {
                sleep(RETRY_INTERVAL).await;
            }
        };
        let _ = timeout(FINAL_REPORT_TIMEOUT, retry_loop).await;
    }
}

async fn resubscribe(client: &Client, id: FrameworkId) -> Result<Subscription, ClientError> {
    let mut id = Some(id);
    loop {
        let attempt = async {
            exit_if_replaced(client).await?;
            subscribe(client, id.clone()).await
        };
        match attempt.await {
            Err(error) if error.is_transient() => sleep(RETRY_INTERVAL).await,
            // The master has removed the framework and its executors. Subscribe as a new one, and recompute lost
            // blocks.
            Err(ClientError::ErrorResponse(..)) if id.take().is_some() => {}
            result => return result,
        }
    }
}

async fn subscribe(client: &Client, id: Option<FrameworkId>) -> Result<Subscription, ClientError> {
    let program_path = env::args_os().next().unwrap_or_default();
    let framework_info = FrameworkInfo {
        id,
        name: Path::new(&program_path).file_name().unwrap_or_default().to_string_lossy().into(),
        labels: Some(Labels { labels: vec![Label { key: FrameworkInfo::LEASES_LABEL.into(), value: None }] }),
        ..FrameworkInfo::default()
    };
    SchedulerClient::subscribe(client, framework_info).await
}
