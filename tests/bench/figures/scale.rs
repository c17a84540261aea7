//! Many pods at once: time, memory, and the cost to slurmctld.

use std::time::{Duration, Instant};

use serde_json::json;
use slurm_injector_tests::*;

use crate::latency::{NODES, floor, stamp, stamping, uptime};
use crate::{median, report};

pub fn megabytes(kib: u64) -> f64 {
    kib as f64 * 1.024 / 1000.0
}

fn webhook_memory() -> f64 {
    megabytes(webhook::memory_kib("VmRSS").into_iter().max().unwrap())
}

/// From four clients at once.
pub fn create_all(lab: &Lab, specs: &[PodSpec]) {
    let path = &lab.path("api/v1", "pods");
    std::thread::scope(|scope| {
        for share in specs.chunks(specs.len().div_ceil(4)) {
            scope.spawn(move || {
                share
                    .iter()
                    .for_each(|spec| assert!(request("POST", path, &spec.json).is_ok()))
            });
        }
    });
}

pub fn delete_all(lab: &Lab) {
    let pods = lab.path("api/v1", "pods");
    let left = || {
        request("DELETE", &pods, &serde_json::Value::Null);
        items(&format!("{pods}?limit=1")).len()
    };
    while left() > 0 {
        std::thread::sleep(Duration::from_secs(2));
    }
}

fn rpcs_a_minute() -> u64 {
    let total = || {
        let by_type = run("sdiag | sed -n '/by message type/,/by user/p' | grep -v REQUEST_STATS_INFO");
        by_type
            .split("count:")
            .skip(1)
            .filter_map(|rest| rest.split_whitespace().next()?.parse::<u64>().ok())
            .sum::<u64>()
    };
    // Past the quicker polling that follows a change.
    std::thread::sleep(Duration::from_secs(30));
    let before = total();
    // The webhook's slowest cycle.
    std::thread::sleep(Duration::from_secs(120));
    (total() - before).div_ceil(2)
}

pub fn idle(_: &Lab) {
    report("Webhook RSS, idle", format!("{:.1} MB", webhook_memory()));
    let size = std::fs::metadata(state_dir().join("product/shim/slurm-shim"))
        .unwrap()
        .len();
    report("Shim image", format!("{:.1} MB", size as f64 / 1e6));
}

pub fn crowd(lab: &Lab) {
    crowd_on(lab, None, "on both nodes");
    for (node, kind) in NODES {
        crowd_on(lab, Some(node), kind);
        memory_of_running_pods(lab);
    }
    delete_all(lab);
}

/// Starts 50 pods for each node, and leaves the last round's running.
fn crowd_on(lab: &Lab, node: Option<&str>, kind: &str) {
    let pods = if node.is_some() { 50 } else { 100 };
    let time = |round: String, shape: fn(PodSpec) -> PodSpec| {
        delete_all(lab);
        lab.await_no_jobs();
        let place = node.unwrap_or("both");
        let names: Vec<_> = (0..pods).map(|n| format!("{place}-{round}-{n}")).collect();
        let spec = |name: &String| node.into_iter().fold(shape(stamping(lab, name, 3600)), PodSpec::on);
        let created = uptime();
        create_all(lab, &Vec::from_iter(names.iter().map(spec)));
        names
            .iter()
            .map(|name| stamp(lab, name, "start") - created)
            .fold(0.0, f64::max)
    };
    // In turns, since a machine's speed can drift by more than the difference.
    let round = |n| (time(format!("floor{n}"), floor), time(format!("ours{n}"), |app| app));
    let mut rounds: Vec<_> = (0..3)
        .map(round)
        .map(|(floor, ours)| (ours / floor, ours, floor))
        .collect();
    rounds.sort_by(|a, b| a.0.total_cmp(&b.0));
    let [(least, ..), (ratio, ours, floor), (most, ..)] = rounds[..] else {
        unreachable!()
    };
    let measured = format!("{ours:.1} s, floor {floor:.1} s: {ratio:.2}x, from {least:.2}x to {most:.2}x");
    report(&format!("{pods} pods at once, {kind}"), measured);
}

