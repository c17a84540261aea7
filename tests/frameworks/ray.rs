//! A Ray cluster on the CPU, with the labels and the commands that KubeRay gives its pods.

use serde_json::json;
use slurm_injector_tests::*;

use crate::programs::*;

const START: &str = "/torch/bin/python -m ray.scripts.scripts start --num-cpus=0 --object-store-memory=80000000";

fn member(name: &str, kind: &str, script: &str) -> PodSpec {
    let labels = json!({ "ray.io/cluster": "ray", "ray.io/node-type": kind });
    let member = pod_in("trixie", name, script).merge(json!({ "metadata": { "labels": labels } }));
    member.key("gang", "ray").key("gang-size", "3")
}

#[test]
fn a_head_and_two_workers_of_four_gpus_are_one_cluster_on_two_nodes() {
    let lab = Lab::both_nodes();
    let head = format!(
        "{START} --head --include-dashboard=false --disable-usage-stats && /torch/bin/python /tests/ray_tasks.py"
    );
    let worker = format!(
        "until {START} --num-gpus=4 --address=$MASTER_ADDR:6379; do sleep 1; done; trap exit TERM; sleep 600 & wait"
    );
    let head = lab.create(&member("head", "head", &head));
    let workers = ["a", "b"].map(|name| lab.create(&member(name, "worker", &worker).gpus(4)));
    let log = log_at_the_end(&head, "main", "Succeeded");
    assert!(log.contains("result: node1 node2"), "{log}");
    assert!(workers.iter().all(|worker| worker.job() == head.job()));
}
