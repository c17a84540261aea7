//! What the node agent costs.

use std::time::Duration;

use slurm_injector_tests::*;

use crate::latency::{stamp, stamping};
use crate::scale::{create_all, delete_all, megabytes};
use crate::{median, report};

const PODS: usize = 200;

/// By containerd's log, the milliseconds in its calls CreateContainer and StartContainer for a pod's app.
fn creation_time(pod: &Pod) -> Option<f64> {
    let id = pod.field("/status/containerStatuses/0/containerID");
    let id = id.strip_prefix("containerd://")?;
    let log = std::fs::read_to_string(state_dir().join("log/node1-containerd.log")).unwrap();
    let lines: Vec<_> = log.lines().collect();
    let created = lines
        .iter()
        .position(|line| line.contains("returns container id") && line.contains(id))?;
    let creating = lines[..created]
        .iter()
        .rfind(|line| line.contains("CreateContainer within"))?;
    let mut starting = lines[created..]
        .iter()
        .filter(|line| line.contains("StartContainer for") && line.contains(id));
    let time = |line: &str| {
        line.split('"')
            .nth(1)
            .unwrap()
            .parse::<jiff::Timestamp>()
            .unwrap()
            .as_microsecond()
    };
    let start = -time(starting.next()?) + time(starting.next()?);
    Some((time(lines[created]) - time(creating) + start) as f64 / 1000.0)
}

pub fn creation(lab: &Lab) {
    let time = |name: String| {
        let pod = lab.create(&pod(&name).gpus(1).on(agent::NODE));
        let time = until("the app has started", || creation_time(&pod), Option::is_some).unwrap();
        pod.delete();
        pod.await_deleted();
        time
    };
    let (mut with, mut without) = (Vec::new(), Vec::new());
    for round in 0..2 {
        with.extend((0..6).map(|n| time(format!("with-{round}-{n}"))));
        lab.remove_agent();
        without.extend((0..6).map(|n| time(format!("without-{round}-{n}"))));
        agent::start();
    }
    let (with, without) = (median(with), median(without));
    let measured = format!("{with:.1} ms, floor {without:.1} ms: {:+.1} ms", with - without);
    report("Creating and starting a GPU container", measured);
}

pub fn full_node(lab: &Lab) {
    // The node has fewer CPUs than that.
    lab.afterwards(|| drop(run("scontrol update PartitionName=main OverSubscribe=NO")));
    run("scontrol update PartitionName=main OverSubscribe=FORCE:4");
    let names: Vec<_> = (0..PODS).map(|n| format!("held-{n}")).collect();
    for batch in names.chunks(25) {
        create_all(
            lab,
            &Vec::from_iter(batch.iter().map(|name| stamping(lab, name, 3600).on(agent::NODE))),
        );
        batch.iter().for_each(|name| _ = stamp(lab, name, "start"));
    }
    let ticks = || {
        on(
            agent::NODE,
            "awk '{ print $14 + $15 }' /proc/$(pgrep -f '^/slurm-agent')/stat",
        )
        .parse::<f64>()
        .unwrap()
    };
    let before = ticks();
    std::thread::sleep(Duration::from_secs(30));
    report(
        "The agent's CPU, 200 pods",
        format!("{:.1} % of a core", (ticks() - before) / 30.0),
    );
    let tasks: f64 = run("ps --no-headers -L -u k8s | wc -l").parse().unwrap();
    report(
        "Login-host tasks for each of them",
        format!("{:.2}", tasks / PODS as f64),
    );
    let memory = |field| megabytes(memory_kib("^/slurm-agent", field)[0]);
    report("The agent's RSS, 200 pods", format!("{:.1} MB", memory("VmRSS")));

    let connections = agent::logs().matches("Connected to").count();
    slurm_injector_tests::lab(&["stop", "node1-containerd"]);
    lab.start("node1-containerd");
    until("it takes stock", agent::logs, |log| {
        log.matches("Connected to").count() > connections
    });
    let measured = format!("{:.1} MB, peak {:.1} MB", memory("VmRSS"), memory("VmHWM"));
    report("The same, after taking stock of them", measured);
    delete_all(lab);
}
