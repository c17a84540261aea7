//! A fake kube-scheduler and kubelet for one pod.

use std::sync::Arc;
use std::time::Duration;

use common::api::keys::node as label;
use common::api::protocol::{SHIM_CONTAINER, WAIT_CONTAINER};
use common::clock::timestamp;
use common::k8s::{Constraints, Node, fit};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use crate::agent::Agent;
use crate::pod::{App, HOSTNAME, Pod, has_finished};
use crate::sandbox::Sandbox;
use crate::slurm::node_name;
use crate::timeline::Sender;
use crate::{Fault, Safeguard, TICK, replica, up_to};

/// The one that we require. The kubelet looks at a volume every one to two of these.
const VOLUME_STATS_PERIOD: Duration = Duration::from_secs(5);
/// The least that the kubelet leaves a container after SIGTERM, and all that it leaves one which it evicts.
const LEAST_GRACE: Duration = Duration::from_secs(2);
const RESTART_BACKOFF: Duration = Duration::from_secs(10);
const AGENT_TICK: Duration = Duration::from_millis(50);

pub(crate) async fn run(pod: Pod, app: App) {
    let span = tracing::info_span!("pod", name = pod.name);
    async {
        if let Some((node, seen)) = schedule(&pod).await {
            Kubelet::new(Sandbox::create(pod.clone(), app, node), seen).run().await;
        }
        let reason = pod.annotation("reason");
        pod.record(|life, now| (life.ended, life.reason) = (life.ended.or(Some(now)), reason));
        if !pod.field("/metadata/deletionTimestamp").is_empty() {
            pod.cluster.api.delete_pod(&pod.name);
        }
    }
    .instrument(span)
    .await;
}

fn reaches_api(pod: &Pod, node: usize) -> bool {
    let cluster = &pod.cluster;
    let faults = [Fault::Kubelet(node), Fault::KubeletCutOff(node), Fault::Runtime(node)];
    cluster.api.is_up() && !faults.iter().any(|fault| cluster.has(fault))
}

/// Binds the pod to any node that it allows, or to one that it prefers, and returns once that node's kubelet has it. Nothing if the
/// pod ends first.
async fn schedule(pod: &Pod) -> Option<(usize, Arc<Value>)> {
    let (cluster, live) = (&pod.cluster, || pod.get().filter(|seen| !has_finished(seen)));
    while !live()?["spec"]["schedulingGates"][0].is_null() || !cluster.api.is_up() {
        sleep(TICK).await;
    }
    let constraints = Constraints::read(&pod.name, serde_json::from_value(live()?["spec"].clone()).unwrap());
    let rank = |index: usize| {
        let name = node_name(index);
        let node = Node {
            labels: [HOSTNAME, label::NAME].map(|key| (key.to_owned(), name.clone())).into(),
            name,
            ..Node::default()
        };
        let is_preferred = |it: &_| fit::matches_any(std::slice::from_ref(it), &node);
        let preferred = constraints.preferences.iter().filter(|it| is_preferred(&it.preference));
        let preferred: i32 = preferred.map(|it| it.weight).sum();
        (fit::selects(&constraints, &node), preferred, fastrand::u32(..))
    };
    let node = (0..cluster.site.nodes).max_by_key(|index| rank(*index))?;
    cluster
        .api
        .patch_pod(&pod.name, &json!({ "spec": { "nodeName": node_name(node) } }));
    pod.record(|life, _| (life.node, life.has_agent) = (Some(node), cluster.site.agents.contains(&node)));
    sleep(up_to(Duration::from_secs(1))).await;
    while !reaches_api(pod, node) {
        sleep(TICK).await;
    }
    Some((node, live()?))
}

struct Kubelet {
    sandbox: Sandbox,
    agent: Option<Agent>,
    /// Its copy of the pod.
    seen: Arc<Value>,
    is_force_deleted: bool,
    /// What the API server has yet to be told.
    status: Option<Value>,
    next_step: Instant,
    eviction_delay: Duration,
    has_passed_gate: bool,
    is_pulling: bool,
    next_start: Instant,
    /// When the app is killed, once the pod is being stopped.
    kill_at: Option<Instant>,
    /// By its deadline, whatever its app's exit code. An eviction often does not fail a pod whose app exits with 0.
    has_failed: bool,
    remove_at: Option<Instant>,
    has_finished: bool,
}

impl Kubelet {
    fn new(mut sandbox: Sandbox, seen: Arc<Value>) -> Self {
        sandbox.show(&seen["metadata"]["annotations"]);
        sandbox.start_shim(&seen);
        let address = format!("10.0.{}.{}", sandbox.node / 250, sandbox.node % 250 + 1);
        let shim = json!({ "name": SHIM_CONTAINER, "state": { "running": {} } });
        Self {
            sandbox,
            agent: None,
            seen,
            is_force_deleted: false,
            status: Some(json!({ "podIP": address, "initContainerStatuses": [shim] })),
            next_step: Instant::now(),
            eviction_delay: VOLUME_STATS_PERIOD + up_to(VOLUME_STATS_PERIOD),
            has_passed_gate: false,
            is_pulling: false,
            next_start: Instant::now(),
            kill_at: None,
            has_failed: false,
            remove_at: None,
            has_finished: false,
        }
    }

