//! A short part of `make simulate`.

use slurm_injector_sim::{Cluster, Fate, pod, random, runtime};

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

#[test]
fn a_panic_in_a_task_ends_the_run_and_leaves_its_history() {
    let (outcome, history) = runtime::run_with_history(1, async {
        let cluster = Cluster::start(1, &[]).await;
        cluster.create(pod("running")).await.await_start().await;
        tokio::spawn(async { panic!("on purpose") });
        std::future::pending::<()>().await;
    });
    assert!(outcome.is_err() && history.contains("Job 1 is submitted"), "{history}");
}
