//! Other set-ups of the fake GPUs, each until the test ends. `tests/lab/lib/fake-gpus.sh` makes them.

use serde_json::json;

use crate::{Lab, NAME, PodSpec, eventually, get, on, queue, request, restart, run, try_run, until, webhook};

const NODES: [&str; 2] = ["node1", "node2"];

fn inside(host: &str, function: &str) -> String {
    on(host, &format!("tests/lab/inside {function}"))
}

fn reload_slurm() {
    // All stop first, since the controller drains a node that reports other GRES than it expects.
    restart(&["slurmctld", "node1-slurmd", "node2-slurmd"]);
    eventually("both nodes take jobs", || {
        try_run("srun --nodes 2 --gres gpu:1 --immediate=3 --chdir / true")
    });
    // The old replicas would go by the old GRES for a while.
    webhook::replace();
}

fn await_label(node: &str, label: &str, value: &str) {
    let look = || get(&format!("/api/v1/nodes/{node}"))["metadata"]["labels"][format!("{NAME}/{label}")].take();
    until(&format!("{node} has {label}={value}"), look, |seen| seen == value);
}

impl PodSpec {
    /// It asks by the template of [`Lab::offer_gpu_template`].
    pub fn claiming(self) -> Self {
        self.spec(json!({ "resourceClaims": [{ "name": "own", "resourceClaimTemplateName": "gpu" }] }))
            .container(json!({ "resources": { "claims": [{ "name": "own" }] } }))
    }
}

impl Lab {
    /// Makes a ResourceClaimTemplate for one GPU. False if Kubernetes is too old for that.
    pub fn offer_gpu_template(&self) -> bool {
        if !self.has_kubernetes(34, "claims") {
            return false;
        }
        let parameters = json!({ "apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig" });
        let config = json!({ "opaque": { "driver": "gpu.nvidia.com", "parameters": parameters } });
        let request = json!({ "name": "gpu", "exactly": { "deviceClassName": "gpu.nvidia.com" } });
        self.apply(&json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": { "name": "gpu" },
            "spec": { "spec": { "devices": { "requests": [request], "config": [config] } } },
        }));
        await_label("node1", "slurm-dra-driver", "true");
        true
    }

    /// Slurm no longer knows node2, so each shared node has a DRA driver.
    pub fn share_only_node1(&self) {
        assert!(self.turn.is_alone(), "other nodes need Lab::alone()");
        await_label("node1", "slurm-dra-driver", "true");
        self.afterwards(|| {
            run(&format!("kubectl annotate node node2 {NAME}/slurm-node-name-"));
            await_label("node2", "slurm-num-gpus", "4");
            // A replica that has yet to see that would make claims for the next test.
            webhook::replace();
        });
        run(&format!("kubectl annotate node node2 {NAME}/slurm-node-name=elsewhere"));
        // A request goes to either replica.
        let has_claim = |_| {
            self.dry_run(&crate::pod("probe").gpus(1))
                .text
                .contains("resourceClaimName")
        };
        until("admission makes claims", || (0..12).all(has_claim), |all| *all);
    }

    /// The drivers list UUIDs: `GPU-aMINOR` on node1, as its DRA driver does, and `GPU-bMINOR` on node2.
    pub fn show_gpu_uuids(&self) {
        assert!(self.turn.is_alone(), "other GPUs need Lab::alone()");
        for node in NODES {
            self.afterwards(move || _ = inside(node, "hide_uuids"));
            inside(node, "show_uuids");
        }
    }

    /// Slurm has four shards of type `a100` for each GPU. It does not go with `slice_last_gpu`.
    pub fn shard_gpus(&self) {
        self.change_gres("configure_shards");
    }

    /// Slurm has two slices of type `1g.5gb` in place of the node's GPU 3, and the drivers list UUIDs.
    /// Returns the slices' UUIDs. A container with one has `/dev/nvidia3` and `/dev/nvidia-caps/nvidia-cap31` or `32`.
    pub fn slice_last_gpu(&self, node: &'static str) -> [String; 2] {
        self.show_gpu_uuids();
        self.afterwards(move || _ = inside(node, "remove_slices"));
        inside(node, "make_slices");
        self.change_gres(&format!("configure_slices {node}"));
        [1, 2].map(|slice| inside(node, &format!("slice_uuid {slice}")))
    }

    fn change_gres(&self, function: &str) {
        assert!(self.turn.is_alone(), "other GPUs need Lab::alone()");
        let saved = run("mktemp -d");
        run(&format!("cp /etc/slurm/{{slurm,gres}}.conf {saved}"));
        let pods = self.path("api/v1", "pods");
        self.afterwards(move || {
            // Slurm's state names each job's GRES, so no job may outlast them.
            let left = || {
                request("DELETE", &pods, &json!({ "gracePeriodSeconds": 1 }));
                _ = try_run("squeue --all --noheader --format %A | xargs -r scancel");
                queue()
            };
            until("the queue is empty", left, Vec::is_empty);
            run(&format!("cp {saved}/* /etc/slurm && rm -r {saved}"));
            reload_slurm();
        });
        inside("head", function);
        reload_slurm();
    }
}
