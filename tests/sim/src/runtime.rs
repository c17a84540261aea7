//! Runs a scenario on one thread and on paused time, so that its course depends on the seed alone.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io::Write;
use std::panic::{self, AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once};
use std::task::Waker;

use parking_lot::Mutex;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::prelude::*;

const START: common::Epoch = 1_800_000_000;

thread_local! {
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
    static SCENARIO: Cell<Option<Waker>> = const { Cell::new(None) };
}

/// A panic in any task ends the run, and is the error.
pub fn run<T>(seed: u64, scenario: impl Future<Output = T>) -> std::thread::Result<T> {
    // A thread with no subscriber would turn off, for all threads, each line that it is the first to reach.
    let _silence = tracing::subscriber::NoSubscriber::new().set_default();
    block_on(seed, scenario)
}

/// Calls `work` with 0, 1 and so on, on every core.
pub fn in_parallel<T: Send>(count: u64, work: impl Fn(u64) -> T + Sync) -> BTreeMap<u64, T> {
    let (next, results) = (AtomicU64::new(0), Mutex::new(BTreeMap::new()));
    std::thread::scope(|threads| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            threads.spawn(|| {
                while let Some(number) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|number| *number < count) {
                    let result = work(number);
                    results.lock().insert(number, result);
                }
            });
        }
    });
    results.into_inner()
}

fn block_on<T>(seed: u64, scenario: impl Future<Output = T>) -> std::thread::Result<T> {
    fastrand::seed(seed);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    #[cfg(tokio_unstable)]
    runtime.rng_seed(tokio::runtime::RngSeed::from_bytes(&seed.to_le_bytes()));
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    catch_unwind(AssertUnwindSafe(|| {
        runtime.block_on(async {
            common::clock::follow_tokio_from(START);
            unless_a_task_panics(scenario).await
        })
    }))
}

/// Panics as soon as a task has. Tokio's `UnhandledPanic::ShutdownRuntime` aborts the process if a task that it drops
/// aborts another, and the seed and the history would be lost.
async fn unless_a_task_panics<T>(scenario: impl Future<Output = T>) -> T {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            HAS_PANICKED.set(true);
            SCENARIO.take().into_iter().for_each(Waker::wake);
            print(info);
        }));
    });
    HAS_PANICKED.set(false);
    let mut scenario = pin!(scenario);
    poll_fn(|context| {
        assert!(!HAS_PANICKED.get(), "a task has panicked");
        SCENARIO.set(Some(context.waker().clone()));
        scenario.as_mut().poll(context)
    })
    .await
}

/// The same, with what the product and the fakes logged.
pub fn run_with_history<T>(seed: u64, scenario: impl Future<Output = T>) -> (std::thread::Result<T>, String) {
    let history = History::default();
    let writer = history.clone();
    let clock: fn(&mut Writer<'_>) -> std::fmt::Result = |line| write!(line, "{:>6} s", common::now() - START);
    let lines = tracing_subscriber::fmt::layer()
        .with_timer(clock)
        .with_target(false)
        .with_writer(move || writer.clone());
    let ours = ["k8s_slurm_injector", "slurm_shim", "slurm_injector_sim", "sim"].map(|name| (name, LevelFilter::INFO));
    let _logging = tracing_subscriber::registry()
        .with(Targets::new().with_targets(ours))
        .with(lines)
        .set_default();
    let outcome = block_on(seed, scenario);
    (outcome, std::mem::take(&mut history.0.lock()))
}

#[derive(Clone, Default)]
struct History(Arc<Mutex<String>>);

impl Write for History {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().push_str(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
