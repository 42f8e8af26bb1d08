use firesteel::{Config, Context, Result};
use std::sync::atomic::{AtomicU32, Ordering};

fn create_context(key: &str, value: &str) -> Result<Context> {
    let mut config = Config::default();
    config.set(key, value)?;
    Context::local_with_config(2, config)
}

#[test]
fn max_task_failures_limits_the_attempts() -> Result<()> {
    static ATTEMPT_COUNT: AtomicU32 = AtomicU32::new(0);
    for (limit, expected) in [(1, "tried once"), (6, "tried 6 times")] {
        let failing = create_context("max_task_failures", &limit.to_string())?.parallelize([()]).try_map(
            |()| -> firesteel::TaskResult {
                ATTEMPT_COUNT.fetch_add(1, Ordering::SeqCst);
                Err("invalid record".into())
            },
        );
        let error = failing.count().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
        assert_eq!(ATTEMPT_COUNT.swap(0, Ordering::SeqCst), limit);
    }
    Ok(())
}

#[test]
fn default_parallelism_applies_to_sources_and_shuffles() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("lines");
    std::fs::write(&path, "line\n".repeat(1_000_000))?;
    for expected in [3, 50] {
        let sc = create_context("default_parallelism", &expected.to_string())?;
        let partition_counts = [
            sc.parallelize(0..1000).num_partitions()?,
            sc.range(0, 1000, 1).num_partitions()?,
            sc.text_file(&path).num_partitions()?,
            sc.parallelize_into(0..1000, 2).distinct().num_partitions()?,
            sc.parallelize_into(0..1000, 2).sorted().num_partitions()?,
        ];
        assert_eq!(partition_counts, [expected; 5]);
    }
    Ok(())
}

#[test]
fn max_result_size_limits_collect() -> Result<()> {
    let sc = create_context("max_result_size", "64KiB")?;
    assert_eq!(sc.range(0, 1000, 1).collect()?.len(), 1000);
    let error = sc.range(0, 100_000, 1).collect().unwrap_err().to_string();
    assert!(error.contains("over 64 KiB, the limit max_result_size"), "{error}");
    Ok(())
}

#[test]
fn field_out_of_range_is_rejected() {
    let expected = "default_parallelism is 0; expected a value from 1 to 1048576";
    let mut config = Config::default();
    config.default_parallelism = 0;
    assert_eq!(Context::local_with_config(1, config).err().unwrap().to_string(), expected);
    let result = firesteel::run_with_config(|config| config.default_parallelism = 0, |_| Ok(()));
    assert_eq!(result.unwrap_err().to_string(), expected);
}
