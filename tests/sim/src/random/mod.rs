//! One random run: a site, its users' pods and its faults, all drawn from the seed.

mod faults;
mod workload;

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{Cluster, Safeguard, Site, Verdict};

/// In a usual run.
pub const LIVES: usize = 100;
/// That of the flag below.
pub(crate) const START_TIMEOUT: crate::timeline::Seconds = 600.0;
/// Those whom a rule's `runAs` names.
const USERS: [&str; 3] = ["alice", "bob", "carol"];
/// For how long the pods may go on once the last has been made and the last fault is over.
const LONGEST_TAIL: Duration = Duration::from_secs(4 * 3600);
/// Longer than a lease, and than a submission can be on its way.
const AFTERMATH: Duration = Duration::from_secs(400);

#[derive(Debug)]
pub struct Outcome {
    pub verdict: Verdict,
    /// The kind of each fault, with its length if it lasts.
    pub faults: Vec<(&'static str, Duration)>,
    pub length: Duration,
}

/// Makes at least so many pods.
pub async fn run(lives: usize, off: Option<Safeguard>) -> Outcome {
    let (start, nodes) = (Instant::now(), fastrand::usize(2..=5));
    let lease = fastrand::choice(["--lease=5m", "--lease=30s"]).unwrap();
    let site = Site {
        nodes,
        agents: (0..nodes).filter(|_| fastrand::bool()).collect(),
        without_nri: (0..nodes).filter(|_| one_in(4)).collect(),
        flags: vec![lease, "--start-timeout=10m"],
        kubelet_step: Duration::from_secs(1),
        is_calm: false,
        off,
    };
    tracing::info!("{site:?}");
    let cluster = Cluster::start_at(site).await;
    cluster.slurm().grace_time = fastrand::choice([0, 60]).unwrap();
    cluster.run_as_their_users(&USERS).await;

    let (workload, faults) = (workload::Workload::new(&cluster), faults::Faults::new(&cluster));
    tokio::select! {
        () = workload.make(lives) => {}
        () = faults.cause(&workload) => {}
    }
    let faults = faults.finish().await;
    let deadline = Instant::now() + LONGEST_TAIL;
    while !workload.is_over() && Instant::now() < deadline {
        sleep(Duration::from_secs(10)).await;
    }
    sleep(AFTERMATH).await;
    workload.note_reasons();
    let verdict = cluster.slurm().timeline.check();
    // The replica and the fakes refer to each other.
    cluster.stop_webhook();
    Outcome {
        verdict,
        faults,
        length: start.elapsed(),
    }
}

fn one_in(count: u32) -> bool {
    fastrand::u32(..count) == 0
}

/// Each order of magnitude is as likely as any other.
fn between(shortest: u32, longest: u32) -> Duration {
    let ratio = f64::from(longest) / f64::from(shortest);
    Duration::from_secs(shortest.into()).mul_f64(ratio.powf(fastrand::f64()))
}
