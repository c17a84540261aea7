//! A short part of `make simulate`.

use slurm_injector_sim::{Fate, Safeguard, random, runtime};

use crate::{seed, simulate};

#[test]
fn random_runs_keep_every_promise() {
    simulate(async {
        for _ in 0..4 {
            let verdict = random::run(50, None).await.verdict;
            assert_eq!(verdict.violations, []);
            assert!(verdict.fates.contains(&Fate::DidItsWork));
        }
    });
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

/// `make simulate` tries the rest, some of which take many runs to be missed.
#[test]
fn the_checker_notices_a_missing_safeguard_of_each_promise() {
    use Safeguard::*;
    for off in [Gate, Singleton, Reaper, Linger, ExitStatus, ForcedCommand] {
        let is_noticed = |seed| {
            let verdict = runtime::run(seed, random::run(25, Some(off))).unwrap().verdict;
            verdict.violations.iter().any(|it| it.promise == Some(off.promise()))
        };
        assert!((1..=50).any(is_noticed), "{off:?}");
    }
}
