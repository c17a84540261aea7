//! Drives the lab as a user would. A test that cannot reach the lab fails.

pub mod agent;
mod api;
mod gpus;
mod pods;
mod shell;
mod slurm;
pub mod soak;
mod turn;
pub mod webhook;

use std::cell::RefCell;
use std::fmt::Debug;
use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};

pub use api::{Reply, get, items, request, request_as};
pub use pods::{App, Pod, PodSpec, pod};
pub use shell::{lab, memory_kib, on, repository, restart, run, try_lab, try_on, try_run, with_input};
pub use slurm::{Job, add_user, queue, sbatch};
use turn::{LABS, Need, Turn};
pub use turn::{in_this_lab, state_dir};

pub const NAME: &str = "k8s-slurm-injector";
/// Only a test that fails waits this long. On a busy machine a pod can take over a minute to start.
const TIMEOUT: Duration = Duration::from_secs(240);

/// `LAB_SLOWDOWN`: how many times longer than usual a wait may take, as under emulation.
fn slowdown() -> u32 {
    std::env::var("LAB_SLOWDOWN").map_or(1, |factor| factor.parse().expect("LAB_SLOWDOWN is a whole number"))
}

/// `LAB_TIMEOUT`, in seconds, makes a test that is expected to fail do so sooner.
fn timeout() -> Duration {
    let seconds = |text: String| Duration::from_secs(text.parse().expect("LAB_TIMEOUT is a whole number"));
    std::env::var("LAB_TIMEOUT").map_or(TIMEOUT * slowdown(), seconds)
}

/// Waits for `look` to succeed, and fails with its last error if it never does.
#[track_caller]
pub fn eventually<T, E: Debug>(what: &str, mut look: impl FnMut() -> Result<T, E>) -> T {
    let start = Instant::now();
    loop {
        match look() {
            Ok(found) => return found,
            Err(last) if start.elapsed() > timeout() => {
                panic!("timed out until {what}; last seen: {last:?}")
            }
            Err(_) => {
                let pause = (start.elapsed() / 10).clamp(Duration::from_millis(200), Duration::from_millis(700));
                std::thread::sleep(pause * slowdown());
            }
        }
    }
}

/// Waits until what `look` sees is accepted, and returns it.
#[track_caller]
pub fn until<T: Debug>(what: &str, mut look: impl FnMut() -> T, accept: impl Fn(&T) -> bool) -> T {
    eventually(what, || {
        Some(look())
            .map(|seen| if accept(&seen) { Ok(seen) } else { Err(seen) })
            .unwrap()
    })
}

/// Asserts that something stays true, for where the passing of time is the thing under test.
#[track_caller]
pub fn throughout(seconds: u64, what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while start.elapsed().as_secs() < seconds {
        assert!(holds(), "after {:?} it is no longer so that {what}", start.elapsed());
        std::thread::sleep(Duration::from_secs(1));
    }
}

/// One test's share of the lab: a namespace, and its turn. Dropping it puts everything back.
pub struct Lab {
    pub namespace: String,
    /// The node whose GPUs this test has to itself, if it asked for one.
    pub node: &'static str,
    undo: RefCell<Vec<Box<dyn FnOnce()>>>,
    turn: Turn,
    began: Instant,
}

impl Lab {
    /// For a test that takes no GPU and breaks nothing.
    pub fn shared() -> Self {
        Self::enter(Need::Nothing, "test")
    }

    /// Like `shared`, in a namespace whose name starts so.
    pub fn shared_as(prefix: &str) -> Self {
        Self::enter(Need::Nothing, prefix)
    }

    /// With the GPUs of `self.node`.
    pub fn one_node() -> Self {
        Self::enter(Need::OneNode, "test")
    }

    /// With the GPUs of the node that has the agent.
    pub fn agent_node() -> Self {
        Self::enter(Need::FirstNode, "test")
    }

    pub fn both_nodes() -> Self {
        Self::enter(Need::BothNodes, "test")
    }

    /// With no other test running, for faults and for settings.
    pub fn alone() -> Self {
        let lab = Self::enter(Need::Everything, "test");
        slurm::await_no_planned_node();
        lab
    }

    fn enter(need: Need, prefix: &str) -> Self {
        let (turn, began) = (Turn::take(need), Instant::now());
        let namespace = format!("{prefix}-{:06x}", fastrand::u32(..1 << 24));
        let made = request(
            "POST",
            "/api/v1/namespaces",
            &serde_json::json!({ "metadata": { "name": namespace } }),
        );
        assert!(made.is_ok(), "cannot reach the lab (run `make lab`): {made:?}");
        let account = format!("/api/v1/namespaces/{namespace}/serviceaccounts/default");
        until(
            "the namespace has its service account",
            || get(&account),
            |account| !account.is_null(),
        );
        Self {
            namespace,
            node: turn.node(),
            undo: RefCell::default(),
            turn,
            began,
        }
    }

