//! Prometheus metrics. Every label but `namespace` takes its values from the code.

use std::sync::LazyLock;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

/// A family with one label.
#[derive(Debug, Clone)]
pub struct By<M> {
    label: &'static str,
    family: Family<[(&'static str, String); 1], M>,
}

impl<M: Default + Clone> By<M> {
    fn label(label: &'static str) -> Self {
        Self { label, family: Family::default() }
    }

    pub fn of(&self, value: &str) -> M {
        self.family.get_or_create_owned(&[(self.label, value.to_owned())])
    }

    pub fn clear(&self) {
        self.family.clear();
    }
}

#[derive(Debug)]
pub struct Metrics {
    pub admissions: By<Counter>,
    pub shim_calls: By<Counter>,
    pub ssh_errors: By<Counter>,
    pub revocations: By<Counter>,
    pub reaped_jobs: Counter,
    pub queue_wait: Histogram,
    pub jobs: By<Gauge>,
    pub gpus_held: By<Gauge>,
    pub queue_read: Gauge,
    pub leader: Gauge,
}

impl Metrics {
    fn new() -> Self {
        Self {
            admissions: By::label("outcome"),
            shim_calls: By::label("status"),
            ssh_errors: By::label("kind"),
            revocations: By::label("reason"),
            reaped_jobs: Counter::default(),
            queue_wait: Histogram::new(exponential_buckets(1.0, 3.0, 12)),
            jobs: By::label("state"),
            gpus_held: By::label("namespace"),
            queue_read: Gauge::default(),
            leader: Gauge::default(),
        }
    }

    pub fn render(&self) -> Result<String, std::fmt::Error> {
        let mut all = Registry::with_prefix("slurm_injector");
        all.register("admissions", "Admission reviews", self.admissions.family.clone());
        all.register("shim_calls", "Calls by shims, by HTTP status", self.shim_calls.family.clone());
        all.register("ssh_errors", "The webhook's failed SSH commands", self.ssh_errors.family.clone());
        all.register("revocations", "Pods stopped for want of a job", self.revocations.family.clone());
        all.register("reaped_jobs", "Jobs ended for want of a pod", self.reaped_jobs.clone());
        all.register("queue_wait_seconds", "From a pod's creation to its grant", self.queue_wait.clone());
        all.register("jobs", "Our jobs in Slurm's queue", self.jobs.family.clone());
        all.register("gpus_held", "GPUs granted to pods", self.gpus_held.family.clone());
        all.register("queue_read_timestamp_seconds", "When the leader last read the queue", self.queue_read.clone());
        all.register("leader", "Whether this replica leads", self.leader.clone());
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &all).map(|()| text)
    }
}