fn memory_of_running_pods(lab: &Lab) {
    let of_shims = |field| median(memory_kib("^/slurm-shim$", field).into_iter().map(megabytes).collect());
    report(
        "Shim RSS",
        format!(
            "{:.1} MB, of which its own {:.1} MB",
            of_shims("VmRSS"),
            of_shims("RssAnon")
        ),
    );
    let login = run("for pid in $(pgrep -u k8s); do grep -hs ^Pss: /proc/$pid/smaps_rollup; done; true");
    let sizes: Vec<u64> = login.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    let pods = lab.pods().len() as f64;
    let each = format!(
        "{:.2} MB in {:.2} processes",
        megabytes(sizes.iter().sum()) / pods,
        sizes.len() as f64 / pods
    );
    report("The login host, for each of them", each);
}

fn fill_the_gpus(lab: &Lab) {
    for node in ["node1", "node2"] {
        lab.await_job(
            lab.submit(&format!("--nodelist {node} --gres gpu:4"), "exec sleep 7200"),
            "RUNNING",
        );
    }
}

pub fn rpcs(lab: &Lab) {
    let names: Vec<_> = (0..100).map(|n| format!("held-{n}")).collect();
    create_all(lab, &Vec::from_iter(names.iter().map(|name| stamping(lab, name, 3600))));
    names.iter().for_each(|name| _ = stamp(lab, name, "start"));
    report("slurmctld RPCs a minute, 100 pods held", rpcs_a_minute().to_string());
    delete_all(lab);
    lab.await_no_jobs();

    fill_the_gpus(lab);
    create_all(
        lab,
        &(0..100).map(|n| pod(&format!("waits-{n}")).gpus(1)).collect::<Vec<_>>(),
    );
    until("100 jobs wait", || lab.jobs().len(), |jobs| *jobs == 100);
    report("slurmctld RPCs a minute, 100 pods waiting", rpcs_a_minute().to_string());
    delete_all(lab);
}

/// `PODS` is the largest number; by default 10,000.
pub fn gated(lab: &Lab) {
    fill_the_gpus(lab);
    let grow = |from: usize, to: usize| {
        let (start, mut connections) = (Instant::now(), 0);
        let spec = |n| {
            pod(&format!("gated-{n}"))
                .by_slurm()
                .gpus(1)
                .container(json!({ "image": "lab.local/busybox:1" }))
        };
        let specs: Vec<_> = (from..to).map(spec).collect();
        create_all(lab, &specs);
        let created = start.elapsed().as_secs_f64();
        loop {
            let seen = run("squeue -h -u k8s -o %i | wc -l; ss -Htn state established sport = 22 | wc -l");
            let [jobs, open] = seen
                .lines()
                .map(|count| count.parse::<usize>().unwrap())
                .collect::<Vec<_>>()[..]
            else {
                unreachable!()
            };
            connections = connections.max(open);
            if jobs >= to {
                return (created, start.elapsed().as_secs_f64(), connections);
            }
            std::thread::sleep(Duration::from_millis(500 + to as u64 / 2));
        }
    };
    grow(0, 10);
    let (few, small) = (rpcs_a_minute(), webhook_memory());
    let (created, queued, connections) = grow(10, 1000);
    let measured = format!("{queued:.1} s, floor {created:.1} s to create them; {connections} SSH connections");
    report("1,000 gated pods in Slurm's queue", measured);
    report(
        "slurmctld RPCs a minute, 1,000 gated",
        format!("{}, and {few} with 10", rpcs_a_minute()),
    );
    let (most, medium) = (
        std::env::var("PODS").map_or(10_000, |pods| pods.parse().unwrap()),
        webhook_memory(),
    );
    if most > 1000 {
        grow(1000, most);
    }
    let measured = format!("{small:.1} MB, {medium:.1} MB, {:.1} MB", webhook_memory());
    report(&format!("Webhook RSS with 10, 1,000, {most} gated"), measured);
    delete_all(lab);
}
