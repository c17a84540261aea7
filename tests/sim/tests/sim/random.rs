//! A short part of `make simulate`.

use slurm_injector_sim::{Fate, random, runtime};

use crate::seed;

#[test]
fn random_runs_keep_every_promise() {
    for seed in seed()..seed() + 3 {
        let verdict = runtime::run(seed, random::run(random::LIVES, None)).unwrap().verdict;
        assert_eq!(verdict.violations, [], "SEED={seed} make simulate prints its history");
        assert!(verdict.fates.iter().filter(|fate| **fate == Fate::DidItsWork).count() >= random::LIVES / 4);
    }
}

#[test]
fn a_seed_gives_one_history_and_another_seed_another() {
    let [first, again, other] =
        [seed(), seed(), seed() + 1].map(|seed| runtime::run_with_history(seed, random::run(20, None)).1);
    assert_eq!(
        first.lines().zip(again.lines()).find(|(first, again)| first != again),
        None
    );
    assert!(first == again && first != other);
}
