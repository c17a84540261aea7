//! Makes each workload's pods, does to them what their fate says, and records how they ended.

use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use super::evidence::{Life, Records, Start};
use super::workloads::{self, Fate, Workload};
use super::{AGENT_NODE, KILL_WAIT, NODES, Run, SITE_USER, batch, now, site};
use crate::{NAME, Pod, PodSpec, Reply, eventually, get, on, request, request_as, try_run, until};

/// Far longer than any queue of the soak, in seconds.
const STUCK_TIMEOUT: u64 = 480;
const POLL_INTERVAL: Duration = Duration::from_millis(700);

/// A workload whose pods exist, with the record of each.
pub struct Launched(Vec<(Pod, Life)>);

pub fn run_lives(run: &Run<'_>) {
    while run.begins_lives() {
        let number = run.begun.fetch_add(1, Ordering::Relaxed);
        let mut rng = Rng::with_seed(run.plan.seed << 32 | number as u64);
        let workload = workloads::workload(run, number, &mut rng);
        let mut launched = Launched::new(run, &workload);
        launched.meet(run, workload.fate, &mut rng);
        launched.finish(run);
    }
}

/// One running pod on each node.
pub fn start_orphans(run: &Run<'_>) -> [Launched; 2] {
    let title = |node| format!("orphan-{node}-{}", run.faults_made.load(Ordering::Relaxed));
    let mut orphans = NODES.map(|node| Launched::new(run, &workloads::orphan(run, title(node), node)));
    orphans.iter_mut().for_each(|orphan| drop(orphan.await_start(run)));
    orphans
}

/// One running pod on each node that has work left, and their jobs.
pub fn start_witnesses(run: &Run<'_>) -> ([Launched; 2], Vec<String>) {
    let title = |node| format!("life-witness-{node}-{}", run.faults_made.load(Ordering::Relaxed));
    let mut witnesses = NODES.map(|node| Launched::new(run, &workloads::witness(run, title(node), node)));
    let starts = witnesses.iter_mut().filter_map(|witness| witness.await_start(run));
    let jobs = starts.map(|start| start.job).collect();
    (witnesses, jobs)
}

pub fn kill_orphans(mut orphans: [Launched; 2]) -> [Launched; 2] {
    for (orphan, node) in orphans.iter_mut().zip(NODES) {
        let (pod, life) = &mut orphan.0[0];
        // The sandbox goes first, or the kubelet would start the shim again.
        if pod.signal(node, "'/pause -P'", "KILL") {
            let cgroup = format!("pod{}", pod.uid.replace('-', "[-_]"));
            on(
                node,
                &format!("kill -KILL $(grep -ls '{cgroup}' /proc/[0-9]*/cgroup | cut -d / -f 3) || true"),
            );
            life.stopped_at = Some(now());
        }
    }
    orphans
}

impl Launched {
    fn new(run: &Run<'_>, workload: &Workload) -> Self {
        let launch = |(spec, gpus): &(PodSpec, u32)| {
            let pod = create(run, spec, workload.owner.as_deref());
            let user = workload.owner.as_deref().unwrap_or(SITE_USER);
            let life = Life {
                name: pod.name.clone(),
                uid: pod.uid.clone(),
                title: workload.title.clone(),
                user: user.to_owned(),
                gpus: *gpus as usize,
                created_at: now(),
                ..Life::new(workload.shape, workload.fate)
            };
            (pod, life)
        };
        Self(workload.pods.iter().map(launch).collect())
    }

    fn meet(&mut self, run: &Run<'_>, fate: Fate, rng: &mut Rng) {
        let early = fate == Fate::DeleteEarly || fate == Fate::KillShim && rng.bool();
        let start = if early {
            sleep(Duration::from_millis(rng.u64(..5000)));
            None
        } else if let Some(start) = self.await_start(run) {
            Some(start)
        } else {
            return;
        };
        let first = self.0[0].0.clone();
        match (fate, start) {
            (Fate::DeleteEarly | Fate::Delete, _) => self.delete(&Value::Null),
            (Fate::ForceDelete, _) => self.delete(&json!({ "gracePeriodSeconds": 0 })),
            (Fate::Cancel | Fate::CancelInHook, Some(start)) => self.cancel(run, &start),
            (Fate::KillShim, _) => NODES
                .iter()
                .for_each(|node| _ = first.signal(node, "/slurm-shim", "KILL")),
            (Fate::KillSandbox, Some(start)) => {
                self.note_stop(1);
                first.signal(&start.node, "'/pause -P'", "KILL");
                self.wait(STUCK_TIMEOUT, |own| own.0[0].1.is_over());
                // The rest of a gang would wait for a replacement.
                self.0
                    .iter_mut()
                    .for_each(|(_, life)| life.stopped_at = life.stopped_at.or(Some(now())));
                self.delete(&Value::Null);
            }
            (Fate::EditGrant, _) => {
                let edit = json!({ "metadata": { "annotations": { format!("{NAME}/gpus.0-0"): "3,2,1,0" } } });
                let answered = |reply: &Reply| (200..500).contains(&reply.status);
                let reply = until(
                    "the edit is answered",
                    || request("PATCH", &first.path, &edit),
                    answered,
                );
                self.0[0].1.edit_accepted = reply.is_ok();
            }
            _ => {}
        }
    }

