//! Runs the real webhook, the real shims and the agent's decisions against a fake Slurm and a fake Kubernetes, on tokio's clock.
//!
//! The fakes sit behind the product's two edges: `kube::Client` and `common::ssh::Transport`. Leader election, TLS,
//! SSH itself and the shell scripts are left out, and the end-to-end tests cover those.

mod agent;
mod api_server;
mod app;
mod checker;
mod fault;
mod kubelet;
mod pod;
mod quota;
pub mod random;
mod replica;
pub mod runtime;
mod safeguard;
mod sandbox;
pub mod slurm;
mod tenant;
mod timeline;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub use api_server::ApiServer;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
pub use checker::{Fate, Limit, Verdict, Violation};
use common::api::NAME;
pub use fault::Fault;
use parking_lot::{Mutex, MutexGuard};
pub use pod::{Pod, PodSpec, pod};
pub use safeguard::Safeguard;
use serde_json::json;
use tokio::time::{Instant, sleep};

use self::replica::Replica;
use self::slurm::{LoginHost, Slurm};

/// How often the fakes act, and conditions are looked at.
const TICK: Duration = Duration::from_millis(250);
const NAMESPACE: &str = "team";
/// What follows a Slurm user's name in Kubernetes.
const DOMAIN: &str = "@example.edu";

/// What differs from one site to another.
#[derive(Debug, Default)]
pub struct Site {
    /// They are `node1` and up.
    pub nodes: usize,
    /// The indexes of the nodes that have the agent.
    pub agents: Vec<usize>,
    /// Those whose runtime asks no agent before it creates a container.
    pub without_nri: Vec<usize>,
    /// The webhook's.
    pub flags: Vec<&'static str>,
    /// The longest pause between two of a kubelet's steps for a pod.
    pub kubelet_step: Duration,
    /// Nothing will stop a pod, so the fakes look less often at one whose app runs. That makes long runs quicker.
    pub is_calm: bool,
    pub off: Option<Safeguard>,
}

/// One cluster that both schedulers share. Clones refer to the same one.
#[derive(Clone)]
pub struct Cluster {
    pub api: ApiServer,
    slurm: Arc<Mutex<Slurm>>,
    site: Arc<Site>,
    replica: Arc<Mutex<Option<Replica>>>,
    /// Those that last just now.
    faults: Arc<Mutex<Vec<Fault>>>,
    /// The env of each app that has started, by its pod's UID.
    started: Arc<Mutex<BTreeMap<String, BTreeMap<String, String>>>>,
}

impl Cluster {
    /// With no agent, and a webhook that has these flags.
    pub async fn start(nodes: usize, flags: &[&'static str]) -> Self {
        Self::start_at(Site {
            nodes,
            flags: flags.to_vec(),
            ..Site::default()
        })
        .await
    }

    pub async fn start_at(site: Site) -> Self {
        let (api, slurm) = (ApiServer::default(), Arc::new(Mutex::new(Slurm::new(site.nodes))));
        slurm.lock().off = site.off;
        (0..site.nodes).for_each(|index| api.add_node(&slurm::node_name(index)));
        site.agents.iter().for_each(|node| api.set_agent(*node, true));
        api.create(
            "configmaps",
            json!({ "metadata": { "namespace": NAME, "name": common::api::agent::NAME } }),
        );
        api.create(
            "secrets",
            json!({
                "metadata": { "namespace": NAME, "name": format!("{NAME}-ssh-id-rsa") },
                "data": { "id_ed25519": new_key(), "known_hosts": "" },
            }),
        );
        let controller = slurm.clone();
        tokio::spawn(async move {
            loop {
                controller.lock().tick();
                sleep(TICK).await;
            }
        });
        let cluster = Self {
            api,
            slurm,
            site: site.into(),
            faults: Arc::default(),
            replica: Arc::default(),
            started: Arc::default(),
        };
        cluster.start_webhook().await;
        cluster
    }

    /// Replaces the replica, if there is one, by a new leader that remembers nothing.
    pub async fn start_webhook(&self) {
        self.launch_webhook();
        until(60, "the webhook is ready", || replica::ready(self).is_some()).await;
    }

    fn launch_webhook(&self) {
        self.stop_webhook();
        *self.replica.lock() = Some(Replica::launch(self));
    }

    pub fn stop_webhook(&self) {
        *self.replica.lock() = None;
    }

    /// Gives the pods' namespace a key and a Slurm user of its own.
    pub fn bring_own_user(&self, user: &str) {
        self.api.create(
            "secrets",
            json!({
                "metadata": { "namespace": NAMESPACE, "name": format!("{NAME}-ssh") },
                "data": { "id_ed25519": new_key(), "user": BASE64.encode(user) },
            }),
        );
    }

    /// Adds a rule by which these users' pods run as them.
    pub async fn run_as_their_users(&self, users: &[&str]) {
        let names = Vec::from_iter(users.iter().map(|user| format!("{user}{DOMAIN}")));
        let spec = json!({ "match": { "users": names }, "slurm": { "runAs": { "stripSuffix": DOMAIN } } });
        let rule = json!({ "apiVersion": format!("{NAME}.io/v1alpha1"), "kind": "PodRule", "metadata": { "name": "users" }, "spec": spec });
        self.api.create("podrules", rule);
        self.start_webhook().await;
    }

    /// The RPCs and the logins of the next simulated minute.
    pub async fn load_in_a_minute(&self) -> (u64, u64) {
        let count = || {
            let slurm = self.slurm();
            (slurm.calls, slurm.logins)
        };
        let before = count();
        sleep(Duration::from_secs(60)).await;
        (count().0 - before.0, count().1 - before.1)
    }

    /// As a pod reaches it, or else the webhook.
    fn login_host(&self, pod: Option<&Pod>) -> Arc<LoginHost> {
        Arc::new(LoginHost {
            slurm: self.slurm.clone(),
            pod: pod.map(|pod| pod.uid.clone()),
        })
    }

    fn lacks(&self, safeguard: Safeguard) -> bool {
        self.site.off == Some(safeguard)
    }

    pub fn slurm(&self) -> MutexGuard<'_, Slurm> {
        self.slurm.lock()
    }

