//! A Prolog that takes its time.

use super::*;

#[test]
fn a_pod_says_prolog_and_takes_no_node_until_that_is_over() {
    let lab = Lab::alone();
    let prolog = "#!/bin/sh\nwhile [ -e /etc/slurm/busy ]; do /bin/sleep 0.5; done\n";
    install(&lab, "/etc/slurm/prolog", prolog);
    configure_slurm(&lab, "Prolog=/etc/slurm/prolog");
    install(&lab, "/etc/slurm/busy", "");
    let pods = both_ways(&lab, |name| pod(name).gpus(1));
    pods.iter()
        .for_each(|pod| drop(pod.await_annotation("reason", "Prolog")));
    // Longer than one step waits.
    throughout(20, "both say so", || {
        pods.iter().all(|pod| pod.annotation("reason") == "Prolog")
    });
    assert!(why(&lab, &pods[0]).contains("make its node ready (Prolog)"));
    assert_eq!(pods[1].node(), "");

    run("rm /etc/slurm/busy");
    for pod in pods {
        pod.await_start();
        assert!(!pod.log("slurm-shim").contains("srun"));
    }
    assert!(!lab.events().contains("srun"));
}
