//! Jobs that Slurm puts back in the queue.

use super::*;

#[test]
fn a_failed_prolog_queues_the_job_again_and_a_requeue_after_the_start_is_named() {
    let lab = Lab::alone();
    // It fails once for each job.
    let prolog = "#!/bin/sh\n! /bin/mkdir /home/prolog.$SLURM_JOB_ID\n";
    install(&lab, "/etc/slurm/prolog", prolog);
    let resume = || _ = try_run("scontrol update NodeName=node[1-2] State=RESUME");
    lab.afterwards(|| _ = run("rm -rf /home/prolog.*"));
    lab.afterwards(resume);
    configure_slurm(&lab, "Prolog=/etc/slurm/prolog");
    for spec in [pod("by-shim").on("node1"), pod("by-leader").by_slurm().on("node2")] {
        let pod = lab.create(&spec);
        pod.await_annotation("reason", "launch");
        let job = pod.job();
        assert!(why(&lab, &pod).contains("Prolog fails"));
        assert_eq!(pod.node().is_empty(), pod.name == "by-leader");

        resume();
        run(&format!(
            "scontrol release {job}; scontrol update JobId={job} StartTime=now"
        ));
        pod.await_start();
        assert_eq!(jobs_that_ran(&pod), [job]);
        assert_eq!(lab.job_field(job, "Requeue"), "0");

        run(&format!(
            "scontrol update JobId={job} Requeue=1; scontrol requeue {job}"
        ));
        pod.await_annotation("stopped", "Requeued");
        pod.await_phase("Failed");
        lab.await_no_jobs();
    }
}

#[test]
fn a_pod_whose_job_is_requeued_before_its_start_waits_and_then_runs_in_it() {
    let lab = Lab::alone();
    let prolog = "#!/bin/sh\nwhile [ -e /etc/slurm/busy ]; do /bin/sleep 0.5; done\n";
    install(&lab, "/etc/slurm/prolog", prolog);
    configure_slurm(&lab, "Prolog=/etc/slurm/prolog");
    install(&lab, "/etc/slurm/busy", "");
    let pods = both_ways(&lab, pod);
    for pod in &pods {
        pod.await_annotation("reason", "Prolog");
        run(&format!("scontrol requeuehold {}", pod.job()));
        pod.await_annotation("state", "COMPLETING");
        assert!(why(&lab, pod).contains("back in the queue"));
    }
    run("rm /etc/slurm/busy");
    for pod in &pods {
        pod.await_annotation("reason", "requeued");
        let job = pod.job();
        run(&format!(
            "scontrol release {job}; scontrol update JobId={job} StartTime=now"
        ));
        pod.await_start();
        assert_eq!(
            (jobs_that_ran(pod), pod.annotation("restarts")),
            (vec![job], "1".into())
        );
    }
}
