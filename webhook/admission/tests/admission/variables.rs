//! The variables that a container sees once its pod is granted. `make test-frameworks` tries them on real programs.

use std::collections::BTreeMap;

use common::api::keys::annotation;
use common::api::request::Request;
use common::slurm::{Allocation, Job};
use common::units::Gres;
use serde_json::{Value, json};
use slurm_injector_admission::podspec::variables::{self, VariableInputs};

use crate::site::*;

type Variables = BTreeMap<String, String>;

const GANG: [(&str, &str); 2] = [("gang", "g"), ("gang-size", "2")];
const OPEN_MPI: [&str; 4] = ["OMPI_MCA_ras", "OMPI_MCA_plm", "PRTE_MCA_ras", "PRTE_MCA_plm"];

/// What the leader writes for the last rank of a job that started at 1000, and whose end `squeue` prints so.
fn grant(request: &Request, end: &str) -> Variables {
    let job = Job::parse_list(&format!("x\n7x|RUNNING|k8s|1000|{end}|N/A|node[1-2]|a.k8s-i.uid|None|")).remove(0);
    let allocation = Allocation {
        partition: "main".into(),
        account: "chem".into(),
        qos: "normal".into(),
        cpus: 2,
        memory_mib: 512,
        gres: vec![(Gres::parse("gpu:2").unwrap(), vec![2, 3])],
        ..Allocation::default()
    };
    let rank = request.nodes() - 1;
    let facts = VariableInputs {
        request,
        job: &job,
        allocation: &allocation,
        cluster: "lab",
        node: "node2",
        rank,
        master: "10.0.0.1",
    };
    variables::values(&facts)
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}

/// Resolves a container's env as the kubelet would, but for its GPUs.
fn seen_by(pod: &Value, container: usize) -> Variables {
    let admitted = create(pod).unwrap();
    let env_of = |admitted: &Admitted| admitted.object["spec"]["containers"][container]["env"].clone();
    let env = env_of(&admitted);
    assert_eq!(
        env_of(&create(&admitted.object).unwrap()),
        env,
        "a second admission changes the env"
    );
    let granted = grant(&admitted.request(), "1600");
    let mut seen = Variables::new();
    for variable in env
        .as_array()
        .unwrap()
        .iter()
        .filter(|variable| variable["name"] != "NVIDIA_VISIBLE_DEVICES")
    {
        let name = variable["name"].as_str().unwrap();
        let value = variable["value"].as_str().unwrap_or_else(|| {
            let path = format!("metadata.annotations['{}{name}']", annotation::ENV);
            assert_eq!(variable["valueFrom"]["fieldRef"]["fieldPath"], path);
            &granted[name]
        });
        assert_eq!(
            seen.insert(name.to_owned(), value.to_owned()),
            None,
            "{name} is there twice"
        );
    }
    seen
}

fn with_gpus(count: u32, keys: &[(&str, &str)]) -> Value {
    limited(pod(keys), json!({ "nvidia.com/gpu": count.to_string() }))
}

fn with_env(mut pod: Value, name: &str, value: &str) -> Value {
    pod["spec"]["containers"][0]["env"] = json!([{ "name": name, "value": value }]);
    pod
}

/// `SLURM_NTASKS` and `SLURM_NTASKS_PER_NODE`, with a dash for one that is not set.
fn tasks(seen: &Variables) -> String {
    ["SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"]
        .map(|name| seen.get(name).map_or("-", String::as_str))
        .join(" ")
}

fn tasks_of(pod: &Value) -> String {
    tasks(&seen_by(pod, 0))
}

