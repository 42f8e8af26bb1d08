use firesteel::{Context, Result};
use std::{thread, time::Duration};

pub fn run(sc: &Context, tasks: usize, millis: u64) -> Result<()> {
    let durations = sc.parallelize_into(std::iter::repeat_n(millis, tasks), tasks.max(1));
    println!("tasks\t{}", durations.map(|millis| thread::sleep(Duration::from_millis(*millis))).count()?);
    Ok(())
}
