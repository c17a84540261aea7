//! Prometheus metrics. Every label but `namespace` takes its values from the code or from Slurm's job states.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use common::api::StopReason;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;
use strum::{IntoStaticStr, VariantNames};

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

/// What became of an admission review.
#[derive(Debug, Clone, Copy, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum ReviewResult {
    Patched,
    Unchanged,
    Invalid,
    Unservable,
    Forbidden,
    Unreadable,
}

#[derive(Debug, Clone, Copy, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum SshFailure {
    Unreachable,
    HostKey,
    Refused,
    Lost,
    BadKey,
}

/// Counts the replica as the leader for as long as it lives.
pub struct Leading(());

impl Leading {
    pub fn begin() -> Self {
        METRICS.set_leading(true);
        Self(())
    }
}

impl Drop for Leading {
    fn drop(&mut self) {
        METRICS.set_leading(false);
    }
}

/// A family with one label.
#[derive(Debug, Clone)]
pub struct By<M> {
    label: &'static str,
    family: Family<[(&'static str, String); 1], M>,
}

impl<M: Default + Clone> By<M> {
    /// The known values start at 0, since `increase` misses the event that brings a series into being.
    fn label(label: &'static str, known: &[&str]) -> Self {
        let new = Self {
            label,
            family: Family::default(),
        };
        known.iter().for_each(|value| _ = new.of(value));
        new
    }

    pub fn of(&self, value: &str) -> M {
        self.family.get_or_create_owned(&[(self.label, value.to_owned())])
    }
}

impl By<Gauge> {
    fn holding(label: &'static str, values: HashMap<&str, i64>) -> Self {
        let gauges = Self::label(label, &[]);
        for (name, value) in values {
            gauges.of(name).set(value);
        }
        gauges
    }
}

/// What only the leader knows. It is swapped whole, so that no scrape sees half of it.
#[derive(Debug)]
struct LeaderGauges {
    jobs: By<Gauge>,
    gpus_held: By<Gauge>,
    shards_held: By<Gauge>,
}

#[derive(Debug)]
pub struct Metrics {
    pub admissions: By<Counter>,
    pub admission_time: Histogram,
    pub shim_calls: By<Counter>,
    pub ssh_errors: By<Counter>,
    pub revocations: By<Counter>,
    pub reaped_jobs: Counter,
    pub queue_wait: Histogram,
    pub queue_read: Gauge,
    pub ready: Gauge,
    leader: Gauge,
    leader_gauges: Mutex<Option<LeaderGauges>>,
    serves_names: AtomicBool,
}

impl Metrics {
    fn new() -> Self {
        Self {
            admissions: By::label("outcome", ReviewResult::VARIANTS),
            admission_time: Histogram::new(exponential_buckets(0.000_125, 4.0, 9)),
            shim_calls: By::label("status", &["200", "400", "401", "403", "409", "429", "503", "dropped"]),
            ssh_errors: By::label("kind", SshFailure::VARIANTS),
            revocations: By::label("reason", StopReason::VARIANTS),
            reaped_jobs: Counter::default(),
            queue_wait: Histogram::new(exponential_buckets(1.0, 3.0, 12)),
            queue_read: Gauge::default(),
            ready: Gauge::default(),
            leader: Gauge::default(),
            leader_gauges: Mutex::default(),
            serves_names: AtomicBool::new(false),
        }
    }

    /// Any pod can read the metrics, so they name no namespace until the administrator asks.
    pub fn serve_names(&self, is_asked: bool) {
        self.serves_names.store(is_asked, Ordering::Relaxed);
    }

    /// A former leader forgets its counts, or a sum over the replicas would hold them twice.
    pub(crate) fn set_leading(&self, leads: bool) {
        self.leader.set(leads.into());
        *self.leader_gauges.lock() = None;
    }

    /// Jobs by state, and GPUs and shards by namespace.
    pub fn set_leader_gauges(&self, jobs: HashMap<&str, i64>, held: [HashMap<&str, i64>; 2]) {
        let [gpus_held, shards_held] = held.map(|mut held| {
            if !self.serves_names.load(Ordering::Relaxed) {
                // To Prometheus, an empty label is no label.
                held = [("", held.values().sum())].into();
            }
            By::holding("namespace", held)
        });
        let jobs = By::holding("state", jobs);
        *self.leader_gauges.lock() = Some(LeaderGauges {
            jobs,
            gpus_held,
            shards_held,
        });
    }

    pub fn render(&self) -> Result<String, std::fmt::Error> {
        let mut all = Registry::with_prefix("slurm_injector");
        all.register("admissions", "Admission reviews", self.admissions.family.clone());
        all.register(
            "admission_duration_seconds",
            "Time to answer a review",
            self.admission_time.clone(),
        );
        all.register(
            "shim_calls",
            "Calls by shims, by HTTP status",
            self.shim_calls.family.clone(),
        );
        all.register(
            "ssh_errors",
            "The webhook's failed SSH commands",
            self.ssh_errors.family.clone(),
        );
        all.register(
            "revocations",
            "Pods stopped for want of a job",
            self.revocations.family.clone(),
        );
        all.register("reaped_jobs", "Jobs ended for want of a pod", self.reaped_jobs.clone());
        all.register(
            "queue_wait_seconds",
            "From a pod's creation to its grant",
            self.queue_wait.clone(),
        );
        all.register(
            "queue_read_timestamp_seconds",
            "When the leader last read the queue",
            self.queue_read.clone(),
        );
        all.register("ready", "Whether this replica is ready", self.ready.clone());
        all.register("leader", "Whether this replica leads", self.leader.clone());
        all.register(
            "build",
            "This replica's version",
            Info::new([("version", env!("CARGO_PKG_VERSION"))]),
        );
        if let Some(LeaderGauges {
            jobs,
            gpus_held,
            shards_held,
        }) = &*self.leader_gauges.lock()
        {
            all.register("jobs", "Our jobs in Slurm's queue", jobs.family.clone());
            all.register("gpus_held", "GPUs granted to pods", gpus_held.family.clone());
            all.register(
                "shards_held",
                "Shards of GPUs granted to pods",
                shards_held.family.clone(),
            );
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &all).map(|()| text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reason_to_stop_a_pod_starts_at_zero() {
        assert!(
            Metrics::new()
                .render()
                .unwrap()
                .contains("revocations_total{reason=\"Preempted\"} 0\n")
        );
    }

    #[test]
    fn no_namespace_is_named_unless_the_administrator_asks() {
        let metrics = Metrics::new();
        metrics.set_leader_gauges(
            HashMap::new(),
            [[("physics", 1), ("biology", 2)].into(), HashMap::new()],
        );
        let text = metrics.render().unwrap();
        assert!(
            text.contains("gpus_held{namespace=\"\"} 3\n") && !text.contains("physics"),
            "{text}"
        );
    }

    #[test]
    fn a_namespace_that_holds_no_more_gpus_has_no_series() {
        let metrics = Metrics::new();
        metrics.serve_names(true);
        metrics.set_leader_gauges(HashMap::new(), [[("old", 1)].into(), HashMap::new()]);
        metrics.set_leader_gauges(HashMap::new(), [[("new", 2)].into(), HashMap::new()]);
        let text = metrics.render().unwrap();
        assert!(
            text.contains("gpus_held{namespace=\"new\"} 2\n") && !text.contains("\"old\""),
            "{text}"
        );
    }

    #[test]
    fn a_former_leader_counts_no_jobs() {
        let metrics = Metrics::new();
        metrics.set_leader_gauges([("RUNNING", 3)].into(), Default::default());
        assert!(metrics.render().unwrap().contains("RUNNING"));
        metrics.set_leading(false);
        assert!(!metrics.render().unwrap().contains("RUNNING"));
    }
}
