//! The chart with no value but the login and the images. One installation serves all that follows, in turn.

mod other_pods;
mod results;
mod which_gpu;

use slurm_injector_tests::*;

use crate::chart::{DESTINATION, clear_the_cluster};
use crate::support::node_label;

/// The first block of shell that installs the chart.
fn recipe(page: &str) -> String {
    let text = std::fs::read_to_string(repository().join(page)).unwrap();
    let mut blocks = text.split("```").filter_map(|block| block.strip_prefix("sh\n"));
    blocks.find(|block| block.contains("helm ")).unwrap().to_owned()
}

/// On both nodes, of which one has no NRI.
fn await_agents(label: &str) {
    let labels = || ["node1", "node2"].map(|node| node_label(node, "slurm-agent"));
    until("the nodes' labels follow the agents", labels, |labels| {
        *labels == [label; 2]
    });
}

fn do_without_the_agent(_: &Lab) {
    run(&format!(
        "helm upgrade {NAME} deploy/chart -n {NAME} --reset-then-reuse-values --wait --set agent.enabled=false"
    ));
    await_agents("");
}

/// With the lab's registry, login and key. `lab install` has made the images and the plugin.
#[test]
fn the_one_recipe_of_the_readme_and_the_manual_works_as_typed_and_is_safe() {
    let steps = recipe("README.md");
    assert_eq!(steps, recipe("docs/install.md"));
    let steps = steps
        .replace("registry.example/slurm-injector", NAME)
        .replace("k8s@login.example", DESTINATION)
        .replace("./id_ed25519", "/lab/id_rsa");
    let is_a_build = |line: &&str| line.starts_with("make images ") || line.starts_with("cargo install ");
    let steps: Vec<_> = steps.lines().filter(|line| !is_a_build(line)).collect();

    let lab = Lab::alone();
    clear_the_cluster(&lab);
    let (keys, of_the_lab) = (
        "/home/k8s/.ssh/authorized_keys",
        format!("-n {NAME} secret/{NAME}-ssh-id-rsa configmap/{NAME}-settings"),
    );
    run(&format!(
        "kubectl get {of_the_lab} -o json | jq 'del(.items[].metadata.resourceVersion)' >/tmp/settings && cp -p {keys} /tmp/keys"
    ));
    lab.afterwards(move || {
        run(&format!(
            "set -e; kubectl delete pod sample-pod --ignore-not-found
             helm uninstall {NAME} -n {NAME} --no-hooks --ignore-not-found --wait
             kubectl apply -f /tmp/settings; cp -p /tmp/keys {keys}"
        ));
    });
    until("the old webhook is gone", webhook::pods, Vec::is_empty);
    run(&format!(
        "kubectl delete {of_the_lab} && sed -i /^cert-authority/d {keys}"
    ));

    let output = run(&format!("set -e\n{}", steps.join("\n")));
    assert!(output.contains("ok    trial-pod"), "{output}");
    let log = || try_run("kubectl logs sample-pod -c main").unwrap_or_default();
    until("the sample has its GPU", log, |log| log.contains("gave me GPU"));
    run("kubectl delete pod sample-pod");
    await_agents("true");

    let steps: [fn(&Lab); _] = [
        other_pods::stay_off_slurms_gpus_by_every_road,
        other_pods::outlive_their_nodes_return_to_slurm_and_doctor_names_them,
        other_pods::a_labelled_pod_may_claim_any_device_but_a_gpu,
        which_gpu::is_the_file_that_slurm_granted,
        results::a_cancelled_job_fails_though_the_webhook_is_down,
        do_without_the_agent,
        results::a_cancelled_job_fails_though_the_webhook_is_down,
    ];
    for step in steps {
        step(&lab);
        lab.kubectl("delete jobs,pods --all --grace-period 1");
        lab.await_no_jobs();
    }
}
