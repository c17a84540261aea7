//! A fake kube-scheduler and kubelet for one pod, which run the real sidecar. No container is ever restarted.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use common::api::NVIDIA_VARIABLE;
use common::api::keys::annotation;
use common::api::layout::Layout;
use common::api::protocol::{SHIM_CONTAINER, WAIT_CONTAINER};
use parking_lot::Mutex;
use serde_json::{Value, json};
use shim::{Annotations, Record, Sidecar};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use tracing::Instrument;

use crate::pod::{App, HOSTNAME, Pod, has_finished};
use crate::replica::Service;
use crate::slurm::{node_index, node_name};
use crate::{TICK, up_to};

/// The `volumeStatsAggPeriod` that we require.
const EVICTION_DELAY: Duration = Duration::from_secs(5);
/// The least that the kubelet leaves a sidecar after SIGTERM.
const SIDECAR_GRACE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Volumes {
    annotations: Annotations,
    record: Record,
    gate_is_open: bool,
    overrun_at: Option<Instant>,
}

#[derive(Clone, Default)]
struct Mounted(Arc<Mutex<Volumes>>);

impl shim::Volumes for Mounted {
    fn annotations(&mut self) -> Annotations {
        self.0.lock().annotations.clone()
    }

    fn load(&self) -> Record {
        self.0.lock().record
    }

    fn save(&mut self, record: Record) -> anyhow::Result<()> {
        self.0.lock().record = record;
        Ok(())
    }

    fn set_gate(&mut self, open: bool) -> anyhow::Result<()> {
        self.0.lock().gate_is_open = open;
        Ok(())
    }

    fn agent_socket(&self) -> Option<std::path::PathBuf> {
        None
    }

    fn evict(&mut self) -> anyhow::Result<()> {
        self.0.lock().overrun_at = Some(Instant::now());
        Ok(())
    }
}

pub(crate) async fn run(pod: Pod, app: App) {
    let span = tracing::info_span!("pod", name = pod.name);
    async {
        let Some(node) = schedule(&pod).await else { return };
        sleep(up_to(Duration::from_secs(1))).await;
        pod.cluster.slurm().checker.sandboxes.insert(pod.uid.clone());
        let phase = run_containers(&pod, app, node).await;
        pod.cluster.slurm().checker.sandboxes.remove(&pod.uid);
        tracing::info!("The pod has {phase}");
        report(&pod, json!({ "phase": phase })).await;
        if !pod.field("/metadata/deletionTimestamp").is_empty() {
            pod.delete();
        }
    }
    .instrument(span)
    .await;
}

/// Binds the pod to the node that it names, else to any. Nothing if the pod ends first.
async fn schedule(pod: &Pod) -> Option<usize> {
    const PINNED: &str = "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/0/matchFields/0/values/0";
    loop {
        let seen = pod.get().filter(|seen| !has_finished(seen))?;
        if seen["spec"]["schedulingGates"][0].is_null() && pod.cluster.api.is_up() {
            let named = seen
                .pointer(PINNED)
                .unwrap_or(&seen["spec"]["nodeSelector"][HOSTNAME])
                .as_str();
            let node = named.map_or_else(|| fastrand::usize(..pod.cluster.node_count), node_index);
            pod.cluster
                .api
                .patch_pod(&pod.name, &json!({ "spec": { "nodeName": node_name(node) } }));
            return Some(node);
        }
        sleep(TICK).await;
    }
}

async fn report(pod: &Pod, status: Value) {
    while !pod.cluster.api.is_up() {
        sleep(TICK).await;
    }
    pod.cluster.api.patch_pod(&pod.name, &json!({ "status": status }));
}

