//! Partitions that will not have a job, where we chose the partition.

use super::*;

#[test]
fn a_job_that_the_default_partition_refuses_or_never_starts_runs_in_another() {
    let lab = Lab::alone();
    let name = lab.namespace.clone();
    run(&format!(
        "sacctmgr -i add qos {name} MinTRESPerJob=gres/gpu=1 Flags=DenyOnLimit
        sacctmgr -i add account {name}; sacctmgr -i add user k8s Account={name} Partition=spare"
    ));
    lab.afterwards({
        let name = name.clone();
        move || {
            let each = format!("sacctmgr -i delete user k8s Account={name}; sacctmgr -i delete account {name}");
            _ = try_run(&format!("{each}; sacctmgr -i delete qos {name}"));
        }
    });
    configure_slurm(
        &lab,
        "PartitionName=cpu Nodes=ALL\nPartitionName=spare Nodes=ALL MaxTime=60",
    );
    let run_in = |partition: &str, spec: &dyn Fn(&str) -> PodSpec| {
        let pods = both_ways(&lab, spec);
        for pod in &pods {
            pod.await_start();
            assert_eq!(lab.job_field(pod.job(), "Partition"), partition);
        }
        pods.iter().for_each(Pod::delete);
        pods.iter().for_each(Pod::await_deleted);
    };
    run_in("spare", &|pod_name| pod(pod_name).key("account", &name));

    lab.afterwards(|| _ = try_run("scontrol update PartitionName=main QoS="));
    run(&format!("scontrol update PartitionName=main QoS={name}"));
    run_in("cpu", &pod);
    let named = lab.create(&pod("named").key("partition", "main"));
    named.await_annotation("stopped", "Refused");

    // Slurm now takes the job, and keeps it waiting.
    run(&format!("sacctmgr -i modify qos {name} set Flags-=DenyOnLimit"));
    run_in("cpu", &|pod_name| pod(pod_name).key("time", "5"));
    assert!(
        lab.events()
            .contains("cannot start in partition main (QOSMinGRES), and now waits in cpu")
    );
}

#[test]
fn a_pod_reaches_the_nodes_of_every_partition_that_will_have_it() {
    let lab = Lab::alone();
    let name = lab.namespace.clone();
    run(&format!(
        "sacctmgr -i add qos {name} MinTRESPerJob=gres/gpu=1 Flags=DenyOnLimit"
    ));
    lab.afterwards({
        let name = name.clone();
        move || _ = try_run(&format!("sacctmgr -i delete qos {name}"))
    });
    configure_slurm(
        &lab,
        &format!("PartitionName=gpu Nodes=node1 QOS={name} Default=YES\nPartitionName=cpu Nodes=node2"),
    );
    lab.afterwards(|| _ = try_run("scontrol update PartitionName=main State=UP"));
    let batches = ["node1", "node2"].map(|node| {
        let batch = lab.submit(
            &format!("--partition main --nodelist {node} --gres gpu:4"),
            "exec sleep 600",
        );
        lab.await_job(batch, "RUNNING");
        batch
    });
    run("scontrol update PartitionName=main State=INACTIVE");
    webhook::replace();

    let waiting = lab.create(&pod("waiting").gpus(1));
    waiting.await_annotation("state", "PENDING");
    run(&format!("scancel {}", batches[1]));
    waiting.await_start();
    run(&format!("scancel {}", batches[0]));

    for (name, placed_by) in [("first", "slurm"), ("second", "kubernetes")] {
        let cpu_only = lab.create(&pod(name));
        cpu_only.await_start();
        assert_eq!(
            [cpu_only.node(), cpu_only.annotation("placed-by")],
            ["node2", placed_by]
        );
    }
}
