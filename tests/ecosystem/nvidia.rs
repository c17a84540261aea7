//! Turns node1 into a node with NVIDIA's own programs, over NVIDIA's mock of the driver's library.
//!
//! The work on the node is in `tests/lab/services/nvidia.sh` and `crio.sh`.

use serde_json::json;
use slurm_injector_tests::*;

use crate::members::{final_state, scancel};

pub const NODE: &str = agent::NODE;
const DRA_DRIVER: &str = "gpu.nvidia.com";
const DEVICE_CLASSES: &str = "/lab/ecosystem/nvidia-dra-driver/deviceclasses.yaml";

/// What gives a container its GPUs.
#[derive(Clone, Copy, PartialEq)]
enum Stack {
    Toolkit,
    CdiFile,
    DraDriver,
}

/// How node1 is set up. It has four `a100`, whose minor numbers are 0 to 3.
#[derive(Clone, Copy)]
pub struct Site {
    stack: Stack,
    has_crio: bool,
    has_driver_container: bool,
    has_uuids: bool,
    has_shards: bool,
    constrains_devices: bool,
    minors: [u32; 4],
    gres: (u32, &'static str),
}

impl Site {
    /// NVIDIA's runtime is the default, and its device plugin advertises `nvidia.com/gpu`. There is no CDI file.
    pub fn toolkit() -> Self {
        Self {
            stack: Stack::Toolkit,
            has_crio: false,
            has_driver_container: false,
            has_uuids: true,
            has_shards: false,
            constrains_devices: true,
            minors: [0, 1, 2, 3],
            gres: (4, "Name=gpu Type=a100 File=/dev/nvidia[0-3]"),
        }
    }

    /// runc alone, and the file that `nvidia-ctk cdi generate` writes.
    pub fn cdi_file() -> Self {
        Self {
            stack: Stack::CdiFile,
            ..Self::toolkit()
        }
    }

    /// runc alone, and the DRA driver with its DeviceClasses.
    pub fn dra_driver() -> Self {
        Self {
            stack: Stack::DraDriver,
            ..Self::toolkit()
        }
    }

    pub fn under_crio(self) -> Self {
        Self { has_crio: true, ..self }
    }

    /// The driver's files are under `/run/nvidia/driver`, so jobs have no `nvidia-smi`.
    pub fn with_driver_container(self) -> Self {
        Self {
            has_driver_container: true,
            ..self
        }
    }

    /// As `/proc/driver/nvidia` lists GPUs that nothing has used yet.
    pub fn without_uuids(self) -> Self {
        Self {
            has_uuids: false,
            ..self
        }
    }

    /// Slurm has four shards of type `a100` for each GPU.
    pub fn with_shards(self) -> Self {
        Self {
            has_shards: true,
            ..self
        }
    }

    pub fn without_constrained_devices(self) -> Self {
        Self {
            constrains_devices: false,
            ..self
        }
    }

    /// In the order of their PCI addresses.
    pub fn with_minors(self, minors: [u32; 4]) -> Self {
        Self { minors, ..self }
    }

    /// How many GPUs Slurm has, and the node's line in `gres.conf`.
    pub fn with_gres(self, gpus: u32, line: &'static str) -> Self {
        Self {
            gres: (gpus, line),
            ..self
        }
    }

    /// Takes the lab alone. All is put back when the test ends.
    pub fn set_up(self) -> Lab {
        let lab = Lab::alone();
        remove_stand_in_dra_driver(&lab);
        self.install_driver(&lab);
        if self.has_crio {
            lab.afterwards(|| change_runtime("crio", "containerd"));
            node_does("configure_crio");
            change_runtime("containerd", "crio");
        }
        match self.stack {
            Stack::Toolkit => start_device_plugin(&lab),
            Stack::CdiFile => self.generate_cdi_file(),
            Stack::DraDriver => start_dra_driver(&lab),
        }
        self.configure_slurm(&lab);
        // The lab would delete the pods only after the programs that must release their GPUs had gone.
        let namespace = lab.namespace.clone();
        lab.afterwards(move || {
            let kinds = "deployments,statefulsets,jobs,pods,resourceclaims";
            let kinds = if self.stack == Stack::DraDriver {
                kinds
            } else {
                kinds.trim_end_matches(",resourceclaims")
            };
            run(&format!(
                "kubectl -n {namespace} delete {kinds} --all --grace-period 1 --timeout 4m"
            ));
            until("the queue is empty", queue, Vec::is_empty);
        });
        lab
    }