    async fn run(mut self) {
        let (cluster, node) = (self.sandbox.pod.cluster.clone(), self.sandbox.node);
        loop {
            self.sandbox.tick();
            self.has_passed_gate |= self.sandbox.volumes.lock().gate_is_open || cluster.lacks(Safeguard::Gate);
            self.run_agent();
            if !cluster.has(&Fault::Kubelet(node)) && !cluster.has(&Fault::Runtime(node)) {
                self.sync().await;
            }
            if self.has_finished && self.status.is_none() {
                return;
            }
            sleep(if self.agent.as_ref().is_some_and(Agent::is_busy) {
                AGENT_TICK
            } else {
                TICK
            })
            .await;
        }
    }

    fn run_agent(&mut self) {
        let (cluster, node) = (self.sandbox.pod.cluster.clone(), self.sandbox.node);
        let is_dead = !cluster.site.agents.contains(&node) || cluster.has(&Fault::Agent(node));
        let (is_removed, is_blind) = (
            cluster.has(&Fault::AgentRemoved(node)),
            cluster.has(&Fault::BlindAgent(node)),
        );
        let is_there = !is_dead && !is_removed && !self.sandbox.is_removed;
        // It takes another agent to see Slurm, or to cease to.
        if let Some(agent) = self.agent.take_if(|agent| !is_there || agent.is_blind != is_blind) {
            self.sandbox.volumes.lock().incoming = None;
            if !is_dead {
                agent.leave(&mut self.sandbox);
            }
        }
        self.sandbox.volumes.lock().agent_listens = is_there && !is_blind;
        if is_there {
            let agent = self.agent.get_or_insert_with(|| Agent::new(is_blind));
            agent.reconcile(&mut self.sandbox);
        }
    }

    async fn sync(&mut self) {
        let (now, reaches_api) = (Instant::now(), reaches_api(&self.sandbox.pod, self.sandbox.node));
        if self.kill_at.is_some_and(|at| now >= at) {
            self.sandbox.kill_app();
        }
        if now >= self.next_step && !self.has_finished {
            self.next_step = now + up_to(self.sandbox.pod.cluster.site.kubelet_step);
            if reaches_api {
                self.read_pod();
            }
            self.step(now);
        }
        if let Some(status) = self.status.take_if(|_| reaches_api) {
            self.status = self.report(&status).await.is_none().then_some(status);
        }
    }

    /// Nothing if the API server refuses it. That calls admission by the chart's entry `success`.
    async fn report(&self, status: &Value) -> Option<()> {
        let pod = &self.sandbox.pod;
        let Some(old) = pod.get() else { return Some(()) };
        let was_stopped = !self.sandbox.volumes.lock().message.is_empty() || !old["status"]["conditions"][0].is_null();
        let is_reviewed = status["phase"] == "Succeeded" && old["spec"]["restartPolicy"] != "Always" && was_stopped;
        let status = match is_reviewed && !pod.cluster.lacks(Safeguard::SuccessCheck) {
            true => &replica::admit_status(&pod.cluster, &old, status).await.ok()?,
            false => status,
        };
        let has_succeeded = status["phase"] == "Succeeded" && old["spec"]["restartPolicy"] != "Always";
        pod.record(|life, _| life.has_succeeded = has_succeeded);
        pod.cluster.api.patch_pod(&pod.name, &json!({ "status": status }));
        Some(())
    }

    fn read_pod(&mut self) {
        match self.sandbox.pod.get() {
            Some(pod) if Arc::ptr_eq(&pod, &self.seen) => {}
            Some(pod) => {
                self.seen = pod;
                // The volumes of a pod that is being stopped stay as they are.
                if self.kill_at.is_none() && self.grace().is_none() {
                    self.sandbox.show(&self.seen["metadata"]["annotations"]);
                }
            }
            None => self.is_force_deleted = true,
        }
    }

    fn is_evicted(&self) -> bool {
        let overrun_at = self.sandbox.volumes.lock().overrun_at;
        overrun_at.is_some_and(|at| at.elapsed() >= self.eviction_delay)
            && !self.sandbox.pod.cluster.lacks(Safeguard::Eviction)
    }

    fn is_past_deadline(&self) -> bool {
        self.seen["spec"]["activeDeadlineSeconds"] == 1
    }

    /// Present if the pod is to stop.
    fn grace(&self) -> Option<Duration> {
        let seconds = |value: &Value| value.as_u64().map(Duration::from_secs);
        let own = seconds(&self.seen["spec"]["terminationGracePeriodSeconds"]);
        let graces = [
            (self.is_force_deleted || self.is_evicted()).then_some(LEAST_GRACE),
            seconds(&self.seen["metadata"]["deletionGracePeriodSeconds"]),
            own.filter(|_| self.is_past_deadline() || has_finished(&self.seen)),
        ];
        graces.into_iter().flatten().min().map(|grace| grace.max(LEAST_GRACE))
    }

