//! NVIDIA's container runtime as the default, beside its device plugin.

use serde_json::json;
use slurm_injector_tests::*;

use crate::nvidia::*;

#[test]
fn the_main_job_works_with_the_agent_and_without() {
    let lab = Site::toolkit().set_up();
    assert_main_job(&lab, &lister("with").gpus(1));
    lab.remove_agent();
    assert_main_job(&lab, &lister("without").gpus(1));
}

#[test]
fn a_pod_gets_no_gpu_of_which_a_batch_job_has_a_shard() {
    let lab = Site::toolkit().with_shards().set_up();
    let batch = lab.submit(&format!("--nodelist {NODE} --gres shard:a100:1"), "exec sleep 600");
    lab.await_job(batch, "RUNNING");
    assert_eq!(lab.create(&lister("whole").gpus(1)).await_start(), "/dev/nvidia1");
}

#[test]
fn two_pods_share_the_last_gpu_and_one_outlives_the_other() {
    assert_sharing(&Site::toolkit().with_shards().set_up());
}

#[test]
fn a_pod_gets_the_granted_file_where_slurm_has_only_the_last_two_gpus() {
    let site = Site::toolkit().with_gres(2, "Name=gpu Type=a100 File=/dev/nvidia[2-3]");
    let lab = site.without_constrained_devices().set_up();
    assert_next_gpu(&lab, "last", "/dev/nvidia3");
}

/// Nothing tells a UUID here, so the runtime is given its own index.
#[test]
fn a_pod_gets_the_granted_file_where_minor_numbers_are_not_in_pci_order_and_the_host_has_no_nvidia_smi() {
    let site = Site::toolkit().with_minors([2, 3, 0, 1]);
    let lab = site.with_driver_container().without_uuids().set_up();
    assert_next_gpu(&lab, "permuted", "/dev/nvidia1");
}

#[test]
fn a_pod_outside_slurm_gets_no_gpu_from_the_device_plugin_or_from_its_image() {
    let lab = Site::toolkit().set_up();
    let asker = lister("asker").unlabelled().gpus(1);
    let kept_off = lab.create(&asker.clone().spec(json!({ "nodeSelector": null })));
    until(
        "the scheduler gives up on it",
        || kept_off.field("/status/conditions/0/reason"),
        |reason| reason == "Unschedulable",
    );
    kept_off.delete();
    let refusal = lab.dry_run(&asker).refusal();
    assert!(refusal.contains("cannot run on node1"), "{refusal}");
    assert_eq!(lab.create(&lister("cuda").unlabelled()).await_start(), "");

    // Both roads are open but for the injector.
    lab.configure(&["SLURM_INJECTOR_ALLOW_UNINJECTED_GPUS=true"]);
    let files = lab.create(&lister("allowed").unlabelled().gpus(2)).await_start();
    assert_eq!(files.split(' ').count(), 2, "{files}");
    lab.remove_agent();
    assert_eq!(
        lab.create(&lister("unhidden").unlabelled()).await_start(),
        "/dev/nvidia0 /dev/nvidia1 /dev/nvidia2 /dev/nvidia3"
    );
}
