//! A pod's processes on its node: the real sidecar, and an app. They go on without a kubelet.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use common::Epoch;
use common::api::keys::annotation;
use common::api::layout::Layout;
use common::api::{NVIDIA_VARIABLE, stop_note};
use parking_lot::Mutex;
use serde_json::Value;
use shim::{AgentStream, Annotations, Record, Sidecar};
use tokio::io::DuplexStream;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tracing::Instrument;

use crate::app::Process;
use crate::pod::{App, Pod};
use crate::replica::Service;
use crate::slurm::{GPUS, node_name};
use crate::timeline::{NEVER, Run, Seconds, Sender};
use crate::{Fault, Safeguard, tenant};

const KILLED: u8 = 137;

#[derive(Default)]
pub(crate) struct Volumes {
    annotations: Annotations,
    pub(crate) signed_grant: String,
    record: Record,
    pub(crate) gate_is_open: bool,
    pub(crate) overrun_at: Option<Instant>,
    /// The shim's termination message. The kubelet's last run of it stands for all.
    pub(crate) message: String,
    pub(crate) agent_listens: bool,
    /// The agent's end of a connection that it has yet to accept.
    pub(crate) incoming: Option<DuplexStream>,
}

struct Mounted(Arc<Mutex<Volumes>>);

#[async_trait]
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

    async fn connect_to_agent(&mut self) -> Option<Box<dyn AgentStream>> {
        let mut volumes = Some(self.0.lock()).filter(|volumes| volumes.agent_listens)?;
        let (ours, theirs) = tokio::io::duplex(4096);
        volumes.incoming = Some(theirs);
        Some(Box::new(ours))
    }

    fn note_stop(&mut self, at: Epoch) -> anyhow::Result<()> {
        self.0.lock().message += &stop_note::line(at);
        Ok(())
    }

    fn evict(&mut self) -> anyhow::Result<()> {
        self.0.lock().overrun_at.get_or_insert_with(Instant::now);
        Ok(())
    }
}

struct Shim {
    task: JoinHandle<()>,
    /// Dropping it is the SIGTERM.
    sigterm: Option<oneshot::Sender<()>>,
}

pub(crate) struct Sandbox {
    pub(crate) pod: Pod,
    pub(crate) node: usize,
    pub(crate) app: App,
    pub(crate) volumes: Arc<Mutex<Volumes>>,
    shim: Option<Shim>,
    process: Option<Process>,
    /// Of the app's last run.
    pub(crate) exit_code: Option<u8>,
    pub(crate) finished_at: Epoch,
    pub(crate) is_removed: bool,
}

impl Sandbox {
    pub(crate) fn create(pod: Pod, app: App, node: usize) -> Self {
        pod.cluster.slurm().sandboxes.insert(pod.uid.clone());
        Self {
            pod,
            node,
            app,
            volumes: Arc::default(),
            shim: None,
            process: None,
            exit_code: None,
            finished_at: 0,
            is_removed: false,
        }
    }

    pub(crate) fn show(&self, annotations: &Value) {
        let read = |name: &str| annotations[name].as_str().unwrap_or_default().to_owned();
        let mut volumes = self.volumes.lock();
        (volumes.annotations, volumes.signed_grant) = (Annotations::parse(read), read(annotation::SIGNED_GRANT));
    }

    pub(crate) fn app_runs(&self) -> bool {
        self.process.is_some()
    }

    pub(crate) fn app_runs_beyond(&self, time: Duration) -> bool {
        self.process.is_some_and(|process| process.runs_beyond(time))
    }

    pub(crate) fn shim_runs(&self) -> bool {
        self.shim.as_ref().is_some_and(|shim| !shim.task.is_finished())
    }

    pub(crate) fn shim_may_run(&self) -> bool {
        let is_paused = self.app.pauses_shim && (self.app_runs() || self.exit_code.is_some());
        !is_paused && !self.pod.cluster.has(&Fault::Shim(self.pod.name.clone()))
    }

    /// Does what the passing of time calls for.
    pub(crate) fn tick(&mut self) {
        if let Some((code, did_its_work)) = self.process.as_ref().and_then(Process::result) {
            self.end_app(code, did_its_work);
        }
        if self.shim.is_some() && !self.shim_may_run() {
            self.kill_shim();
        }
    }

    pub(crate) fn start_shim(&mut self, seen: &Value) {
        let request = seen["spec"]["initContainers"][0]["env"][0]["value"].as_str().unwrap();
        let request = serde_json::from_str(request).unwrap();
        let (webhook, host) = (
            Arc::new(Service::of(&self.pod)),
            self.pod.cluster.login_host(Some(&self.pod)),
        );
        let sidecar = Sidecar::new(&request, webhook, host, Box::new(Mounted(self.volumes.clone()))).unwrap();
        let (sigterm, terminated) = oneshot::channel();
        let run = async move { sidecar.run(async { _ = terminated.await }).await.unwrap() };
        self.shim = Some(Shim {
            task: tokio::spawn(run.in_current_span()),
            sigterm: Some(sigterm),
        });
    }