    /// Waits for the pods' end, and hands in their records.
    pub fn finish(mut self, run: &Run<'_>) {
        self.wait(STUCK_TIMEOUT, Self::is_over);
        for (pod, mut life) in self.0 {
            life.stuck = !life.is_over();
            let log = format!("{life:#?}\n{}\n", pod.log("slurm-shim"));
            std::fs::write(run.logs.join(&pod.name), log).unwrap();
            delete(&pod, &Value::Null);
            life.deleted_at = now();
            run.lives.lock().unwrap().push(life);
        }
    }

    fn look(&mut self) {
        for (pod, life) in &mut self.0 {
            let reply = request("GET", &pod.path, &Value::Null);
            life.gone |= reply.status == 404;
            if reply.is_ok() {
                life.see(&reply.json());
            }
        }
    }

    fn is_over(&self) -> bool {
        self.0.iter().all(|(_, life)| life.is_over())
    }

    fn wait(&mut self, seconds: u64, done: impl Fn(&Self) -> bool) {
        let deadline = (now() + seconds).min(self.0[0].1.created_at + STUCK_TIMEOUT);
        self.look();
        while !done(self) && now() < deadline {
            sleep(POLL_INTERVAL);
            self.look();
        }
    }

    /// By the first app's own record, since a pod in its hook is not `Running`.
    fn await_start(&mut self, run: &Run<'_>) -> Option<Start> {
        let uid = self.0[0].0.uid.clone();
        let start = || {
            let records = run.read("records");
            let line = records
                .lines()
                .find(|line| line.starts_with("app ") && line.contains(&uid))?;
            Records::parse(line).starts.pop()
        };
        self.wait(STUCK_TIMEOUT, |own| own.0[0].1.is_over() || start().is_some());
        start()
    }

    /// Records that the soak stops the first so many pods. One that is ending already needs another explanation.
    fn note_stop(&mut self, count: usize) {
        self.look();
        for (_, life) in self.0.iter_mut().take(count) {
            if !life.is_over() && life.seen["stopped"].is_null() {
                life.stopped_at = life.stopped_at.or(Some(now()));
            }
        }
    }

    fn delete(&mut self, options: &Value) {
        self.note_stop(usize::MAX);
        self.0.iter().for_each(|(pod, _)| delete(pod, options));
    }

    fn cancel(&mut self, run: &Run<'_>, Start { job, node, .. }: &Start) {
        let lives = || self.0.iter().map(|(_, life)| life);
        let (gpus, hooked) = (
            lives().map(|life| life.gpus).max().unwrap(),
            self.0[0].1.fate == Fate::CancelInHook,
        );
        // It keeps clear of the faults under which the promise is not made.
        let is_at_risk = |other: &&str| {
            if *other == AGENT_NODE {
                hooked
            } else {
                other == node || self.0.len() > 1
            }
        };
        let _no_faults = Vec::from_iter(
            NODES
                .into_iter()
                .filter(is_at_risk)
                .map(|node| run.cancels_on(node).read()),
        );
        if gpus > 0 {
            batch::submit(
                run,
                &format!("--dependency afterany:{job} --nodelist {node} --gres gpu:{gpus}"),
            );
        }
        self.note_stop(usize::MAX);
        eventually("the job is cancelled", || {
            try_run(&format!("timeout 5 scancel --quiet {job}"))
        });
        self.wait(KILL_WAIT, Self::is_over);
    }
}

/// Tries on through outages.
fn create(run: &Run<'_>, spec: &PodSpec, owner: Option<&str>) -> Pod {
    let pods = format!("/api/v1/namespaces/{}/pods", run.namespace);
    let name = spec.json["metadata"]["name"].as_str().unwrap();
    let user = owner.map(site::kubernetes_name);
    eventually("a pod is created", || {
        let reply = request_as(user.as_deref().as_slice(), "POST", &pods, &spec.json);
        let path = format!("{pods}/{name}");
        let uid = get(&path)["metadata"]["uid"].as_str().ok_or(reply)?.to_owned();
        Ok::<_, Reply>(Pod {
            name: name.to_owned(),
            uid,
            path,
        })
    })
}

fn delete(pod: &Pod, options: &Value) {
    until(
        "a pod is deleted",
        || request("DELETE", &pod.path, options),
        |reply| reply.is_ok() || reply.status == 404,
    );
}