#[test]
fn a_gangs_member_sees_these_variables_and_no_others() {
    let expected = json!({
        "SLURM_JOB_ID": "7", "SLURM_JOBID": "7", "SLURM_JOB_NAME": "a.k8s-i.uid", "SLURM_JOB_USER": "k8s",
        "SLURM_JOB_ACCOUNT": "chem", "SLURM_JOB_PARTITION": "main", "SLURM_JOB_QOS": "normal",
        "SLURM_CLUSTER_NAME": "lab", "SLURM_JOB_NODELIST": "node[1-2]", "SLURMD_NODENAME": "node2",
        "SLURM_JOB_NUM_NODES": "2", "SLURM_NNODES": "2", "SLURM_NODEID": "1",
        "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_PROCID": "1", "SLURM_LOCALID": "0",
        "SLURM_CPUS_PER_TASK": "1", "SLURM_CPUS_ON_NODE": "2", "SLURM_MEM_PER_NODE": "512",
        "SLURM_JOB_START_TIME": "1000", "SLURM_JOB_END_TIME": "1600",
        "SLURM_GPUS_ON_NODE": "2", "SLURM_JOB_GPUS": "2,3",
        "OMPI_MCA_ras": "^slurm", "OMPI_MCA_plm": "^slurm", "PRTE_MCA_ras": "^slurm", "PRTE_MCA_plm": "^slurm",
        // No LOCAL_RANK: to Lightning it means that someone else starts the processes.
        "RANK": "1", "NODE_RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500",
        "PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_NPROC_PER_NODE": "2",
        "PET_MASTER_ADDR": "10.0.0.1", "PET_MASTER_PORT": "29500",
    });
    assert_eq!(
        json!(seen_by(&with_gpus(2, &[GANG[0], GANG[1], ("ntasks", "1")]), 0)),
        expected
    );
}

#[test]
fn a_pod_with_more_gpus_than_tasks_gets_no_count_of_tasks() {
    assert_eq!(
        [0, 1, 2, 4].map(|gpus| tasks_of(&with_gpus(gpus, &[]))),
        ["1 1", "1 1", "- -", "- -"]
    );
    assert_eq!(
        [0, 1, 2].map(|gpus| tasks_of(&with_gpus(gpus, &GANG))),
        ["2 1", "2 1", "- -"]
    );
    for key in [("ngpus", "2"), ("gres", "gpu:2")] {
        assert_eq!(tasks_of(&pod(&[key])), "- -", "{key:?}");
    }
}

#[test]
fn the_count_of_tasks_is_all_that_such_a_pod_lacks() {
    let mut counted = seen_by(&with_gpus(2, &[GANG[0], GANG[1], ("ntasks", "1")]), 0);
    counted.retain(|name, _| !name.starts_with("SLURM_NTASKS"));
    assert_eq!(seen_by(&with_gpus(2, &GANG), 0), counted);
}

#[test]
fn a_pod_that_sets_ntasks_gets_its_count_whatever_its_gpus() {
    assert_eq!(tasks_of(&with_gpus(2, &[("ntasks", "1")])), "1 1");
    assert_eq!(
        tasks_of(&with_env(with_gpus(2, &[]), "K8S_SLURM_INJECTOR_NTASKS", "1")),
        "1 1"
    );
    assert_eq!(tasks_of(&with_gpus(2, &[("ntasks", "")])), "- -");
}

#[test]
fn several_tasks_in_a_pod_get_no_count_for_each_node_since_nothing_starts_them() {
    assert_eq!(
        [0, 2, 4].map(|gpus| tasks_of(&with_gpus(gpus, &[("ntasks", "2")]))),
        ["2 -"; 3]
    );
    assert_eq!(tasks_of(&with_gpus(2, &[GANG[0], GANG[1], ("ntasks", "2")])), "4 -");
    assert_eq!(
        tasks_of(&with_env(pod(&[("ntasks", "2")]), "SLURM_NTASKS_PER_NODE", "2")),
        "2 2"
    );
}

#[test]
fn a_containers_own_count_of_tasks_comes_with_ours_for_each_node() {
    assert_eq!(tasks_of(&with_env(with_gpus(2, &[]), "SLURM_NTASKS", "1")), "1 1");
}

