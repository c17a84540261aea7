//! Shards and MIG devices.

use slurm_injector_tests::*;

use crate::support::*;

const SHARER: &str = "trap exit TERM; echo started /dev/nvidia[0-9]* $SLURM_JOB_GPUS $SLURM_GPUS_ON_NODE \
                      $SLURM_SHARDS_ON_NODE; while :; do sleep 600 & wait; done";

#[test]
fn two_pods_share_the_last_gpu_and_one_outlives_the_other() {
    let lab = Lab::alone();
    lab.shard_gpus();
    let sharing = |node: &str, name: &str, gres| {
        lab.create(&pod(&format!("{name}-{node}")).key("gres", gres).on(node).script(SHARER))
    };
    let pairs = ["node1", "node2"].map(|node| {
        lab.occupy(node, 3);
        [sharing(node, "goes", "shard:2"), sharing(node, "stays", "shard:a100:1")]
    });
    for [goes, stays] in &pairs {
        assert_eq!(
            [goes.await_start(), stays.await_start()],
            ["/dev/nvidia3 3 1 2", "/dev/nvidia3 3 1 1"]
        );
    }
    let rows = || {
        run("kubectl slurm nodes node1")
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    };
    let holder = format!("3(2/4) a100 pod:{}/goes-node1", lab.namespace);
    until("nodes shows the shards", rows, |rows| {
        rows.contains(&holder) && rows.contains("3(1/4) a100 free")
    });
    let free = || ["gpus", "shards"].map(|what| node_label("node1", &format!("slurm-num-{what}-free")));
    until("the labels count them", free, |free| *free == ["0", "1"]);
    let total = |metrics: String, name: &str| -> u32 {
        let series = metrics
            .lines()
            .filter(|line| line.starts_with(&format!("slurm_injector_{name}")));
        series
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap())
            .sum()
    };
    let counts = || {
        [
            total(agent::metrics(), "gpu_shards"),
            total(webhook::metrics(&webhook::leader()), "shards_held"),
        ]
    };
    until("the metrics count them", counts, |counts| *counts == [3, 6]);

    for [goes, stays] in &pairs {
        let next = lab.submit(
            &format!("--nodelist {} --gres shard:3", goes.node()),
            &format!("! {}", goes.app_check()),
        );
        run(&format!("scancel {}", goes.job()));
        assert_no_overlap(&lab, next);
        goes.await_phase("Failed");
        assert!(stays.app_runs());
    }
    let history = || run(&format!("kubectl slurm -n {} history -o json", lab.namespace));
    until("the history counts them", history, |all| all.contains("\"shards\": 2"));
}

#[test]
fn a_neighbour_that_comes_to_a_shared_gpu_does_not_cut_a_grace_period_short() {
    let lab = Lab::alone();
    lab.shard_gpus();
    lab.occupy("node1", 3);
    let saves =
        "trap 'echo terminated; sleep 8; echo saved; exit' TERM; echo started; while :; do sleep 600 & wait; done";
    let saver = lab.create(&pod("saver").key("gres", "shard:1").on("node1").script(saves));
    saver.await_start();
    // It is new on the node when the pod's job ends, as a successor would be.
    let cancels = format!("scancel {}; sleep 10", saver.job());
    let neighbour = sbatch("k8s", "--nodelist node1 --gres shard:1", &cancels);
    lab.await_job(neighbour, "COMPLETED");
    saver.await_log("main", "saved");
}

#[test]
fn a_mig_resource_gets_a_slice_and_a_plain_gpu_waits_for_a_whole_one() {
    let lab = Lab::alone();
    lab.slice_last_gpu("node1");
    let batch = lab.occupy("node1", 3);
    let plain = lab.create(&pod("plain").app(App::Listing).gpus(1).on("node1"));
    let job = plain.job();
    let limits = serde_json::json!({ "resources": { "limits": { "nvidia.com/mig-1g.5gb": "1" } } });
    let slice = lab.create(&pod("slice").app(App::Listing).container(limits));
    assert_eq!(slice.await_start(), "/dev/nvidia-caps/nvidia-cap31 /dev/nvidia3");
    assert_eq!(lab.job_field(job, "JobState"), "PENDING");
    run(&format!("scancel {batch}"));
    assert_eq!(plain.await_start(), "/dev/nvidia0");
}
