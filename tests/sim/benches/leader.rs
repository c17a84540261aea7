//! The leader on a large cluster, against the fakes. The clock is paused, so the time that passes is all computing.

use std::time::{Duration, Instant};

use peak_alloc::PeakAlloc;
use slurm_injector_sim::*;
use tokio::time::sleep;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const MINUTE: Duration = Duration::from_secs(60);

fn main() {
    simulate(gang(1));
    simulate(gang(4));
    simulate(rounds());
}

fn simulate(scenario: impl Future<Output = ()>) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(async {
            common::clock::follow_tokio_from(1_800_000_000);
            scenario.await;
        });
}

async fn gang(pods_per_node: u32) {
    let size = 128 * pods_per_node;
    let (cluster, mut members) = (Cluster::start(128, &[]).await, Vec::new());
    for number in 0..size {
        let member = pod(&format!("m{number:03}")).gpus(4 / pods_per_node).in_gang("g", size);
        let member = member.key("gang-pods-per-node", &pods_per_node.to_string());
        members.push(cluster.create(member).await);
    }
    let runs = || {
        let slurm = cluster.slurm();
        slurm.jobs_of_pods().iter().any(|job| slurm.job(*job).start.is_some())
    };
    until(60, "the job runs", runs).await;
    let (simulated, real) = (tokio::time::Instant::now(), Instant::now());
    let is_granted = |member: &Pod| !member.annotation("granted").is_empty();
    until(60, "every member has its grant", || members.iter().all(is_granted)).await;
    println!(
        "A gang of {size} on 128 nodes, from RUNNING to every grant: {:.2?} of waiting and {:.2?} of computing",
        simulated.elapsed(),
        real.elapsed()
    );
}

async fn rounds() {
    const PODS: usize = 10_000;
    let cluster = Cluster::start(2000, &[]).await;
    (0..500).for_each(|number| cluster.api.add_node(&format!("cloud{number}")));
    cluster.slurm().sbatch("--nodes=2000 --gres=gpu:4");
    cluster.stop_and_fill(pod("gated").by_slurm(), PODS).await;
    cluster.start_webhook().await;
    until(3600, "all are queued", || cluster.slurm().jobs_of_pods().len() == PODS).await;
    sleep(3 * MINUTE).await;

    cluster.stop_webhook();
    let floor = a_minute(&cluster).await.0;
    let heap_of_the_fakes = HEAP.current_usage();
    HEAP.reset_peak_usage();
    cluster.start_webhook().await;
    for minute in ["first", "second"] {
        let (took, rounds) = a_minute(&cluster).await;
        println!(
            "A round with 2,000 Slurm nodes, 500 other Nodes and 10,000 pods, in a leader's {minute} minute: \
             {:.0?}, floor {:.0?}, the mean of {rounds}",
            took / rounds,
            floor / rounds
        );
    }
    let heap = HEAP.peak_usage() - heap_of_the_fakes;
    println!("The peak of that leader's heap: {} MB", heap / 1_000_000);
}

/// The time that a simulated minute takes, and the leader's rounds in it.
async fn a_minute(cluster: &Cluster) -> (Duration, u32) {
    let (began, before) = (Instant::now(), cluster.slurm().squeues);
    sleep(MINUTE).await;
    (began.elapsed(), (cluster.slurm().squeues - before) as u32)
}
