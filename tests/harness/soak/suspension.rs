//! Suspends and resumes jobs, and logs each time for the checker.

use std::thread::sleep;
use std::time::Duration;

use super::evidence::LoggedSuspension;
use super::faults::Meanwhile;
use super::{AGENT_NODE, Run, lives, now};
use crate::{agent, queue, try_on, try_run};

/// In seconds. Each is longer than the checker allows a pod to work on.
const LENGTH: u64 = 16;
const TIME_SLICE: u64 = 10;

/// Returns when it began and when it was over.
pub fn suspend(run: &Run<'_>, meanwhile: Meanwhile) -> (u64, u64) {
    let (witnesses, mut jobs) = lives::start_witnesses(run);
    // Slurm does not wait for a suspended job that is cancelled, so the other lives take part only beside a live agent.
    if matches!(meanwhile, Meanwhile::Nothing | Meanwhile::TimeSlices) {
        let is_ours = |job: &crate::Job| job.comment.starts_with(&format!("{}/", run.namespace));
        let running = queue()
            .into_iter()
            .filter(|job| job.state == "RUNNING" && job.nodes == AGENT_NODE);
        jobs.extend(running.filter(is_ours).map(|job| job.id.to_string()));
        jobs.sort();
        jobs.dedup();
    }
    let (from, pause) = (now(), |seconds| sleep(Duration::from_secs(seconds)));
    let during = |wait: &dyn Fn()| suspend_during(run, &jobs, meanwhile, wait);
    match meanwhile {
        Meanwhile::Nothing => during(&|| pause(LENGTH)),
        Meanwhile::TimeSlices => (0..2).for_each(|_| {
            during(&|| pause(TIME_SLICE));
            pause(3);
        }),
        Meanwhile::AgentKilled => during(&|| {
            pause(LENGTH / 2);
            _ = try_on(AGENT_NODE, "pkill -KILL -f '^/slurm-agent'");
            pause(LENGTH / 2);
        }),
        Meanwhile::AgentRemoved => during(&|| {
            pause(LENGTH / 2);
            agent::stop();
            pause(3);
            agent::start();
        }),
    }
    agent::await_runtime();
    let to = now();
    witnesses.into_iter().for_each(|witness| witness.finish(run));
    (from, to)
}

fn suspend_during(run: &Run<'_>, jobs: &[String], meanwhile: Meanwhile, wait: &dyn Fn()) {
    // It fails for a job that has ended meanwhile.
    let scontrol = |verb, job| try_run(&format!("scontrol {verb} {job}")).is_ok();
    let suspended = jobs.iter().filter(|job| scontrol("suspend", *job));
    let suspended = Vec::from_iter(suspended.map(|job| (job, now())));
    wait();
    for (job, from) in suspended {
        run.suspensions.lock().unwrap().push(LoggedSuspension {
            job: job.clone(),
            from,
            to: now(),
            meanwhile,
        });
        scontrol("resume", job);
    }
}
