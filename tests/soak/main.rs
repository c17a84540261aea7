//! `make soak`. SEED, LIVES and MINUTES choose the run, and FAULTS keeps the faults whose names hold one of its words,
//! as in `FAULTS=agent,DOWN`. NO_LINGER=1 breaks the keeper, to show that the checker notices.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use slurm_injector_tests::soak::{Depth, Fault, Plan, soak};
use slurm_injector_tests::{Lab, run};

fn main() -> ExitCode {
    let setting = |name: &str| std::env::var(name).ok().map(|value| value.parse::<u32>().expect(name));
    let seed = setting("SEED").unwrap_or_else(|| fastrand::u32(..)).into();
    let mut faults = Depth::Full.faults();
    if let Ok(words) = std::env::var("FAULTS") {
        faults.retain(|fault| words.split(',').any(|word| fault.to_string().contains(word)));
        assert!(!faults.is_empty(), "FAULTS={words} names no fault");
    }
    if run("slurmctld -V").contains(" 22.") {
        println!("no rate limit: Slurm has one from 23.02");
        faults.retain(|fault| *fault != Fault::RateLimit);
    }
    println!("SEED={seed}");
    let lab = Lab::alone();
    if setting("NO_LINGER").is_some() {
        lab.configure(&["SLURM_INJECTOR_NO_LINGER=true"]);
    }
    let plan = Plan {
        seed,
        depth: Depth::Full,
        faults,
        lives: setting("LIVES").unwrap_or(1000),
        at_once: 20,
        until: setting("MINUTES").map(|minutes| Instant::now() + Duration::from_mins(minutes.into())),
    };
    let report = soak(&lab, &plan);
    print!("{report}");
    if report.failures().is_empty() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
