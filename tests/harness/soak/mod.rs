//! Many pod lives against competing batch jobs, under faults that a seed deals. A life is one pod, or one gang.

mod batch;
mod checker;
mod deck;
mod evidence;
mod faults;
mod injector;
mod lives;
mod memory;
mod report;
mod site;
mod suspension;
mod workloads;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, RwLock};
use std::time::{Duration, Instant, SystemTime};

pub use faults::Fault;
pub use report::Report;

use self::evidence::{AccountedJob, Evidence, Life, LoggedFault, LoggedSuspension, Records};
use crate::{Job, Lab, agent, in_this_lab, items, queue, state_dir, until, webhook};

const AGENT_NODE: &str = agent::NODE;
const PLAIN_NODE: &str = "node2";
const NODES: [&str; 2] = [AGENT_NODE, PLAIN_NODE];
const SITE_USER: &str = "k8s";
/// The lab's, in seconds.
const KILL_WAIT: u64 = 30;
const LEASE: u64 = 10;
/// A run of so many lives goes on until it has had every fault, and is long enough to judge memory by.
const LONG_RUN: usize = 200;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Depth {
    /// Only what a starved machine can bear: nothing depends on how soon a pod is stopped.
    Light,
    Full,
}

pub struct Plan {
    pub seed: u64,
    pub depth: Depth,
    pub faults: Vec<Fault>,
    pub lives: u32,
    pub at_once: u32,
    /// No life and no fault begins after this.
    pub until: Option<Instant>,
}

/// What the soak's threads share.
struct Run<'a> {
    plan: &'a Plan,
    namespace: String,
    owners: Vec<String>,
    /// Where apps and batch jobs leave their records, as the lab's hosts see it.
    dir: String,
    /// What explains a failure. It outlasts the lab.
    logs: PathBuf,
    begun: AtomicUsize,
    faults_made: AtomicUsize,
    over: AtomicBool,
    lives: Mutex<Vec<Life>>,
    suspensions: Mutex<Vec<LoggedSuspension>>,
    cancels: [RwLock<()>; 2],
}

impl Run<'_> {
    fn begins_lives(&self) -> bool {
        let Plan { lives, faults, .. } = self.plan;
        let lives = *lives as usize;
        let lacks_faults = lives >= LONG_RUN && self.faults_made.load(Ordering::Relaxed) < faults.len();
        (self.begun.load(Ordering::Relaxed) < lives || lacks_faults) && self.begins_faults()
    }

    fn begins_faults(&self) -> bool {
        !self.over.load(Ordering::Relaxed) && self.plan.until.is_none_or(|until| Instant::now() < until)
    }

    /// Sleeps, and tells whether the soak goes on.
    fn pause(&self, seconds: u64) -> bool {
        let start = Instant::now();
        while start.elapsed().as_secs() < seconds && !self.over.load(Ordering::Relaxed) {
            std::thread::sleep(Duration::from_millis(200));
        }
        !self.over.load(Ordering::Relaxed)
    }

    /// Read while the soak cancels a job on this node, and written during a fault that is known to delay the pod's stop.
    fn cancels_on(&self, node: &str) -> &RwLock<()> {
        &self.cancels[usize::from(node == PLAIN_NODE)]
    }

    /// The whole lines of one of the files in `dir`.
    fn read(&self, file: &str) -> String {
        let mut text = std::fs::read_to_string(state_dir().join(format!("soak-{}/{file}", self.namespace))).unwrap();
        text.truncate(text.rfind('\n').map_or(0, |end| end + 1));
        text
    }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

