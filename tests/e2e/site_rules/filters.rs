//! Filters that judge a job before Slurm does.

use super::*;

#[test]
fn a_cli_filters_refusal_fails_the_pod_with_the_filters_words() {
    let lab = Lab::alone();
    let filter = r#"
        function slurm_cli_setup_defaults(options, early) return slurm.SUCCESS end
        function slurm_cli_post_submit(offset, job, step) return slurm.SUCCESS end
        function slurm_cli_pre_submit(options, offset)
            slurm.log_error("name a project")
            return slurm.ERROR
        end"#;
    install(&lab, "/etc/slurm/cli_filter.lua", filter);
    restore_afterwards(&lab, "/etc/slurm/slurm.conf", || {});
    run("echo CliFilterPlugins=lua >>/etc/slurm/slurm.conf");
    for pod in both_ways(&lab, pod) {
        pod.await_annotation("stopped", "Refused");
        assert!(why(&lab, &pod).contains("name a project"));
    }
}

#[test]
fn doctor_finds_the_gpu_option_that_a_filter_wants_and_pods_run_with_it() {
    let lab = Lab::alone();
    let filter = r#"
        function slurm_job_modify(request, job, partitions, uid) return slurm.SUCCESS end
        function slurm_job_submit(request, partitions, uid)
            if request.tres_per_node == nil then return slurm.SUCCESS end
            slurm.log_user("ask with --gpus")
            return slurm.ERROR
        end"#;
    install(&lab, "/etc/slurm/job_submit.lua", filter);
    configure_slurm(&lab, "JobSubmitPlugins=lua");
    let told = doctor_says(&lab, "--no-trial", "gpu-option");
    assert!(
        told.starts_with("fail") && told.contains("Set --gpu-option=gpus."),
        "{told}"
    );

    lab.configure(&["SLURM_INJECTOR_GPU_OPTION=gpus"]);
    assert!(doctor_says(&lab, "--no-trial", "gpu-option").starts_with("pass"));
    let single = both_ways(&lab, |name| pod(name).gpus(1).key("gpu-type", "a100"));
    let gang = ["a", "b"].map(|name| lab.create(&pod(name).gpus(2).key("gang", "g").key("gang-size", "2")));
    let seen = single
        .iter()
        .chain(&gang)
        .map(|pod| pod.await_start().split(',').count());
    assert_eq!(Vec::from_iter(seen), [1, 1, 2, 2]);
}