    /// Sends the pod through admission, or tells why that refused it.
    pub async fn try_create(&self, spec: PodSpec) -> Result<Pod, String> {
        let admitted = replica::admit(self, &spec).await?;
        let pod = Pod::new(self.clone(), &spec, &self.api.create("pods", admitted));
        tokio::spawn(kubelet::run(pod.clone(), spec.app));
        Ok(pod)
    }

    /// Stops the webhook, and stores copies of a pod. No kubelet runs them, which suits one that stays gated.
    pub async fn stop_and_fill(&self, spec: PodSpec, count: usize) {
        let mut admitted = replica::admit(self, &spec).await.unwrap();
        self.stop_webhook();
        for number in 0..count {
            admitted["metadata"]["name"] = format!("gated-{number}").into();
            self.api.create("pods", admitted.clone());
        }
    }

    pub async fn create(&self, spec: PodSpec) -> Pod {
        self.try_create(spec).await.unwrap()
    }

    /// The promises that have been broken so far, of those that hold at any moment. Here a documented limit counts too.
    pub fn violations(&self) -> Vec<String> {
        let verdict = self.slurm().timeline.check_safety();
        let limits = verdict.limits.iter().map(|limit| format!("{limit:?}"));
        verdict
            .violations
            .iter()
            .map(ToString::to_string)
            .chain(limits)
            .collect()
    }

    /// Deletes every pod, and checks that no job is left and that no promise was broken on the way.
    pub async fn finish(&self) {
        self.api.pod_names().iter().for_each(|name| self.api.delete_pod(name));
        until(60, "every pod is gone", || self.api.pod_names().is_empty()).await;
        until(30, "no job outlives its pod", || self.slurm().jobs_of_pods().is_empty()).await;
        assert_eq!(self.violations(), [""; 0]);
    }
}

/// Fails unless the condition comes to hold within this many simulated seconds.
pub async fn until(seconds: u64, what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(seconds);
    while !holds() {
        assert!(Instant::now() < deadline, "not within {seconds} s: {what}");
        sleep(TICK).await;
    }
}

/// Fails unless the condition holds at each of this many simulated seconds.
pub async fn throughout(seconds: u64, what: &str, mut holds: impl FnMut() -> bool) {
    for second in 0..seconds {
        assert!(holds(), "no longer after {second} s: {what}");
        sleep(Duration::from_secs(1)).await;
    }
}

/// A random time up to this one.
fn up_to(longest: Duration) -> Duration {
    longest.mul_f64(fastrand::f64())
}

/// As a Secret holds it.
fn new_key() -> String {
    let key = common::ssh::generate_key().unwrap();
    BASE64.encode(key.to_openssh(Default::default()).unwrap())
}
