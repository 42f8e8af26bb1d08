use crate::{Config, LogLevel, Metrics, RddStorage, Result, pipeline};
use firesteel_executor::MemoryLimits;
use firesteel_scheduler::{driver::Driver, initialize_logging, progress::ProgressBars};
use parking_lot::Mutex;
use std::path::PathBuf;
use std::sync::Arc;

/// Runs an application: on the cluster if `FIRESTEEL_MASTER` is set, as `firesteel submit` does for you,
/// and otherwise on this machine's cores. On a terminal it shows a progress bar for each stage.
///
/// The same binary is also the app's executor. An executor starts with the driver's arguments and environment, runs
/// `main` up to this call, and neither returns from it nor calls `app`. So do all of the app's work, including its
/// printing, inside `app`. A static that is set inside `app` stays unset on executors.
///
/// ```
/// let total = firesteel::run(|sc| sc.range(1, 5, 1).sum())?;
/// assert_eq!(total, 10);
/// # Ok::<(), firesteel::Error>(())
/// ```
pub fn run<R>(app: impl FnOnce(&Context) -> Result<R>) -> Result<R> {
    run_with_config(|_| {}, app)
}

/// Like [`run`], but `configure` can first change the configuration that the environment and `submit --conf` have set.
/// It is called in the driver and in each executor.
///
/// ```
/// let partition_count = firesteel::run_with_config(
///     |config| config.default_parallelism = 4,
///     |sc| sc.parallelize(0..100).num_partitions(),
/// )?;
/// assert_eq!(partition_count, 4);
/// # Ok::<(), firesteel::Error>(())
/// ```
pub fn run_with_config<R>(configure: impl FnOnce(&mut Config), app: impl FnOnce(&Context) -> Result<R>) -> Result<R> {
    let mut config = Config::from_env()?;
    configure(&mut config);
    let context = start_app(config)?;
    let result = app(&context);
    context.driver().stop(result.is_ok());
    result
}

/// Returns the driver's context. In an executor, serves the driver and exits.
fn start_app(config: Config) -> Result<Context> {
    config.validate()?;
    initialize_logging(config.log_level);
    firesteel_executor::backend::serve_if_executor(pipeline::load_stage);
    let memory_limits = MemoryLimits::for_current_process();
    let progress_bars = ProgressBars::detect_terminal().filter(|_| config.log_level == LogLevel::Off);
    let driver = if std::env::var_os(firesteel_protocol::MASTER_VARIABLE).is_some_and(|master| !master.is_empty()) {
        Driver::start_on_cluster(config, progress_bars)?
    } else {
        let thread_count = std::thread::available_parallelism().map_or(1, usize::from);
        Driver::start_local(config, thread_count, memory_limits, pipeline::load_stage, progress_bars)
    };
    Ok(Context::new(driver, config, memory_limits))
}

/// The entry point for creating RDDs, and the app's handle to its scheduler. Clones share the scheduler, and can be
/// used from many threads.
///
/// ```
/// let sc = firesteel::Context::local(2);
/// assert_eq!(sc.range(0, 10, 5).collect()?, [0, 5]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Clone)]
pub struct Context(Arc<ContextState>);

struct ContextState {
    driver: Driver,
    /// The configuration that the context started with.
    config: Config,
    memory_limits: MemoryLimits,
    checkpoint_dir: Mutex<Option<PathBuf>>,
}

