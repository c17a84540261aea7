//! How long the same jobs wait as batch jobs and as pods, on a busy cluster. `RUNS` sets how many lists of jobs are drawn,
//! and `MODES` which modes the pods are in.

use std::time::Duration;

use slurm_injector_sim::*;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const NODES: usize = 32;
const GPUS: f64 = 128.0;
const LOAD: f64 = 0.9;
const LENGTH: f64 = 48.0 * 3600.0;
/// Each is drawn as often as it stands here.
const SIZES: [u32; 8] = [1, 1, 1, 1, 2, 2, 4, 4];
const MINUTES: [u64; 8] = [5, 10, 15, 30, 30, 60, 90, 240];
/// A second's difference changes which job gets a node, and so a run's mean by a tenth. Batch jobs cost little to
/// simulate, so the floor is the mean of several runs whose submissions are up to a second late.
const FLOORS: u64 = 8;
/// A pod whose job starts within so many seconds did not wait for a GPU.
const AT_ONCE: f64 = 10.0;
const LOOK: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
struct Work {
    arrives: Duration,
    gpus: u32,
    minutes: u64,
}

/// Arrivals at random, at the rate that keeps so many of the GPUs busy.
fn draw(seed: u64) -> Vec<Work> {
    let mut random = fastrand::Rng::with_seed(seed);
    let gpu_seconds = f64::from(SIZES.iter().sum::<u32>()) / 8.0 * MINUTES.iter().sum::<u64>() as f64 / 8.0 * 60.0;
    let mut at = 0.0;
    let next = || {
        at -= (1.0 - random.f64()).ln() * gpu_seconds / (GPUS * LOAD);
        (at < LENGTH).then(|| Work {
            arrives: Duration::from_secs_f64(at),
            gpus: SIZES[random.usize(..8)],
            minutes: MINUTES[random.usize(..8)],
        })
    };
    std::iter::from_fn(next).collect()
}

/// The mean wait, in seconds.
async fn as_batch_jobs(list: &[Work]) -> f64 {
    let (mut slurm, start) = (slurm::Slurm::new(NODES), Instant::now());
    let late = |work: &Work| start + work.arrives + Duration::from_secs_f64(fastrand::f64());
    let mut due = list.iter().map(|work| (late(work), work)).peekable();
    let mut ids = Vec::new();
    while due.peek().is_some() || ids.iter().any(|id| slurm.wait(*id).is_none()) {
        while let Some((_, Work { gpus, minutes, .. })) = due.next_if(|(at, _)| *at <= Instant::now()) {
            ids.push(slurm.sbatch(&format!("--gres=gpu:{gpus} --time={minutes}")));
        }
        slurm.tick();
        sleep(Duration::from_secs(1)).await;
    }
    ids.iter().filter_map(|id| slurm.wait(*id)).sum::<f64>() / list.len() as f64
}

/// The mean wait until a pod's job starts and until its app does, and how many pods were bound and then had to wait.
async fn as_pods(list: &[Work], mode: &str) -> ([f64; 2], usize) {
    let site = Site {
        nodes: NODES,
        agents: (0..NODES).collect(),
        kubelet_step: Duration::from_secs(1),
        is_calm: true,
        ..Site::default()
    };
    let cluster = Cluster::start_at(site).await;
    let (start, mut lives) = (Instant::now(), JoinSet::new());
    for (number, &Work { arrives, gpus, minutes }) in list.iter().enumerate() {
        sleep_until(start + arrives).await;
        let spec = pod(&format!("p{number}")).gpus(gpus).runs_for(minutes * 60);
        let pod = cluster.create(spec.key("node-specification-mode", mode)).await;
        lives.spawn(async move {
            while pod.phase() != "Succeeded" {
                assert!(pod.phase() != "Failed" && start.elapsed().as_secs_f64() < 3.0 * LENGTH);
                sleep(LOOK).await;
            }
            let was_bound_first = pod.annotation("placed-by") == "kubernetes";
            pod.delete();
            (pod.waits().unwrap(), was_bound_first)
        });
    }
    let waits = lives.join_all().await;
    let means = [0, 1].map(|until| waits.iter().map(|it| it.0[until]).sum::<f64>() / list.len() as f64);
    let on_a_node = waits
        .iter()
        .filter(|([job, _], was_bound_first)| *was_bound_first && *job > AT_ONCE);
    (means, on_a_node.count())
}

/// The ratio of the sums, and its standard error.
fn ratio(pairs: &[(f64, f64)]) -> String {
    let (count, floor) = (pairs.len() as f64, pairs.iter().map(|it| it.1).sum::<f64>());
    let ratio = pairs.iter().map(|it| it.0).sum::<f64>() / floor;
    let squares: f64 = pairs.iter().map(|(wait, floor)| (wait - ratio * floor).powi(2)).sum();
    let error = (squares * count / (count - 1.0)).sqrt() / floor;
    format!("{:.0} s, {ratio:.3} ± {error:.3} times that", ratio * floor / count)
}

fn main() {
    let runs = std::env::var("RUNS").map_or(24, |count| count.parse().unwrap());
    let modes = std::env::var("MODES").unwrap_or("auto,kubernetes".into());
    let floors = runtime::in_parallel(runs, |run| {
        let once = |seed| runtime::run(seed, as_batch_jobs(&draw(run))).unwrap();
        (0..FLOORS).map(once).sum::<f64>() / FLOORS as f64
    });
    let jobs: usize = (0..runs).map(|run| draw(run).len()).sum();
    let floor = floors.values().sum::<f64>() / runs as f64;
    println!("The mean wait of {jobs} jobs by sbatch: {floor:.0} s");
    for mode in modes.split(',') {
        let waits = runtime::in_parallel(runs, |run| {
            let waits = runtime::run(run, as_pods(&draw(run), mode)).unwrap();
            eprintln!("Run {run}: {:.1?} s, and {:.1} s by sbatch", waits.0, floors[&run]);
            waits
        });
        let [job, app] = [0, 1].map(|until| {
            ratio(&Vec::from_iter(
                waits.iter().map(|(run, it)| (it.0[until], floors[run])),
            ))
        });
        println!("As pods in {mode} mode, until the job starts: {job}. Until the app starts: {app}");
        let on_a_node: usize = waits.values().map(|it| it.1).sum();
        println!("{on_a_node} of them waited on a node for more than {AT_ONCE} s");
    }
}