/// Returns the pod's last phase, once it has no processes.
async fn run_containers(pod: &Pod, app: App, node: usize) -> &'static str {
    let (cluster, volumes, mut seen) = (&pod.cluster, Mounted::default(), pod.get().unwrap());
    let request = seen["spec"]["initContainers"][0]["env"][0]["value"].as_str().unwrap();
    let request = serde_json::from_str(request).unwrap();
    let webhook = Arc::new(Service {
        cluster: cluster.clone(),
        token: pod.name.clone(),
    });
    let sidecar = Sidecar::new(webhook, cluster.login_host(), Box::new(volumes.clone())).unwrap();
    let (sigterm, terminated) = oneshot::channel::<()>();
    let mut sidecar =
        tokio::spawn(async move { sidecar.run(&request, async { _ = terminated.await }).await }.in_current_span());
    let shim = json!({ "name": SHIM_CONTAINER, "state": { "running": {} } });
    report(
        pod,
        json!({ "podIP": format!("10.0.{}.{}", node / 250, node % 250 + 1), "initContainerStatuses": [shim] }),
    )
    .await;

    let (mut started, mut has_passed_gate) = (None::<Instant>, false);
    let phase = loop {
        sleep(TICK).await;
        if let Some(now) = pod.get().filter(|now| cluster.api.is_up() && !Arc::ptr_eq(now, &seen)) {
            let annotations = &now["metadata"]["annotations"];
            volumes.0.lock().annotations =
                Annotations::parse(|name| annotations[name].as_str().unwrap_or_default().to_owned());
            seen = now;
        }
        let is_evicted = volumes
            .0
            .lock()
            .overrun_at
            .is_some_and(|at| at.elapsed() >= EVICTION_DELAY);
        let deleted = seen["metadata"]["deletionGracePeriodSeconds"].as_u64();
        if is_evicted || deleted.is_some() || seen["spec"]["activeDeadlineSeconds"] == 1 {
            let grace = deleted
                .or(seen["spec"]["terminationGracePeriodSeconds"].as_u64())
                .unwrap();
            sleep(started.map_or(Duration::ZERO, |_| app.stops_in.min(Duration::from_secs(grace)))).await;
            break "Failed";
        }
        match started {
            None if !has_passed_gate && volumes.0.lock().gate_is_open => {
                has_passed_gate = true;
                if app.pauses_shim {
                    sidecar.abort();
                }
                let state = if app.has_image {
                    start_app(pod, &seen, node);
                    started = Some(Instant::now());
                    json!({ "running": {} })
                } else {
                    json!({ "waiting": { "reason": "ImagePullBackOff" } })
                };
                let wait = json!({ "name": WAIT_CONTAINER, "state": { "terminated": { "exitCode": 0 } } });
                let status = json!({ "initContainerStatuses": [shim, wait], "containerStatuses": [{ "name": "main", "state": state }] });
                let pod = pod.clone();
                tokio::spawn(async move { report(&pod, status).await });
            }
            Some(at) if at.elapsed() >= app.runs_for => break "Succeeded",
            _ => {}
        }
    };
    cluster.slurm().checker.app_ends(&pod.name);
    drop(sigterm);
    if !app.pauses_shim
        && let Ok(ended) = timeout(SIDECAR_GRACE, &mut sidecar).await
    {
        ended.unwrap().unwrap();
    }
    sidecar.abort();
    phase
}

fn start_app(pod: &Pod, seen: &Value, node: usize) {
    let resolve = |variable: &Value| {
        let path = variable["valueFrom"]["fieldRef"]["fieldPath"]
            .as_str()
            .and_then(|path| path.split('\'').nth(1));
        let value = path.map_or(&variable["value"], |name| &seen["metadata"]["annotations"][name]);
        [&variable["name"], value]
            .map(|text| text.as_str().unwrap_or_default().to_owned())
            .into()
    };
    let env: BTreeMap<String, String> = seen["spec"]["containers"][0]["env"]
        .as_array()
        .unwrap()
        .iter()
        .map(resolve)
        .collect();
    let gpus: Vec<_> = env[NVIDIA_VARIABLE]
        .split(',')
        .filter_map(|gpu| gpu.parse().ok())
        .collect();
    tracing::info!("The app starts on {} with GPUs {gpus:?}", node_name(node));
    let mut slurm = pod.cluster.slurm();
    let granted = slurm.held_for(&pod.uid, node);
    let layout = seen["metadata"]["annotations"][annotation::GANG_LAYOUT].as_str();
    let shares_node = layout.is_some_and(|layout| !serde_json::from_str::<Layout>(layout).unwrap().is_plain());
    slurm
        .checker
        .app_starts(&pod.name, node, &gpus, granted.as_deref(), shares_node);
    pod.cluster.started.lock().insert(pod.uid.clone(), env);
}