impl Context {
    /// Creates a context that runs tasks on `threads` threads of this process (at least one). Closures and shuffles use
    /// the same code path as on a cluster, so it is suitable for tests. It has the default [`Config`].
    ///
    /// ```
    /// let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(0..9).count()?, 9);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn local(threads: usize) -> Self {
        Self::local_within(threads, MemoryLimits::for_current_process().0)
    }

    /// Like [`local`](Self::local), but spills to disk to stay within about `memory_bytes` instead of the machine's
    /// memory.
    ///
    /// ```
    /// let sc = firesteel::Context::local_within(2, 64 << 20);
    /// assert_eq!(sc.range(0, 1000, 1).sorted().first()?, Some(0));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn local_within(threads: usize, memory_bytes: u64) -> Self {
        Self::start_local(threads, Config::DEFAULT, MemoryLimits(memory_bytes))
    }

    /// Like [`local`](Self::local), but with `config` in place of the defaults. Fails if a setting is out of range.
    ///
    /// ```
    /// let mut config = firesteel::Config::from_env()?;
    /// config.default_parallelism = 4;
    /// assert_eq!(firesteel::Context::local_with_config(2, config)?.default_parallelism(), 4);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn local_with_config(threads: usize, config: Config) -> Result<Self> {
        config.validate()?;
        initialize_logging(config.log_level);
        Ok(Self::start_local(threads, config, MemoryLimits::for_current_process()))
    }

    fn start_local(threads: usize, config: Config, memory_limits: MemoryLimits) -> Self {
        let driver = Driver::start_local(config, threads.max(1), memory_limits, pipeline::load_stage, None);
        Self::new(driver, config, memory_limits)
    }

    fn new(driver: Driver, config: Config, memory_limits: MemoryLimits) -> Self {
        Self(Arc::new(ContextState { driver, config, memory_limits, checkpoint_dir: Mutex::default() }))
    }

    /// Sets whether a task that is slow, or has lost its core, may get a speculative second attempt. This overrides
    /// [`Config::speculation`] from now on. A task with `foreach` or `pipe` never gets a speculative attempt.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// sc.set_speculation(false);
    /// assert_eq!(sc.parallelize(0..9).count()?, 9);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn set_speculation(&self, is_enabled: bool) {
        self.driver().set_speculation(is_enabled);
    }

    pub(crate) fn checkpoint_dir(&self) -> &Mutex<Option<PathBuf>> {
        &self.0.checkpoint_dir
    }

    /// Returns the size limit of a job's result.
    pub(crate) fn get_max_result_bytes(&self) -> u64 {
        self.0.config.max_result_size.unwrap_or(self.0.memory_limits.max_result_bytes())
    }

    /// Returns the totals of the app's jobs so far.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// sc.parallelize_into(0..100, 4).count()?;
    /// assert_eq!((sc.metrics()?.tasks, sc.metrics()?.shuffled_bytes), (4, 0));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn metrics(&self) -> Result<Metrics> {
        Ok(self.driver().get_metrics()?)
    }

    /// Returns the persisted RDDs that have at least one cached partition.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let numbers = sc.parallelize_into(0..100, 4).cache();
    /// numbers.first()?;
    /// let kept = sc.rdd_storage_info()?;
    /// assert_eq!((kept[0].id, kept[0].partitions), (numbers.id(), 1));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn rdd_storage_info(&self) -> Result<Vec<RddStorage>> {
        Ok(self.driver().list_rdd_storage()?)
    }

    /// Returns the minimum number of partitions that a source or a shuffle gets by default. It is
    /// [`Config::default_parallelism`], and does not depend on the cluster.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(0..100).num_partitions()?, sc.default_parallelism());
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn default_parallelism(&self) -> usize {
        self.0.config.default_parallelism
    }

    /// Returns the id that `firesteel apps` shows, if the app was submitted to a cluster.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// println!("running as {}", sc.application_id().unwrap_or("a local program".into()));
    /// ```
    pub fn application_id(&self) -> Option<String> {
        std::env::var(firesteel_protocol::APP_ID_VARIABLE).ok()
    }

    /// Returns the name that `firesteel apps` shows, if the app was submitted to a cluster.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// println!("running {}", sc.app_name().unwrap_or("a local program".into()));
    /// ```
    pub fn app_name(&self) -> Option<String> {
        std::env::var(firesteel_protocol::APP_NAME_VARIABLE).ok()
    }

    /// Releases all cluster resources now, as [`run`] does when it returns. Any later action fails.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// sc.stop();
    /// assert!(sc.parallelize(0..9).count().is_err());
    /// ```
    pub fn stop(&self) {
        self.driver().stop(true);
    }

    pub(crate) fn driver(&self) -> &Driver {
        &self.0.driver
    }

    pub(crate) fn is_same_context(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
