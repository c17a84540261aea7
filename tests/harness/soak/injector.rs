//! Makes the faults, one at a time, and logs each.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering;

use fastrand::Rng;

use super::deck::deal;
use super::evidence::LoggedFault;
use super::faults::{Fault, Meanwhile, Part};
use super::{AGENT_NODE, KILL_WAIT, NODES, Run, SITE_USER, batch, lives, now, site, suspension};
use crate::{NAME, agent, eventually, lab, on, try_on, try_run};

const RATE_LIMIT: &str = "SlurmctldParameters=rl_enable,rl_bucket_size=4,rl_refill_rate=1";

pub fn inject_faults(run: &Run<'_>) -> Vec<LoggedFault> {
    let (plan, mut log) = (run.plan, Vec::new());
    let mut rng = Rng::with_seed(plan.seed ^ 2);
    while await_recovery(run) && run.begins_faults() {
        let fault = deal(&plan.faults, plan.seed, log.len());
        let _no_cancels = fault.delays_stops_on().map(|node| run.cancels_on(node).write());
        let (from, to) = catch_unwind(AssertUnwindSafe(|| inject(run, fault, &mut rng))).unwrap_or_else(|panic| {
            // Later tests need the lab whole.
            switch(fault, false, &run.owners);
            resume_unwind(panic)
        });
        let logged = LoggedFault { fault, from, to };
        println!("{logged}; {} lives begun", run.begun.load(Ordering::Relaxed));
        log.push(logged);
        run.faults_made.store(log.len(), Ordering::Relaxed);
    }
    log
}

/// Waits for a few more apps to start, so that the next fault meets pods in every state. Tells whether the soak goes on.
fn await_recovery(run: &Run<'_>) -> bool {
    let apps = || run.read("records").matches("app ").count();
    let (wanted, deadline) = (apps() + 5, now() + 20);
    while run.pause(4) {
        if apps() >= wanted || now() >= deadline {
            return true;
        }
    }
    false
}

/// Returns when it began and when it was over.
fn inject(run: &Run<'_>, fault: Fault, rng: &mut Rng) -> (u64, u64) {
    let seconds = match fault {
        Fault::Suspension(meanwhile) => return suspension::suspend(run, meanwhile),
        Fault::ShortOutage(_) => rng.u64(2..14),
        Fault::LongOutage(_) => KILL_WAIT + rng.u64(6..12),
        // Without the agent, a node that is resumed sooner is known to overlap.
        Fault::NodeDown(node) if node != AGENT_NODE => KILL_WAIT,
        Fault::SubmitLimit | Fault::RateLimit | Fault::AgentFrozen | Fault::AgentRemoved | Fault::NoNri => {
            rng.u64(15..25)
        }
        _ => 0,
    };
    let orphans = (fault == Fault::LongOutage(Part::ApiServer)).then(|| lives::start_orphans(run));
    if let Fault::NodeDown(node) = fault {
        batch::submit(run, &format!("--nodelist {node} --gres gpu:4"));
    }
    let from = now();
    match fault {
        Fault::Preemption => batch::submit(run, &format!("--partition urgent --gres gpu:{}", rng.u32(3..=4))),
        fault => switch(fault, true, &run.owners),
    }
    let orphans = orphans.map(lives::kill_orphans);
    // It runs its length even if the last life ends meanwhile, so that its name stays true.
    std::thread::sleep(std::time::Duration::from_secs(seconds));
    switch(fault, false, &run.owners);
    let to = now();
    orphans.into_iter().flatten().for_each(|orphan| orphan.finish(run));
    (from, to)
}

/// A kubelet or a runtime that is killed in the middle of a container's start would fail that pod, labelled or not.
fn pause_kubelet(node: &str) {
    on(
        node,
        "pkill -STOP -x kubelet; sleep 4; for _ in {1..20}; do pgrep -x runc || break; sleep 0.5; done",
    );
}

fn stop_runtime() {
    pause_kubelet(AGENT_NODE);
    lab(&["stop", &Part::Runtime.to_string()]);
    on(AGENT_NODE, "pkill -CONT -x kubelet");
}

/// Turning a fault off that is not on does no harm.
fn switch(fault: Fault, faulty: bool, owners: &[String]) {
    let pick = |if_faulty, otherwise| if faulty { if_faulty } else { otherwise };
    let signal = |node, name, program| drop(try_on(node, &format!("pkill -{name} -f '^/{program}'")));
    let slurm = |command: String| drop(eventually(&command, || try_run(&command)));
    match fault {
        Fault::ShortOutage(part) | Fault::LongOutage(part) => match part {
            Part::Link => drop(lab(&[pick("cut", "mend"), "head"])),
            Part::Webhook => NODES.iter().for_each(|node| signal(node, pick("STOP", "CONT"), NAME)),
            Part::Kubelet(node) if faulty => {
                pause_kubelet(node);
                lab(&["stop", &part.to_string()]);
            }
            Part::Runtime if faulty => stop_runtime(),
            Part::Runtime => {
                lab(&["start", &part.to_string()]);
                agent::await_runtime();
            }
            service => drop(lab(&[pick("stop", "start"), &service.to_string()])),
        },
        Fault::SubmitLimit => {
            let set = |users: &str, most| format!("sacctmgr -i modify user {users} set MaxSubmitJobs={most}");
            // It fails where nothing changes.
            let results =
                [set(SITE_USER, pick("3", "-1")), set(&owners.join(","), pick("1", "-1"))].map(|line| try_run(&line));
            assert!(!faulty || results.iter().all(Result::is_ok), "{results:?}");
        }
        Fault::RateLimit => site::set_slurm_conf(&[RATE_LIMIT], faulty),
        Fault::NodeDown(node) if faulty => slurm(format!("scontrol update NodeName={node} State=DOWN Reason=soak")),
        Fault::NodeDown(node) => slurm(format!(
            "scontrol update NodeName={node} State=RESUME || sinfo -hn {node} -o %T | grep -v down"
        )),
        Fault::CleanedTmp if faulty => {
            // A keeper can write there as it is removed.
            NODES
                .iter()
                .for_each(|node| drop(on(node, &format!("rm -rf /tmp/{NAME}.* || true"))));
        }
        Fault::AgentKilled if faulty => signal(AGENT_NODE, "KILL", "slurm-agent"),
        Fault::AgentFrozen if faulty => signal(AGENT_NODE, "STOP", "slurm-agent"),
        Fault::AgentKilled | Fault::AgentFrozen => {
            signal(AGENT_NODE, "CONT", "slurm-agent");
            agent::await_runtime();
        }
        Fault::AgentRemoved if faulty => agent::stop(),
        Fault::AgentRemoved | Fault::Suspension(Meanwhile::AgentRemoved) => agent::start(),
        Fault::NoNri => {
            crate::run(&format!(
                "sed -i 's/^  disable = {}/  disable = {faulty}/' /lab/{AGENT_NODE}/containerd.toml",
                !faulty
            ));
            stop_runtime();
            lab(&["start", &Part::Runtime.to_string()]);
            if !faulty {
                agent::await_runtime();
            }
        }
        Fault::Preemption | Fault::CleanedTmp | Fault::Suspension(_) => {}
    }
}
