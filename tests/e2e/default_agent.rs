//! The agent is on by default, so no cluster's install may hang on it, and no pod may be the worse for it.

use serde_json::json;
use slurm_injector_tests::*;

use crate::chart::{DESTINATION, HOME, clear_the_cluster};
use crate::support::doctor_says;

/// Installs or upgrades the chart with the agent on one node, and waits for it.
fn helm(values: &str) {
    run(&format!(
        "helm upgrade --install x deploy/chart -n {HOME} --create-namespace --wait --timeout 100s \
            --set ssh.destination={DESTINATION} --set-file ssh.privateKey=/lab/id_rsa \
            --set 'agent.nodeSelector.kubernetes\\.io/hostname={}' {values}",
        agent::NODE
    ));
}

fn make_room_for_the_chart(lab: &Lab) {
    clear_the_cluster(lab);
    run(&format!("kubectl delete namespace {HOME} --ignore-not-found"));
}

fn doctor(lab: &Lab, check: &str) -> String {
    doctor_says(lab, &format!("--no-trial --injector-namespace {HOME}"), check)
}

fn assert_doctors_one_command_brings_the_agent(lab: &Lab) {
    let path = format!("/apis/apps/v1/namespaces/{HOME}/daemonsets/{NAME}-agent");
    let blocked = || crate::support::node_label(agent::NODE, "slurm-agent-blocked");
    until("the node is marked", blocked, |why| why == "refused");
    until(
        "no pod is wanted",
        || get(&path),
        |set| set["status"]["desiredNumberScheduled"] == 0,
    );
    let told = doctor(lab, "agent");
    assert!(
        told.starts_with("warn") && told.contains("forbids privileged pods"),
        "{told}"
    );
    run(told.rsplit('"').nth(1).unwrap());
    until("the agent has come", agent::is_labelled, |is| *is);
    assert!(doctor(lab, "agent").starts_with("pass"));
}

#[test]
fn the_chart_installs_where_privileged_pods_are_forbidden_and_one_command_brings_the_agent() {
    let lab = Lab::alone();
    make_room_for_the_chart(&lab);
    lab.afterwards(|| {
        run("rm /lab/apiserver.flags");
        restart(&["apiserver"]);
    });
    let defaults = json!({
        "apiVersion": "pod-security.admission.config.k8s.io/v1", "kind": "PodSecurityConfiguration",
        "defaults": { "enforce": "restricted" },
    });
    let plugins = json!({
        "apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration",
        "plugins": [{ "name": "PodSecurity", "configuration": defaults }],
    });
    let configure =
        "cat >/lab/plugins.json; echo --admission-control-config-file=/lab/plugins.json >/lab/apiserver.flags";
    with_input("head", configure, &plugins.to_string()).unwrap();
    restart(&["apiserver"]);
    helm("");
    assert_doctors_one_command_brings_the_agent(&lab);

    // The namespace's own label, and a rollout that meets it.
    run(&format!(
        "kubectl label --overwrite namespace {HOME} pod-security.kubernetes.io/enforce=baseline"
    ));
    helm("--set agent.reserveJobCores=true");
    assert_doctors_one_command_brings_the_agent(&lab);
}

#[test]
fn an_agent_that_can_hold_no_pod_is_ready_and_its_node_counts_as_one_without() {
    let lab = Lab::alone();
    make_room_for_the_chart(&lab);
    helm("--set agent.kubeletDir=/var/lib/kubelet/elsewhere");
    let told = || doctor(&lab, "agent");
    let told = until("doctor says why", told, |told| told.contains("holds no pod"));
    assert!(told.starts_with("warn") && told.contains("kubeletDir"), "{told}");
    run(&format!(
        "kubectl -n {HOME} rollout status daemonset/{NAME}-agent --timeout 60s"
    ));
    until("the node has no label", agent::is_labelled, |is| !is);
    throughout(3, "it gets none", || !agent::is_labelled());

    helm("");
    until("the node has the label", agent::is_labelled, |is| *is);
    helm("--set agent.enabled=false");
    until("the label has gone with the agent", agent::is_labelled, |is| !is);
    assert!(doctor(&lab, "agent").contains("no node runs the agent"));
}

#[test]
fn a_pod_can_use_its_limit_where_the_site_constrains_memory() {
    let lab = Lab::alone();
    lab.afterwards(|| {
        eventually("the queue is empty", || try_lab(&["constrain", "off"]));
        webhook::replace();
    });
    lab.afterwards(|| drop(run("scancel --user k8s")));
    slurm_injector_tests::lab(&["constrain", "on"]);
    // A replica reads Slurm's configuration only every two minutes.
    webhook::replace();
    let told = lab.apply(&pod("unsized").on(agent::NODE).deployment(0));
    assert!(told.contains("is held to 64 MiB"), "{told}");

    let resources = json!({ "requests": { "memory": "100Mi" }, "limits": { "memory": "1Gi" } });
    let hog = pod("hog").script("head -c 300m /dev/zero | tail -c 300m >/dev/null");
    let hog = lab.create(&hog.container(json!({ "resources": resources })).on(agent::NODE));
    hog.await_annotation("granted", "1024 MiB");
    hog.await_phase("Succeeded");
}