    /// Runs kubectl in the test's namespace. The arguments are read by a shell.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        run(&format!("kubectl -n {} {arguments}", self.namespace))
    }

    pub fn try_kubectl(&self, arguments: &str) -> Result<String, String> {
        try_run(&format!("kubectl -n {} {arguments}", self.namespace))
    }

    /// `kubectl apply` of YAML or JSON. Both outcomes carry what it printed, warnings included.
    pub fn try_apply(&self, manifest: &impl ToString) -> Result<String, String> {
        with_input(
            "head",
            &format!("kubectl -n {} apply -f - 2>&1", self.namespace),
            &manifest.to_string(),
        )
    }

    #[track_caller]
    pub fn apply(&self, manifest: &impl ToString) -> String {
        self.once_reviewed(|| self.try_apply(manifest)).unwrap()
    }

    /// Repeats a write for which the API server could not call the webhook, in a test that may break things. Kubernetes
    /// can take the replicas out of their Service some time after a fault, even once they answer again.
    #[track_caller]
    fn once_reviewed<T: Debug>(&self, write: impl FnMut() -> T) -> T {
        until("the webhook is called", write, |answer| {
            !(self.turn.is_alone() && format!("{answer:?}").contains("failed calling webhook"))
        })
    }

    /// The API's path for a kind in the test's namespace, such as `path("apis/batch/v1", "jobs")`.
    pub fn path(&self, group: &str, plural: &str) -> String {
        format!("/{group}/namespaces/{}/{plural}", self.namespace)
    }

    /// Whether the lab has Kubernetes `1.minor` or later. If not, says that the check of `feature` is skipped.
    pub fn has_kubernetes(&self, minor: u32, feature: &str) -> bool {
        let version = || get("/version")["minor"].as_str().and_then(|it| it.parse::<u32>().ok());
        let has = until("the API server tells its version", version, Option::is_some) >= Some(minor);
        if !has {
            let test = std::thread::current().name().unwrap_or_default().to_owned();
            let line = format!("SKIPPED in {test}: {feature}, for want of Kubernetes 1.{minor}\n");
            // The test runner would hide what `eprintln!` writes in a test that passes.
            std::io::stderr().write_all(line.as_bytes()).unwrap();
        }
        has
    }

    /// Has this done when the test ends, however it ends.
    pub fn afterwards(&self, undo: impl FnOnce() + 'static) {
        self.undo.borrow_mut().push(Box::new(undo));
    }

    /// Stops a service until `start`, or until the test ends.
    pub fn stop(&self, service: &'static str) {
        assert!(self.turn.is_alone(), "a fault needs Lab::alone()");
        self.afterwards(move || shell::start(&[service]));
        lab(&["stop", service]);
    }

    pub fn start(&self, service: &str) {
        shell::start(&[service]);
    }

    /// Restarts the webhook with these `SLURM_INJECTOR_NAME=value` settings, until the test ends.
    pub fn configure(&self, settings: &[&str]) {
        assert!(self.turn.is_alone(), "settings need Lab::alone()");
        let names: Vec<_> = settings
            .iter()
            .map(|setting| format!("{}-", setting.split('=').next().unwrap()))
            .collect();
        self.afterwards(move || webhook::change(&format!("set env deployment/{NAME} {}", names.join(" "))));
        let quoted: Vec<_> = settings.iter().map(|setting| format!("'{setting}'")).collect();
        webhook::change(&format!("set env deployment/{NAME} {}", quoted.join(" ")));
    }

    /// Scales the webhook to nothing until `webhook::scale(2)`, or until the test ends.
    pub fn stop_webhook(&self) {
        assert!(self.turn.is_alone(), "a fault needs Lab::alone()");
        self.afterwards(|| webhook::scale(2));
        webhook::scale(0);
    }

    /// What a failed test's author needs to see.
    fn print_evidence(&self) {
        println!("The daemons' logs are in {}/log", state_dir().display());
        let script = format!(
            "kubectl -n {0} get pods -o wide; kubectl -n {0} get events | tail -n 20; squeue; \
             for pod in $(kubectl -n {0} get pods -o name | head -n 4); do kubectl -n {0} logs $pod --all-containers --prefix --ignore-errors --tail 15; done; \
             kubectl -n {NAME} logs --selector app={NAME} --prefix --tail 12; \
             kubectl -n {NAME} logs daemonset/{NAME}-agent --tail 12",
            self.namespace
        );
        println!(
            "{}",
            try_run(&format!("exec 2>&1; {script}")).unwrap_or_else(|output| output)
        );
    }

    /// The test runner's own times would include the wait for the turn.
    fn record_time(&self) {
        let (seconds, thread) = (self.began.elapsed().as_secs(), std::thread::current());
        let (need, lab, name) = (self.turn.need, self.turn.lab + 1, thread.name().unwrap_or_default());
        let line = format!("{seconds} {need:?} lab{lab} {name}\n");
        let file = File::options()
            .create(true)
            .append(true)
            .open(LABS[0].join("log/test-times.log"));
        file.and_then(|mut file| file.write_all(line.as_bytes())).unwrap();
    }

    fn clean_up(&self) {
        let none = serde_json::json!({ "gracePeriodSeconds": 1 });
        request(
            "DELETE",
            &format!("/api/v1/namespaces/{}", self.namespace),
            &serde_json::Value::Null,
        );
        // The namespace's controller takes five seconds to begin.
        let is_mine = |job: &Job| job.comment.starts_with(&self.namespace);
        let left = || {
            request("DELETE", &self.path("api/v1", "pods"), &none);
            queue().into_iter().filter(is_mine).collect::<Vec<_>>()
        };
        until("the test's jobs have left the queue", left, Vec::is_empty);
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.print_evidence();
        }
        let mut steps = self.undo.take();
        let attempt =
            |step: Box<dyn FnOnce() + '_>| std::panic::catch_unwind(std::panic::AssertUnwindSafe(step)).is_ok();
        let undone = steps.drain(..).rev().map(&attempt).filter(|done| !done).count() == 0;
        let cleaned = attempt(Box::new(|| self.clean_up()));
        self.record_time();
        assert!(
            undone && cleaned || std::thread::panicking(),
            "the lab could not be put back"
        );
    }
}
