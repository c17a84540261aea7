//! `make bench`: each figure beside its floor from the same run. `ONLY=start,rpcs` picks some.

mod admission;
mod agent;
mod latency;
mod load;
mod minicluster;
mod scale;
mod sweep;

use slurm_injector_tests::{Lab, NAME, webhook};

type Figure = (&'static str, fn(&Lab));

const FIGURES: [Figure; 11] = [
    ("idle", scale::idle),
    ("start", latency::start),
    ("end", latency::end),
    ("minicluster", minicluster::start),
    ("sweep", sweep::sweep),
    ("admission", admission::rates),
    ("crowd", scale::crowd),
    ("creation", agent::creation),
    ("agent", agent::full_node),
    ("rpcs", scale::rpcs),
    ("gated", scale::gated),
];

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let Some((_, rest)) = arguments.split_first().filter(|(first, _)| *first == "load") {
        return load::run(rest);
    }
    // The lab's short lease means ten times the heartbeats.
    webhook::change(&format!(
        "set env deployment/{NAME} SLURM_INJECTOR_LEASE=5m SLURM_INJECTOR_PLACEMENT_TIMEOUT=2m"
    ));
    let only = std::env::var("ONLY").unwrap_or_default();
    for (_, measure) in FIGURES
        .iter()
        .filter(|(name, _)| only.is_empty() || only.split(',').any(|one| one == *name))
    {
        measure(&Lab::alone());
    }
    webhook::change(&format!(
        "set env deployment/{NAME} SLURM_INJECTOR_LEASE- SLURM_INJECTOR_PLACEMENT_TIMEOUT-"
    ));
}

pub fn report(figure: &str, measured: String) {
    println!("{figure:<44} {measured}");
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
