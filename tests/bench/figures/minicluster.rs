//! How long a MiniCluster takes to reach its command, beside a plain gang of the same size.

use serde_json::json;
use slurm_injector_tests::*;

use crate::latency::{ROUNDS, idle_a_while, stamp, uptime};
use crate::{median, report};

pub fn start(lab: &Lab) {
    let dir = format!("/lab/{}", lab.namespace);
    std::fs::create_dir_all(state_dir().join(&lab.namespace)).unwrap();
    let script = |name: &str, rank: &str| format!("cat /proc/uptime >/stamps/{name}-${rank}.start");
    let time = |name: &str, path: String, object| {
        idle_a_while();
        let created = uptime();
        assert!(request("POST", &path, &object).is_ok());
        let last = [0, 1]
            .map(|rank| stamp(lab, &format!("{name}-{rank}"), "start"))
            .into_iter()
            .fold(0.0, f64::max);
        lab.await_no_jobs();
        last - created
    };
    let round = |n| {
        let (plain, cluster) = (format!("plain{n}"), format!("cluster{n}"));
        let job = pod(&plain)
            .key("gang", &plain)
            .script(&script(&plain, "RANK"))
            .spec(json!({ "volumes": [{ "name": "stamps", "hostPath": { "path": dir } }] }))
            .container(json!({ "volumeMounts": [{ "name": "stamps", "mountPath": "/stamps" }] }))
            .job(json!({ "completionMode": "Indexed", "completions": 2 }));
        let volumes = json!({ "stamps": { "path": "/stamps", "hostPath": dir } });
        let container =
            json!({ "image": "lab.local/cuda:1", "command": script(&cluster, "MINICLUSTER_RANK"), "volumes": volumes });
        let object = json!({
            "apiVersion": "k8s-slurm-injector.io/v1alpha1", "kind": "MiniCluster", "metadata": { "name": cluster },
            "spec": { "size": 2, "containers": [container] },
        });
        (
            time(&plain, lab.path("apis/batch/v1", "jobs"), job),
            time(
                &cluster,
                lab.path("apis/k8s-slurm-injector.io/v1alpha1", "miniclusters"),
                object,
            ),
        )
    };
    let (floors, ours) = (0..ROUNDS).map(round).unzip();
    let (floor, ours) = (median(floors), median(ours));
    report(
        "A MiniCluster of 2, to its command",
        format!("{ours:.2} s, floor {floor:.2} s: {:.2}x", ours / floor),
    );
}