#[test]
fn the_gpus_of_the_whole_pod_decide_for_each_container() {
    let one_gpu = |name| json!({ "name": name, "resources": { "limits": { "nvidia.com/gpu": "1" } } });
    let (mut apart, mut shared) = (pod(&[]), pod(&[("ngpus", "2")]));
    apart["spec"]["containers"] = json!([one_gpu("a"), one_gpu("b")]);
    shared["spec"]["containers"] = json!([{ "name": "a" }, { "name": "b" }]);
    for pod in [apart, shared] {
        assert_eq!([0, 1].map(|container| tasks(&seen_by(&pod, container))), ["- -"; 2]);
    }
}

#[test]
fn open_mpi_is_kept_from_slurm_unless_the_container_says_otherwise() {
    for own in OPEN_MPI {
        let mut pod = with_env(pod(&[]), own, "own");
        pod["spec"]["containers"]
            .as_array_mut()
            .unwrap()
            .push(json!({ "name": "other" }));
        let (first, other) = (seen_by(&pod, 0), seen_by(&pod, 1));
        for name in OPEN_MPI {
            assert_eq!(
                [&first[name], &other[name]],
                [if name == own { "own" } else { "^slurm" }, "^slurm"]
            );
        }
    }
}

#[test]
fn a_job_with_no_time_limit_ends_a_year_after_its_start_as_in_slurm() {
    let request = create(&pod(&[])).unwrap().request();
    assert_eq!(
        ["1600", "NONE"].map(|end| grant(&request, end)["SLURM_JOB_END_TIME"].clone()),
        ["1600", "31537000"]
    );
}

#[test]
fn a_waiting_pod_of_0_1_is_still_granted_its_count_of_tasks() {
    let request = json!({
        "mode": "slurm", "tasks": 1, "cpusPerTask": 1, "gang": { "name": "g", "size": 2 },
        "gpus": {
            "gres": { "name": "gpu", "count": 2 }, "resource": "nvidia.com/gpu", "variable": "NVIDIA_VISIBLE_DEVICES",
            "shares": { "main": { "first": 0, "count": 2, "asked": 2 } },
        },
    });
    assert_eq!(
        grant(&serde_json::from_value(request).unwrap(), "1600")["SLURM_NTASKS"],
        "2"
    );
}

#[test]
fn a_copy_of_a_pod_gets_the_variables_of_what_it_asks_for_now() {
    let mut copy = create(&with_env(pod(&[]), "OMPI_MCA_plm", "^slurm")).unwrap().object;
    copy["metadata"]["annotations"] = qualified(&[("ngpus", "2")]);
    assert_eq!(tasks_of(&copy), "- -");

    copy["metadata"]["annotations"] = qualified(&[("injection", "disabled")]);
    let left = create(&copy).unwrap().object;
    let env = left["spec"]["containers"][0]["env"].as_array().unwrap();
    assert_eq!(
        env.iter().map(|variable| &variable["name"]).collect::<Vec<_>>(),
        ["NVIDIA_VISIBLE_DEVICES", "OMPI_MCA_plm"]
    );
}

#[test]
fn torchrun_is_set_up_only_in_a_gang_whose_container_does_not_do_so_itself() {
    let ours = |pod: &Value| seen_by(pod, 0).get("PET_NPROC_PER_NODE").cloned();
    let running = |line: &str| {
        let container = json!({ "name": "main", "command": ["sh", "-c"], "args": [line] });
        merged(pod(&GANG), json!({ "spec": { "containers": [container] } }))
    };
    for set_up in [
        running("torchrun --nnodes 12 a.py"),
        with_env(pod(&GANG), "PET_MAX_RESTARTS", "3"),
    ] {
        assert_eq!(ours(&set_up).unwrap(), "1");
    }
    let own = ["PET_NNODES", "PET_MASTER_PORT", "PET_RDZV_ENDPOINT", "PET_STANDALONE"]
        .map(|name| with_env(pod(&GANG), name, "1"));
    let alone = [
        pod(&[]),
        running("exec torchrun --standalone a.py"),
        running("torchrun --nnodes=1 a.py"),
    ];
    for pod in own.iter().chain(&alone) {
        assert_eq!(ours(pod), None, "{pod}");
    }
}
