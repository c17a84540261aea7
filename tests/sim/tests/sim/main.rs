//! The leader and the shims at a scale, and through faults, that the lab cannot give. `SEED=N` picks another run.

mod faults;
mod gangs;
mod manners;
mod placement;
mod quotas;
mod random;
mod safeguards;
mod scale;
mod stops;
mod timeouts;

use slurm_injector_sim::runtime;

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
