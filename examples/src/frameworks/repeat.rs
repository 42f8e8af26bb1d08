//! A minimal framework: it accepts offers, launches tasks, and acknowledges their status updates.

use super::{acknowledge_update, create_task, get_offered_resources, receive_event};
use anyhow::ensure;
use firesteel_protocol::mesos::TaskState;
use firesteel_protocol::mesos::scheduler::{Call, Event};
use firesteel_protocol::{EventStream, Resources, SchedulerClient, TaskId};

const CORE_RESOURCES: Resources = Resources::new(1, 0);

pub async fn run(
    master: &SchedulerClient,
    events: &mut EventStream<Event>,
    count: u64,
    command: &[String],
) -> anyhow::Result<()> {
    let (start, mut launched_count, mut lost_count, mut finished_count) = (std::time::Instant::now(), 0, 0, 0);
    master.send_call(Call::request([(None, Resources::new(count, 0))])).await?;
    while finished_count < count {
        match receive_event(events).await? {
            Event::Offers { offers } => {
                for offer in offers.offers {
                    let task_count = (get_offered_resources(&offer).cpu_millis / Resources::MILLIS_PER_CORE)
                        .min(count + lost_count - launched_count);
                    let tasks = (launched_count..launched_count + task_count)
                        .map(|n| create_task(&offer, TaskId(n.to_string()), CORE_RESOURCES, command))
                        .collect();
                    launched_count += task_count;
                    master.send_call(Call::launch(offer.id, tasks)).await?;
                }
            }
            Event::Update { update } => {
                let status = update.status;
                acknowledge_update(master, &status);
                match status.state {
                    TaskState::Finished => finished_count += 1,
                    TaskState::Lost => {
                        lost_count += 1;
                        master
                            .send_call(Call::request([(None, Resources::new(count + lost_count - launched_count, 0))]))
                            .await?;
                    }
                    state => ensure!(
                        !state.is_terminal(),
                        "task {} {state}: {}",
                        status.task_id,
                        status.message.unwrap_or_default()
                    ),
                }
            }
            _ => {}
        }
    }
    println!("tasks\t{finished_count}");
    eprintln!("timing {{\"total_s\":{:.6}}}", start.elapsed().as_secs_f64());
    Ok(())
}
