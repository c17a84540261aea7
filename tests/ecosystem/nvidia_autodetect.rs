//! Slurm finds the GPUs by asking NVIDIA's library, and so numbers them by PCI address.

use crate::nvidia::*;

fn site() -> Site {
    Site::toolkit()
        .with_gres(4, "AutoDetect=nvml")
        .with_minors([2, 3, 0, 1])
}

#[test]
fn a_pod_gets_the_file_that_its_job_may_open() {
    assert_next_gpu(&site().set_up(), "second", "/dev/nvidia3");
}

#[test]
fn a_pod_gets_the_gpu_at_slurms_index_where_jobs_may_open_all() {
    assert_next_gpu(&site().without_constrained_devices().set_up(), "second", "/dev/nvidia3");
}