    fn install_driver(self, lab: &Lab) {
        lab.afterwards(|| node_does("remove_mock_driver"));
        let place = if self.has_driver_container { "container" } else { "host" };
        let minors = self.minors.map(|minor| minor.to_string()).join(" ");
        node_does(&format!("install_mock_driver {place} {} {minors}", self.has_uuids));
        let runtime = if self.stack == Stack::Toolkit { "nvidia" } else { "runc" };
        node_does(&format!("use_runtime {runtime}"));
    }

    fn generate_cdi_file(self) {
        let root = if self.has_driver_container {
            "--driver-root /run/nvidia/driver"
        } else {
            ""
        };
        on(
            NODE,
            &format!("nvidia-ctk cdi generate {root} --output /etc/cdi/nvidia.yaml"),
        );
    }

    fn configure_slurm(self, lab: &Lab) {
        let saved = run("mktemp -d");
        run(&format!("cp /etc/slurm/*.conf {saved}"));
        let (gpus, line) = self.gres;
        let reload = move |script: &str| {
            reload_slurm(script);
            // The old replicas would go by the old GRES for a while.
            if self.has_shards || gpus != 4 {
                webhook::replace();
            }
        };
        lab.afterwards(move || reload(&format!("cp {saved}/* .")));

        let mut edits = vec![
            format!("sed -i '/^NodeName={NODE}/ s/gpu:a100:4/gpu:a100:{gpus}/' slurm.conf"),
            "sed -i 's/^Name=/NodeName=node2 &/' gres.conf".to_owned(),
            format!("echo 'NodeName={NODE} {line}' >>gres.conf"),
        ];
        if self.has_shards {
            let shards = 4 * gpus;
            edits.extend([
                format!("sed -i '/^NodeName={NODE}/ s/Gres=[^ ]*/&,shard:a100:{shards}/' slurm.conf"),
                "sed -i 's/^GresTypes=.*/&,shard/; s|^AccountingStorageTRES=.*|&,gres/shard|' slurm.conf".to_owned(),
                format!("echo 'NodeName={NODE} Name=shard Type=a100 Count={shards}' >>gres.conf"),
            ]);
        }
        if !self.constrains_devices {
            edits.push("sed -i /ConstrainDevices/d cgroup.conf".to_owned());
        }
        reload(&edits.join("\n"));
    }
}

/// Calls a function of `tests/lab/services`.
#[track_caller]
fn node_does(call: &str) {
    on(NODE, &format!("/opt/repo/tests/lab/inside {call}"));
}

/// Runs a script in `/etc/slurm` while Slurm is stopped.
fn reload_slurm(script: &str) {
    let daemons = ["slurmctld", "node1-slurmd", "node2-slurmd"];
    lab(&[&["stop"], &daemons[..]].concat());
    run(&format!("set -e; cd /etc/slurm\n{script}"));
    lab(&[&["start"], &daemons[..]].concat());
    eventually("the nodes take jobs", || {
        try_run(&format!(
            "scontrol update node={NODE} state=resume; srun -I3 --nodes 2 --gres gpu:1 true"
        ))
    });
    // It may have noticed that slurmd was gone.
    until("the node has its agent", agent::is_labelled, |has| *has);
}

fn delete_slices() {
    run(&format!(
        "kubectl delete resourceslices --field-selector spec.nodeName={NODE},spec.driver={DRA_DRIVER}"
    ));
}

/// It has the real driver's name, and publishes the fake GPUs.
fn remove_stand_in_dra_driver(lab: &Lab) {
    if try_run("test -e /lab/node1/dra-driver").is_ok() {
        lab.stop("node1-dra");
        delete_slices();
        run(&format!("kubectl delete deviceclass {DRA_DRIVER} --ignore-not-found"));
    }
}

fn start_device_plugin(test: &Lab) {
    test.afterwards(|| {
        lab(&["stop", "node1-gpuplugin", "node1-kubelet"]);
        node_does("forget_device_plugin");
        lab(&["start", "node1-kubelet"]);
    });
    test.start("node1-gpuplugin");
}

fn start_dra_driver(test: &Lab) {
    test.afterwards(|| {
        lab(&["stop", "node1-gpudra"]);
        delete_slices();
        run(&format!(
            "kubectl delete --filename {DEVICE_CLASSES} --ignore-not-found"
        ));
    });
    run(&format!("kubectl apply --filename {DEVICE_CLASSES}"));
    test.start("node1-gpudra");
}

/// Neither runtime takes over the other's containers, so the node is emptied first.
fn change_runtime(old: &str, new: &str) {
    let nowhere =
        json!({ "spec": { "template": { "spec": { "nodeSelector": { "kubernetes.io/hostname": "none" } } } } });
    run(&format!(
        "set -e; kubectl -n {NAME} patch daemonset/{NAME}-agent --patch '{nowhere}'
        kubectl drain {NODE} --force --ignore-daemonsets --delete-emptydir-data --disable-eviction --timeout 4m"
    ));
    let pods = || items(&format!("/api/v1/pods?fieldSelector=spec.nodeName={NODE}")).len();
    until("the node has no pod", pods, |pods| *pods == 0);
    lab(&["stop", "node1-kubelet", &format!("{NODE}-{old}")]);
    node_does(&format!("point_kubelet_at {new}"));
    lab(&["start", &format!("{NODE}-{new}"), "node1-kubelet"]);
    run(&format!("kubectl uncordon {NODE}"));
    agent::start();
    agent::await_runtime();
    run("kubectl wait deployments --all --all-namespaces --for condition=Available --timeout 4m");
    webhook::settle();
}

/// A pod on the node whose `await_start` gives its GPUs' device files, and nothing if it has none.
pub fn lister(name: &str) -> PodSpec {
    pod(name)
        .on(NODE)
        .script("trap exit TERM; echo started $(ls /dev/nvidia[0-9]* 2>/dev/null); sleep 600 & wait")
}

/// Beside a batch job on GPUs 0 and 1, the pod has GPU 2 and no other, until `scancel` stops it.
#[track_caller]
pub fn assert_main_job(lab: &Lab, spec: &PodSpec) {
    let batch = lab.occupy(NODE, 2);
    let pod = lab.create(spec);
    assert_eq!(pod.await_start(), "/dev/nvidia2");
    // None of the lab's stand-ins brings the driver's library.
    lab.kubectl(&format!(
        "exec {} -c main -- sh -c 'ls /usr/lib/*/libnvidia-ml.so.1'",
        pod.name
    ));
    let agents = get(&format!("/apis/apps/v1/namespaces/{NAME}/daemonsets/{NAME}-agent"));
    if agents["status"]["desiredNumberScheduled"] != 0 {
        pod.await_annotation("agent", "true");
    }

    let job = pod.job();
    scancel(job);
    pod.await_phase("Failed");
    pod.await_app_gone();
    assert_eq!(final_state(job), "CANCELLED");
    assert_eq!(lab.job_field(batch, "JobState"), "RUNNING");
    scancel(batch);
    until("the queue is empty", queue, Vec::is_empty);
}

/// Beside a batch job on three GPUs, two pods share the last, and one outlives the other.
#[track_caller]
pub fn assert_sharing(lab: &Lab) {
    lab.occupy(NODE, 3);
    let [goes, stays] = ["goes", "stays"].map(|name| lab.create(&lister(name).key("gres", "shard:2")));
    assert_eq!([goes.await_start(), stays.await_start()], ["/dev/nvidia3"; 2]);
    scancel(goes.job());
    goes.await_phase("Failed");
    assert!(stays.app_runs());
}

/// Beside a batch job on the first GPU that Slurm has, a pod has the file `next` and no other.
#[track_caller]
pub fn assert_next_gpu(lab: &Lab, name: &str, next: &str) {
    let batch = lab.occupy(NODE, 1);
    let pod = lab.create(&lister(name).gpus(1));
    assert_eq!(pod.await_start(), next);
    pod.delete();
    scancel(batch);
    until("the queue is empty", queue, Vec::is_empty);
}
