//! `make simulate`: random runs on every core, which take `LIVES` and `FIRST_SEED`. `SEED` repeats one and prints its
//! history. `OFF` names a safeguard to do without.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::process::ExitCode;
use std::str::FromStr;
use std::time::{Duration, Instant};

use slurm_injector_sim::random::{self, Outcome};
use slurm_injector_sim::{Fate, Safeguard, runtime};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn setting<T: FromStr<Err: Debug>>(name: &str) -> Option<T> {
    std::env::var(name).ok().map(|value| value.parse().expect(name))
}

fn main() -> ExitCode {
    let off = setting("OFF");
    let has_passed = match setting("SEED") {
        Some(seed) => repeat(seed, off),
        None => simulate(
            setting("FIRST_SEED").unwrap_or(1),
            setting("LIVES").unwrap_or(100_000),
            off,
        ),
    };
    if has_passed {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn repeat(seed: u64, off: Option<Safeguard>) -> bool {
    let (outcome, history) = runtime::run_with_history(seed, random::run(random::LIVES, off));
    println!("{history}");
    let failures = failures(&outcome);
    failures.iter().for_each(|failure| println!("SEED={seed}: {failure}"));
    failures.is_empty()
}

fn failures(outcome: &std::thread::Result<Outcome>) -> Vec<String> {
    match outcome {
        Ok(outcome) => outcome.verdict.violations.iter().map(ToString::to_string).collect(),
        Err(_) => vec!["a panic".to_owned()],
    }
}

fn simulate(first_seed: u64, lives: usize, off: Option<Safeguard>) -> bool {
    let (start, count) = (Instant::now(), lives.div_ceil(random::LIVES) as u64);
    let runs = runtime::in_parallel(count, |number| {
        let outcome = runtime::run(first_seed + number, random::run(random::LIVES, off));
        let failures = failures(&outcome);
        failures
            .iter()
            .for_each(|failure| println!("SEED={}: {failure}", first_seed + number));
        (outcome.ok(), failures.is_empty())
    });
    let failed = Vec::from_iter(
        runs.iter()
            .filter(|(_, run)| !run.1)
            .map(|(number, _)| first_seed + number),
    );
    if let Some(seed) = failed.first() {
        repeat(*seed, off);
    }
    let outcomes = Vec::from_iter(runs.into_values().filter_map(|run| run.0));
    summarise(&outcomes);
    println!(
        "{} of {count} runs failed, in {:.0?}: {failed:?}",
        failed.len(),
        start.elapsed()
    );
    failed.is_empty() && are_telling(&outcomes)
}

/// Runs in which few pods get to work would keep the promises too easily.
fn are_telling(outcomes: &[Outcome]) -> bool {
    let fates = outcomes.iter().flat_map(|outcome| &outcome.verdict.fates);
    let percent = |fate| 100 * fates.clone().filter(|it| **it == fate).count() / fates.clone().count().max(1);
    let are_telling = percent(Fate::DidItsWork) >= 50 && percent(Fate::GivenBack) < 5;
    if !are_telling {
        println!("Under half of the pods did their work, or a twentieth were given back");
    }
    are_telling
}

fn summarise(outcomes: &[Outcome]) {
    fn tally<T: Ord>(items: impl Iterator<Item = T>) -> BTreeMap<T, usize> {
        let mut counts = BTreeMap::new();
        items.for_each(|item| *counts.entry(item).or_default() += 1);
        counts
    }
    let fates = outcomes.iter().flat_map(|outcome| &outcome.verdict.fates);
    let faults = outcomes.iter().flat_map(|outcome| &outcome.faults);
    let hours = outcomes
        .iter()
        .map(|outcome| outcome.length)
        .sum::<Duration>()
        .as_secs()
        / 3600;
    println!(
        "{} pod lives in {hours} simulated hours: {:?}",
        fates.clone().count(),
        tally(fates)
    );
    println!(
        "{} faults: {:?}",
        faults.clone().count(),
        tally(faults.clone().map(|(kind, _)| kind))
    );
    for seconds in [30, 300, 3600] {
        let longer = faults.clone().filter(|(_, length)| length.as_secs() >= seconds);
        println!("  {} lasted {seconds} s or more", longer.count());
    }
    let limits = outcomes.iter().flat_map(|outcome| &outcome.verdict.limits);
    println!("documented limits met: {:?}", tally(limits));
}
