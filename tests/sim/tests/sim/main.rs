//! The leader and the shims at a scale, and through faults, that the lab cannot give. `SEED=N` picks another run.

mod agents;
mod faults;
mod gangs;
mod manners;
mod operators;
mod placement;
mod quotas;
mod random;
mod safeguards;
mod scale;
mod stops;
mod suspensions;
mod timeouts;

use std::time::Duration;

use slurm_injector_sim::{Cluster, Fault, Limit, Site, runtime};

const LINES_SHOWN: usize = 200;

fn seed() -> u64 {
    std::env::var("SEED").map_or(1, |seed| seed.parse().expect("SEED must be a number"))
}

fn simulate(scenario: impl Future<Output = ()>) {
    let seed = seed();
    let (outcome, history) = runtime::run_with_history(seed, scenario);
    if let Err(panic) = outcome {
        let lines: Vec<_> = history.lines().collect();
        println!(
            "{}\nSEED={seed} repeats this.",
            lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n")
        );
        std::panic::resume_unwind(panic);
    }
}

async fn pause(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}

fn begin(cluster: &Cluster, fault: Fault, seconds: u64) {
    let cluster = cluster.clone();
    tokio::spawn(async move { cluster.suffer(fault, Duration::from_secs(seconds)).await });
}

async fn with_agents(nodes: usize, agents: &[usize]) -> Cluster {
    let site = Site {
        nodes,
        agents: agents.to_vec(),
        ..Site::default()
    };
    Cluster::start_at(site).await
}

/// Once all has settled, the whole checker finds no fault, and only these limits.
async fn judge(cluster: &Cluster, limits: &[Limit]) {
    pause(200).await;
    let verdict = cluster.slurm().timeline.check();
    assert_eq!((verdict.violations, verdict.limits.as_slice()), (vec![], limits));
}
