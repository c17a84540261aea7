//! `torchrun` with no options, on the CPU.

use serde_json::json;
use slurm_injector_tests::*;

use crate::programs::*;

fn gang(lab: &Lab, size: usize, edit: impl Fn(PodSpec) -> PodSpec) -> Vec<Pod> {
    let member = pod_in(
        "trixie",
        "train",
        "/torch/bin/python -m torch.distributed.run /tests/torch_allreduce.py",
    );
    lab.apply(&edit(member.key("gang", "train")).job(json!({ "completionMode": "Indexed", "completions": size })));
    lab.await_pods(size)
}

#[test]
fn a_gang_is_one_world_with_a_process_for_each_gpu() {
    let lab = Lab::both_nodes();
    assert_one_world(&gang(&lab, 2, |member| member.gpus(2)), "main", 4);
}

#[test]
fn pods_with_no_gpu_that_share_nodes_are_one_world_with_a_process_each() {
    let lab = Lab::both_nodes();
    assert_one_world(
        &gang(&lab, 3, |member| member.key("gang-pods-per-node", "2")),
        "main",
        3,
    );
}