pub fn soak(lab: &Lab, plan: &Plan) -> Report {
    let dir = format!("/lab/soak-{}", lab.namespace);
    crate::run(&format!(
        "mkdir -m 777 {dir}; cd {dir}; umask 0; touch records ticks node{{1,2}}.{{0..3}}; cp $OLDPWD/tests/soak/*.sh ."
    ));
    let logs = state_dir().join(format!("log/soak-{}", lab.namespace));
    std::fs::create_dir(&logs).unwrap();
    println!("logs: {}", logs.display());
    // The rule comes before the new replicas, so that both know it from the first pod on.
    let owners = site::add_owners(lab, plan.depth);
    site::configure_webhook(lab);
    if plan.depth == Depth::Full {
        site::configure_slurm(lab);
    }
    let (since, earlier_hits) = (crate::run("date +%FT%T"), rate_limit_hits());
    let run = Run {
        plan,
        namespace: lab.namespace.clone(),
        owners,
        dir,
        logs,
        begun: 0.into(),
        faults_made: 0.into(),
        over: false.into(),
        lives: Mutex::default(),
        suspensions: Mutex::default(),
        cancels: Default::default(),
    };
    let (faults, memory) = run_threads(&run);
    Report::new(
        gather(lab, &run, faults, &since, earlier_hits),
        plan.faults.clone(),
        memory,
    )
}

fn run_threads(run: &Run<'_>) -> (Vec<LoggedFault>, Vec<memory::Sample>) {
    std::thread::scope(|scope| {
        let workers = Vec::from_iter((0..run.plan.at_once).map(|_| scope.spawn(in_this_lab(|| lives::run_lives(run)))));
        scope.spawn(in_this_lab(|| batch::compete(run)));
        let faults = scope.spawn(in_this_lab(|| injector::inject_faults(run)));
        let (mut memory, mut next_sample) = (Vec::new(), 0);
        while !workers.iter().all(|worker| worker.is_finished()) {
            // It has panicked, and the lives would wait for the rest of the deck.
            if faults.is_finished() && run.begins_faults() {
                run.over.store(true, Ordering::Relaxed);
            }
            if now() >= next_sample {
                memory.push(memory::sample());
                next_sample = now() + 10;
            }
            std::thread::sleep(Duration::from_millis(500));
        }
        run.over.store(true, Ordering::Relaxed);
        (faults.join().unwrap(), memory)
    })
}

fn rate_limit_hits() -> usize {
    let log = std::fs::read(state_dir().join("log/slurmctld.log")).unwrap();
    String::from_utf8_lossy(&log).matches("rate limit exceeded").count()
}

fn gather(lab: &Lab, run: &Run<'_>, faults: Vec<LoggedFault>, since: &str, earlier_hits: usize) -> Evidence {
    crate::run(&format!("scancel --name {}", run.namespace));
    let ours = || {
        Vec::from_iter(
            queue()
                .into_iter()
                .filter(|job: &Job| job.comment.starts_with(&run.namespace)),
        )
    };
    let sacct = || {
        let options = format!("--allusers --allocations --noheader --parsable2 --starttime {since}");
        crate::run(&format!(
            "SLURM_TIME_FORMAT=%s sacct {options} --format {}",
            AccountedJob::FIELDS
        ))
    };
    // What is still there when these time out is the checker's to report.
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        until("the queue is empty", ours, Vec::is_empty);
        let runs = |row: &str| row.contains("|RUNNING|") && (row.contains("|life-") || row.contains("|orphan-"));
        until("sacct has every end", sacct, |rows| !rows.lines().any(runs));
    }))
    .ok();
    let (records, rows) = (run.read("records") + &run.read("ticks"), sacct());
    let events = lab.kubectl("get events -o custom-columns=:lastTimestamp,:involvedObject.name,:reason,:message");
    for (name, text) in [
        ("records", &records),
        ("sacct", &rows),
        ("events", &events),
        ("webhook", &webhook::logs()),
        ("agent", &agent::logs()),
    ] {
        std::fs::write(run.logs.join(name), text).unwrap();
    }
    Evidence {
        lives: run.lives.lock().unwrap().clone(),
        records: Records::parse(&records),
        jobs: rows.lines().filter_map(AccountedJob::parse).collect(),
        faults,
        suspensions: run.suspensions.lock().unwrap().clone(),
        leaked: ours(),
        secrets: items(&lab.path("api/v1", "secrets")).len(),
        rate_limit_hits: rate_limit_hits() - earlier_hits,
    }
}
