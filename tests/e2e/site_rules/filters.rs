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
