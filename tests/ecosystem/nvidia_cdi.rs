//! The toolkit's own CDI file, under a runtime that ignores the variable. Only the agent can give a pod GPUs here.

use slurm_injector_tests::*;

use crate::nvidia::*;

#[test]
fn the_main_job_works_and_a_pod_outside_slurm_gets_no_gpu() {
    let lab = Site::cdi_file().set_up();
    assert_main_job(&lab, &lister("main").gpus(1));
    assert_eq!(lab.create(&lister("cuda").unlabelled()).await_start(), "");
}

#[test]
fn with_a_driver_container_the_file_needs_the_drivers_root_and_the_main_job_works() {
    let lab = Site::cdi_file().with_driver_container().set_up();
    let told = try_on(NODE, "nvidia-ctk cdi generate").unwrap_err();
    assert!(told.contains("failed to generate CDI spec"), "{told}");
    assert_main_job(&lab, &lister("main").gpus(1));
}

/// Nothing tells a UUID here, so the agent picks the file's device by its index.
#[test]
fn a_pod_gets_the_granted_file_where_slurm_has_only_some_gpus_and_they_are_not_in_pci_order() {
    let site = Site::cdi_file().with_gres(2, "Name=gpu Type=a100 File=/dev/nvidia[2-3]");
    let site = site.with_minors([3, 0, 1, 2]).without_constrained_devices();
    let lab = site.with_driver_container().without_uuids().set_up();
    assert_next_gpu(&lab, "last", "/dev/nvidia3");
}
