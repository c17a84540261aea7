//! The users of a random run: pods and gangs of every kind, and batch jobs beside them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::sleep;

use super::{USERS, between, one_in};
use crate::pod::has_finished;
use crate::slurm::GPUS;
use crate::{Cluster, Pod, PodSpec, pod, up_to};

/// The longest pause between two pieces of work for each node. It keeps the GPUs about half full.
const PAUSE: Duration = Duration::from_secs(110);
const USERS_TIMEOUT: Duration = Duration::from_secs(150);

#[derive(Clone)]
pub(super) struct Workload {
    cluster: Cluster,
    pods: Arc<Mutex<Vec<Pod>>>,
    /// The pods and gangs whose users still have something to do.
    unfinished: Arc<AtomicUsize>,
}

impl Workload {
    pub(super) fn new(cluster: &Cluster) -> Self {
        Self {
            cluster: cluster.clone(),
            pods: Arc::default(),
            unfinished: Arc::default(),
        }
    }

    pub(super) async fn make(&self, lives: usize) {
        let mut made = 0;
        while made < lives {
            let name = format!("p{made}");
            let specs = if one_in(6) {
                gang(&name, self.cluster.site.nodes)
            } else {
                vec![single(&name)]
            };
            made += specs.len();
            self.unfinished.fetch_add(1, Ordering::Relaxed);
            tokio::spawn(self.clone().see_through(specs));
            if one_in(5) {
                let (gpus, minutes) = (fastrand::u32(1..=GPUS), fastrand::u32(1..=2));
                self.cluster
                    .slurm()
                    .sbatch(&format!("--gres=gpu:{gpus} --time={minutes}"));
            }
            if !one_in(4) {
                sleep(up_to(PAUSE / u32::try_from(self.cluster.site.nodes).unwrap())).await;
            }
        }
    }

    /// One pod or one gang.
    async fn see_through(self, specs: Vec<PodSpec>) {
        let is_gang = specs.len() > 1;
        let pods = join_all(specs.into_iter().map(|spec| self.live(spec, is_gang))).await;
        // No controller replaces a member, so the rest of a gang that has lost one before its start would wait for good.
        while is_gang && pods.iter().any(|pod| !pod.has_started() && !pod.has_ended()) {
            let is_broken = pods.iter().any(|pod| !pod.has_started() && pod.has_ended());
            sleep(USERS_TIMEOUT).await;
            let waiting = pods.iter().filter(|pod| !pod.has_started() && !pod.has_ended());
            waiting
                .filter(|_| is_broken && self.cluster.api.is_up())
                .for_each(Pod::delete);
        }
        self.unfinished.fetch_sub(1, Ordering::Relaxed);
        // As by a Job's `ttlSecondsAfterFinished`.
        for pod in pods {
            while !pod.get().is_none_or(|it| has_finished(&it)) || !pod.has_ended() || !self.cluster.api.is_up() {
                sleep(Duration::from_secs(30)).await;
            }
            self.cluster.api.delete_pod(&pod.name);
        }
    }

    async fn live(&self, spec: PodSpec, is_member: bool) -> Pod {
        // As a controller, it tries until the pod is admitted.
        let pod = loop {
            sleep(up_to(Duration::from_secs(3))).await;
            if self.cluster.api.is_up()
                && let Ok(pod) = self.cluster.try_create(spec.clone()).await
            {
                break pod;
            }
        };
        self.pods.lock().push(pod.clone());
        if !spec.app.has_image || !pod.annotation("account").is_empty() {
            pod.give_up();
        }
        let is_service = spec.app.runs_for == Duration::MAX;
        if is_service || one_in(20) {
            sleep(if is_service { between(30, 600) } else { between(1, 100) }).await;
            while !self.cluster.api.is_up() {
                sleep(Duration::from_secs(1)).await;
            }
            match !is_member && one_in(5) {
                true => pod.force_delete(),
                false => pod.delete(),
            }
        }
        pod
    }

    pub(super) fn any_live_pod(&self) -> Option<Pod> {
        let pods = self.pods.lock();
        fastrand::choice(Vec::from_iter(pods.iter().filter(|pod| !pod.has_ended()))).cloned()
    }

    pub(super) fn is_over(&self) -> bool {
        self.unfinished.load(Ordering::Relaxed) == 0 && self.pods.lock().iter().all(Pod::has_ended)
    }

    pub(super) fn note_reasons(&self) {
        for pod in self.pods.lock().iter().filter(|pod| !pod.has_ended()) {
            let reason = pod.annotation("reason");
            pod.record(|life, _| life.reason = reason);
        }
    }
}

/// What the members of a gang have in common.
fn terms(name: &str) -> PodSpec {
    let mut spec = pod(name);
    if one_in(3) {
        spec = spec.made_by(fastrand::choice(USERS).unwrap());
    }
    if one_in(6) {
        spec = spec.key("time", &fastrand::u32(1..=4).to_string());
    }
    let grace = fastrand::choice([30, 30, 30, 5, 50, 90]).unwrap();
    spec.spec(&json!({ "terminationGracePeriodSeconds": grace }))
}

fn with_app(mut spec: PodSpec) -> PodSpec {
    let app = &mut spec.app;
    app.runs_for = if one_in(200) {
        between(300, 7200)
    } else {
        between(1, 300)
    };
    app.exit_code = if one_in(8) { 7 } else { 0 };
    app.stops_in = fastrand::choice([Duration::ZERO, between(1, 60), Duration::MAX]).unwrap();
    app.code_on_sigterm = if one_in(3) { 0 } else { 143 };
    app.pull = between(1, 120) * u32::from(one_in(15));
    app.hook = between(1, 120) * u32::from(one_in(15));
    app.misuses_its_token = one_in(40);
    match one_in(10) {
        true => spec.probed_every(fastrand::choice([1, 20, 120]).unwrap()),
        false => spec,
    }
}

fn single(name: &str) -> PodSpec {
    let mut spec = with_app(terms(name)).gpus(fastrand::choice([0, 1, 1, 1, 2, 4]).unwrap());
    if one_in(3) {
        spec = spec.by_slurm();
    }
    match fastrand::u32(..100) {
        0 => spec.without_image(),
        1 => spec.key("account", "nobody"),
        2..12 => {
            spec.app.runs_for = Duration::MAX;
            let owner =
                json!({ "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": name, "controller": true });
            spec.spec(&json!({ "restartPolicy": "Always" }))
                .metadata(&json!({ "ownerReferences": [owner] }))
        }
        _ => spec,
    }
}

fn gang(name: &str, nodes: usize) -> Vec<PodSpec> {
    let (gpus, per_node) = match fastrand::u32(..4) {
        0 => (vec![0, 4, 4], 1),
        1 => (vec![2; fastrand::usize(2..=4)], 2),
        _ => (vec![fastrand::u32(1..=GPUS); fastrand::usize(2..=nodes.min(3))], 1),
    };
    let size = u32::try_from(gpus.len()).unwrap();
    let terms = terms(name)
        .in_gang(name, size)
        .key("gang-pods-per-node", &per_node.to_string());
    let member =
        |(rank, gpus)| with_app(terms.clone().gpus(gpus)).metadata(&json!({ "name": format!("{name}-{rank}") }));
    gpus.into_iter().enumerate().map(member).collect()
}