    fn step(&mut self, now: Instant) {
        // The step that pulls an image goes on to start the container, whatever has become of the pod.
        if std::mem::take(&mut self.is_pulling) {
            return self.start_app(now);
        }
        if let Some(grace) = self.grace() {
            self.has_failed |= self.is_past_deadline();
            if self.kill_at.is_none() {
                tracing::info!("The kubelet stops the pod, with {grace:?} of grace");
                self.sandbox.pod.record(|life, now| life.stopped = Some(now));
                self.sandbox.terminate_app(Sender::Kubelet);
            }
            self.kill_at = Some(self.kill_at.map_or(now + grace, |at| at.min(now + grace)));
        }
        let restarts = self.seen["spec"]["restartPolicy"] == "Always";
        let is_done =
            self.kill_at.is_some() || self.sandbox.is_removed || (self.sandbox.exit_code.is_some() && !restarts);
        if is_done && !self.sandbox.app_runs() {
            return self.wind_up(now);
        }
        if !is_done && !self.sandbox.shim_runs() && self.sandbox.shim_may_run() {
            self.sandbox.start_shim(&self.seen);
        }
        if !is_done && self.has_passed_gate && !self.sandbox.app_runs() && now >= self.next_start {
            self.next_start = now + RESTART_BACKOFF;
            match std::mem::take(&mut self.sandbox.app.pull) {
                _ if !self.sandbox.app.has_image => {
                    self.report_app(&json!({ "waiting": { "reason": "ImagePullBackOff" } }))
                }
                Duration::ZERO => self.start_app(now),
                pull => {
                    self.report_app(&json!({ "waiting": { "reason": "PodInitializing" } }));
                    self.block(now, pull);
                    self.is_pulling = true;
                }
            }
        }
    }

    fn block(&mut self, now: Instant, length: Duration) {
        self.next_step = now + length;
        let seconds = length.as_secs_f64();
        self.sandbox
            .pod
            .record(|life, now| life.blocked.push(now..now + seconds));
    }

    fn start_app(&mut self, now: Instant) {
        let (cluster, node) = (&self.sandbox.pod.cluster, self.sandbox.node);
        let has_nri = !cluster.site.without_nri.contains(&node) && !cluster.has(&Fault::NoNri(node));
        let asked = self.agent.as_mut().filter(|_| has_nri);
        let was_vetted = asked.is_some();
        let is_refused = asked.is_some_and(|agent| !agent.allows_creation(&mut self.sandbox));
        if is_refused || self.sandbox.is_removed {
            return self.report_app(&json!({ "waiting": { "reason": "CreateContainerError" } }));
        }
        self.sandbox.start_app(&self.seen, was_vetted);
        self.report_app(&json!({ "running": {} }));
        if !self.sandbox.app.hook.is_zero() {
            self.block(now, self.sandbox.app.hook);
        }
    }

    fn report_app(&mut self, state: &Value) {
        let status = self.status.get_or_insert_default();
        status["initContainerStatuses"] = json!([
            { "name": SHIM_CONTAINER, "state": { "running": {} } },
            { "name": WAIT_CONTAINER, "state": { "terminated": { "exitCode": 0 } } },
        ]);
        status["containerStatuses"] = json!([{ "name": "main", "state": state }]);
    }

    /// The sidecar has its SIGTERM once the app has gone, and the pod its phase once the sidecar has.
    fn wind_up(&mut self, now: Instant) {
        if self.remove_at.is_none() {
            let own = self.seen["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap();
            let end = self.kill_at.unwrap_or(now + Duration::from_secs(own));
            self.remove_at = Some(end.max(now + LEAST_GRACE));
            if let Some(code) = self.sandbox.exit_code {
                self.report_app(
                    &json!({ "terminated": { "exitCode": code, "finishedAt": timestamp(self.sandbox.finished_at) } }),
                );
            }
            self.sandbox.terminate_shim();
        }
        if self.sandbox.shim_runs() && self.remove_at.is_some_and(|at| now < at) {
            return;
        }
        self.sandbox.remove();
        let has_succeeded = self.sandbox.exit_code == Some(0) && !self.has_failed;
        let phase = if has_succeeded { "Succeeded" } else { "Failed" };
        tracing::info!("The pod has {phase}");
        let message = self.sandbox.volumes.lock().message.clone();
        let status = self.status.get_or_insert_default();
        status["phase"] = phase.into();
        if has_succeeded {
            status["initContainerStatuses"] =
                json!([{ "name": SHIM_CONTAINER, "state": { "terminated": { "exitCode": 0, "message": message } } }]);
        }
        self.has_finished = true;
    }
}
