//! A ResourceQuota counts the GPUs of pods under Slurm and of plain pods together.

use serde_json::json;
use slurm_injector_tests::*;

#[test]
fn a_quota_holds_for_a_burst_and_for_plain_pods_beside_it() {
    let lab = Lab::one_node();
    lab.kubectl("create quota gpus --hard requests.nvidia.com/gpu=3");
    eventually("both replicas know the quota", || {
        let is_refused = |_| {
            lab.dry_run(&pod("large").gpus(4))
                .text
                .contains("ResourceQuota gpus allows 3")
        };
        (0..8).all(is_refused).then_some(()).ok_or(())
    });
    // They wait for a node outside Slurm, and count meanwhile.
    let plain = |name| {
        let spec = pod(name).gpus(1).unlabelled().on("elsewhere");
        json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "spec": spec.template()["spec"] })
    };
    eventually("the quota is counted", || lab.try_apply(&plain("plain")));

    let pods = [
        pod("a").gpus(1),
        pod("b").key("ngpus", "1"),
        pod("c").gpus(1).by_slurm(),
    ]
    .map(|spec| lab.create(&spec.on(lab.node)));
    let waits = |pod: &&Pod| pod.annotation("reason").contains("too few are free");
    let last = eventually("one pod waits", || pods.iter().find(waits).ok_or(()));
    let others = Vec::from_iter(pods.iter().filter(|pod| pod.path != last.path));
    others.iter().for_each(|pod| drop(pod.await_start()));
    assert_eq!(lab.jobs().len(), 2);
    let refusal = lab.try_apply(&plain("one-too-many")).unwrap_err();
    assert!(
        refusal.contains("pods under Slurm have 2 of its requests.nvidia.com/gpu"),
        "{refusal}"
    );

    let next = lab.create(&pod("next").gpus(2).on(lab.node));
    next.await_log("slurm-shim", "Waiting: the ResourceQuota gpus allows 3");
    assert!(
        run(&format!("kubectl slurm why next --namespace {}", lab.namespace)).contains("too few are free for the 2")
    );
    next.delete();
    others[0].delete();
    last.await_start();
    last.delete();
    eventually("a plain pod fits again", || lab.try_apply(&plain("fits")));
}
