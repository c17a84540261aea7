//! Sites at which Slurm's index is not the container runtime's.

use slurm_injector_tests::*;

use crate::support::*;

const NODE: &str = "node2";
const DRIVER: &str = "/proc/driver/nvidia";

/// In the order of their PCI addresses.
fn set_minors(minors: [u32; 4]) {
    for (place, minor) in minors.into_iter().enumerate() {
        on(
            NODE,
            &format!("sed -i '/Minor/ s/.$/{minor}/' {DRIVER}/gpus/0000:0{place}:00.0/information"),
        );
    }
}

/// The device files of a pod with so many GPUs.
fn files(lab: &Lab, name: &str, gpus: u32) -> String {
    let pod = lab.create(&pod(name).gpus(gpus).on(NODE).script("echo started /dev/nvidia[0-9]*"));
    let files = pod.await_start();
    lab.await_no_jobs();
    files
}

pub fn is_the_file_that_slurm_granted(lab: &Lab) {
    let reload = || {
        restart(&["slurmctld", "node2-slurmd"]);
        eventually("the node takes jobs", || {
            try_run(&format!(
                "scontrol update node={NODE} state=resume; srun -I3 -w {NODE} --gres gpu:1 true"
            ))
        });
    };
    let saved = run("mktemp -d");
    run(&format!("cp /etc/slurm/*.conf {saved}"));
    let restore = move || {
        on(NODE, &format!("chmod 755 {DRIVER}"));
        set_minors([0, 1, 2, 3]);
        if try_run(&format!("cmp {saved}/gres.conf /etc/slurm/gres.conf")).is_err() {
            run(&format!("cp {saved}/* /etc/slurm"));
            reload();
        }
    };
    lab.afterwards(restore.clone());

    set_minors([2, 3, 0, 1]);
    assert_eq!(files(lab, "permuted", 1), "/dev/nvidia0");

    // Slurm has only the last two, and closes no device to a job. The file has CRLF and continued lines.
    run(&format!(
        "cd /etc/slurm; sed -i '/^NodeName={NODE}/ s/gpu:a100:4/gpu:a100:2/' slurm.conf; sed -i /ConstrainDevices/d cgroup.conf
        sed -i 's/^Name.*/NodeName=node1 &\\nNodeName={NODE} &/; s/\\[0-3\\]$/[2-3]/' gres.conf
        sed -i 's/ Name=/ \\\\\\n  Name = /' gres.conf; sed -i 's/$/\\r/' gres.conf"
    ));
    reload();
    set_minors([0, 1, 2, 3]);
    assert_eq!(files(lab, "last-two", 1), "/dev/nvidia2");

    on(NODE, &format!("chmod 700 {DRIVER}"));
    let blind = lab.create(&pod("blind").gpus(1).on(NODE));
    blind.await_phase("Failed");
    let reason = blind.annotation("reason");
    assert!(
        reason.contains("let jobs read /proc/driver/nvidia") && blind.log("main").is_empty(),
        "{reason}"
    );
    let told = doctor_says(lab, &format!("--node {NODE}"), "gpu");
    assert!(told.starts_with("fail") && told.contains("let jobs read"), "{told}");
    restore();
}
