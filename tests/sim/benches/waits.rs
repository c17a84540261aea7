//! How long the same jobs wait as batch jobs and as pods, on a busy cluster. `SEEDS` sets how many days are drawn.

use std::time::Duration;

use slurm_injector_sim::*;
use tokio::time::{Instant, sleep_until};

const NODES: usize = 32;
const GPUS: f64 = 128.0;
const LOAD: f64 = 0.9;
const DAY: f64 = 12.0 * 3600.0;
/// Each is drawn as often as it stands here.
const SIZES: [u32; 8] = [1, 1, 1, 1, 2, 2, 4, 4];
const MINUTES: [u64; 8] = [5, 10, 15, 30, 30, 60, 90, 240];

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
        (at < DAY).then(|| Work {
            arrives: Duration::from_secs_f64(at),
            gpus: SIZES[random.usize(..8)],
            minutes: MINUTES[random.usize(..8)],
        })
    };
    std::iter::from_fn(next).collect()
}

/// The sum of their waits, in seconds. No mode stands for `sbatch`.
async fn total_wait(day: &[Work], mode: Option<&str>) -> f64 {
    let cluster = Cluster::start(NODES, &[]).await;
    let (start, mut waits) = (Instant::now(), Vec::<Box<dyn Fn() -> Option<f64>>>::new());
    for (number, &Work { arrives, gpus, minutes }) in day.iter().enumerate() {
        sleep_until(start + arrives).await;
        if let Some(mode) = mode {
            let spec = pod(&format!("p{number}")).gpus(gpus).runs_for(minutes * 60);
            let pod = cluster.create(spec.key("node-specification-mode", mode)).await;
            waits.push(Box::new(move || pod.wait()));
        } else {
            let id = cluster.slurm().sbatch(&format!("--gres=gpu:{gpus} --time={minutes}"));
            let cluster = cluster.clone();
            waits.push(Box::new(move || cluster.slurm().wait(id)));
        }
    }
    for wait in &waits {
        until(86_400, "it starts", || wait().is_some()).await;
    }
    waits.iter().filter_map(|wait| wait()).sum()
}

fn main() {
    let seeds = std::env::var("SEEDS").map_or(3, |count| count.parse().unwrap());
    let days = Vec::from_iter((1..=seeds).map(draw));
    let count = days.iter().map(Vec::len).sum::<usize>() as f64;
    let mean = |mode| {
        let of_day = |day: &Vec<Work>| runtime::run(1, total_wait(day, mode)).unwrap();
        days.iter().map(of_day).sum::<f64>() / count
    };
    let floor = mean(None);
    println!("The mean wait of {count} jobs by sbatch: {floor:.0} s");
    for mode in ["auto", "kubernetes"] {
        let wait = mean(Some(mode));
        println!("As pods in {mode} mode: {wait:.0} s, {:.2} times that", wait / floor);
    }
}