    pub(crate) fn terminate_shim(&mut self) {
        if self.shim.as_mut().and_then(|shim| shim.sigterm.take()).is_some() {
            self.pod.record(|life, _| life.shim_was_told = true);
        }
    }

    fn kill_shim(&mut self) {
        self.shim.take().inspect(|shim| shim.task.abort());
        self.volumes.lock().gate_is_open = false;
    }

    /// With the variables that the kubelet makes from its copy of the pod.
    pub(crate) fn start_app(&mut self, seen: &Value, was_vetted: bool) {
        let (pod, env) = (&self.pod, environment(seen));
        // NVIDIA's images set it to `all`.
        let named = env
            .get(NVIDIA_VARIABLE)
            .filter(|_| !pod.cluster.lacks(Safeguard::DeviceVariable));
        let gpus: Vec<_> = match named.map_or("all", String::as_str) {
            "all" => (0..GPUS).collect(),
            "" | "void" | "none" => Vec::new(),
            list => list.split(',').map(|gpu| gpu.parse().unwrap()).collect(),
        };
        tracing::info!("The app starts on {} with GPUs {gpus:?}", node_name(self.node));
        let layout = seen["metadata"]["annotations"][annotation::GANG_LAYOUT].as_str();
        let grant = pod.cluster.slurm().held_for(&pod.uid, self.node);
        pod.record(|life, now| {
            life.runs.push(Run {
                span: now..NEVER,
                gpus,
                grant,
                shares_node: layout.is_some_and(|layout| !serde_json::from_str::<Layout>(layout).unwrap().is_plain()),
                did_its_work: false,
                was_killed: false,
                was_vetted,
                frozen: Vec::new(),
                sigterms: Vec::new(),
            });
        });
        pod.cluster.started.lock().insert(pod.uid.clone(), env);
        self.process = Some(Process::start(self.app));
        if self.app.misuses_its_token {
            tokio::spawn(tenant::misuse_token(pod.clone()).in_current_span());
        }
    }

    fn record_run(&self, edit: impl FnOnce(&mut Run, Seconds)) {
        self.pod.record(|life, now| edit(life.runs.last_mut().unwrap(), now));
    }

    pub(crate) fn terminate_app(&mut self, sender: Sender) {
        if let Some(process) = &mut self.process {
            process.terminate();
            self.record_run(|run, now| run.sigterms.push((now, sender)));
        }
        self.tick();
    }

    pub(crate) fn has_pending_sigterm(&self) -> bool {
        self.process.is_some_and(|process| process.has_pending_sigterm)
    }

    pub(crate) fn freeze_app_from(&mut self, age: Duration) {
        if self.process.as_mut().is_some_and(|process| process.freeze_from(age)) {
            self.record_run(|run, now| run.frozen.push(now..NEVER));
        }
    }

    pub(crate) fn thaw_app(&mut self) {
        if self.process.as_mut().is_some_and(Process::thaw) {
            self.record_run(|run, now| run.frozen.last_mut().unwrap().end = now);
            self.tick();
        }
    }

    /// A frozen one too.
    pub(crate) fn kill_app(&mut self) {
        if self.app_runs() {
            self.end_app(KILLED, false);
        }
    }

    fn end_app(&mut self, code: u8, did_its_work: bool) {
        tracing::info!("The app exits with {code}");
        (self.process, self.exit_code, self.finished_at) = (None, Some(code), common::now());
        self.record_run(|run, now| {
            (run.span.end, run.did_its_work, run.was_killed) = (now, did_its_work, code == KILLED);
            run.frozen.iter_mut().for_each(|span| span.end = span.end.min(now));
        });
    }

    /// Kills all that is left.
    pub(crate) fn remove(&mut self) {
        self.kill_app();
        self.kill_shim();
        self.is_removed = true;
        self.pod.cluster.slurm().sandboxes.remove(&self.pod.uid);
        self.pod.record(|life, now| _ = life.ended.get_or_insert(now));
    }
}

fn environment(pod: &Value) -> BTreeMap<String, String> {
    let resolve = |variable: &Value| {
        let path = variable["valueFrom"]["fieldRef"]["fieldPath"]
            .as_str()
            .and_then(|path| path.split('\'').nth(1));
        let value = path.map_or(&variable["value"], |name| &pod["metadata"]["annotations"][name]);
        [&variable["name"], value]
            .map(|text| text.as_str().unwrap_or_default().to_owned())
            .into()
    };
    let variables = pod["spec"]["containers"][0]["env"].as_array().unwrap();
    variables.iter().map(resolve).collect()
}
