//! What needs the whole lab: the guard, the rule of the environment, and a great many rules.

use super::*;

const TAINT: &str = "k8s-slurm-injector/shared";
const ENVIRONMENT: &str = "MATCH_LABEL_KEY=component MATCH_LABEL_VALUE=nvidia-gpu \
    TOLERATION_KEY=dedicated TOLERATION_OPERATOR=Equal TOLERATION_VALUE=gpu TOLERATION_EFFECT=NoSchedule";

/// Runs two DaemonSets in a new namespace. Returns the pod of `cni`, which tolerates every taint; `monitor` does not.
/// The guard would stop its two Deployments too.
fn network_plugin(lab: &Lab, namespace: &str) -> PodSpec {
    let delete = format!("kubectl delete namespace {namespace}");
    lab.afterwards(move || drop(run(&delete)));
    run(&format!("kubectl create namespace {namespace}"));
    let plugin = plain("cni").spec(json!({ "tolerations": [{ "operator": "Exists" }] }));
    let privileged = pod("privileged").container(json!({ "securityContext": { "privileged": true } }));
    for idle in [privileged, plain("dns")] {
        accepted(request(
            "POST",
            &format!("/apis/apps/v1/namespaces/{namespace}/deployments"),
            &idle.deployment(0),
        ));
    }
    for pod in [&plugin, &plain("monitor")] {
        let mut set = pod.deployment(1);
        set["kind"] = "DaemonSet".into();
        accepted(request(
            "POST",
            &format!("/apis/apps/v1/namespaces/{namespace}/daemonsets"),
            &set,
        ));
    }
    let bound = format!("/api/v1/namespaces/{namespace}/pods?fieldSelector=spec.nodeName!=");
    until("both are on both nodes", || items(&bound).len(), |pods| *pods == 4);
    plugin
}

fn await_guarded(nodes: &[&str]) {
    let guarded = || {
        let has_taint = |node: &&Value| node["spec"]["taints"].to_string().contains(TAINT);
        let name = |node: &Value| node["metadata"]["name"].as_str().unwrap().to_owned();
        Vec::from_iter(items("/api/v1/nodes").iter().filter(has_taint).map(name))
    };
    until("the taint is on those nodes alone", guarded, |found| found == nodes);
}

#[test]
fn with_the_guard_only_pods_under_slurm_reach_the_shared_nodes() {
    let lab = Lab::alone();
    let deployment = format!("/apis/apps/v1/namespaces/{NAME}/deployments/{NAME}");
    let before = get(&deployment)["spec"]["template"]["spec"].take();
    let restore = json!([{ "op": "replace", "path": "/spec/template/spec", "value": before }]);
    lab.afterwards(move || {
        webhook::change(&format!("patch deployment {NAME} --type json --patch '{restore}'"));
        await_guarded(&[]);
        assert!(run("kubectl taint node node2 site-").contains("untainted"));
    });
    let network = format!("{}-network", lab.namespace);
    let plugin = network_plugin(&lab, &network);
    let guard_check = || run("kubectl slurm doctor --no-trial | sed -n '/^[A-Za-z]* *guard /,/trial-pod/p'");
    let listed = format!("DaemonSet {network}/cni: its pods");
    for told in [try_run("deploy/examples/guard-nodes.sh").unwrap_err(), guard_check()] {
        assert!(
            [
                &listed,
                "/monitor: its new pods",
                "/dns: its new pods",
                "refused for privileged"
            ]
            .iter()
            .all(|part| told.contains(part)),
            "{told}"
        );
    }
    assert_eq!(get(&deployment)["spec"]["template"]["spec"], before);
    run(&format!(
        "kubectl -n {network} delete daemonset/monitor deployment/dns deployment/privileged"
    ));
    // One node has the taint by hand, and one pod is admitted without the toleration.
    run(&format!(
        "kubectl taint node node1 {TAINT}:NoSchedule && kubectl taint node node2 site:PreferNoSchedule"
    ));
    let early = lab.create(&pod("early").on("node1"));
    run(&format!(
        "kubectl -n {NAME} set env deployment/{NAME} {ENVIRONMENT} && deploy/examples/guard-nodes.sh {network}"
    ));
    webhook::settle();
    await_guarded(&["node1", "node2"]);
    early.await_start();
    assert!(guard_check().starts_with("ok "));

    // A node leaves Slurm, and joins.
    let slurm_name = "kubectl annotate node node2 k8s-slurm-injector/slurm-node-name";
    lab.afterwards(move || drop(run(&format!("{slurm_name}-"))));
    run(&format!("{slurm_name}=elsewhere"));
    await_guarded(&["node1"]);
    run(&format!("{slurm_name}-"));
    await_guarded(&["node1", "node2"]);
    accepted(request(
        "POST",
        &format!("/api/v1/namespaces/{network}/pods?dryRun=All"),
        &plugin.json,
    ));

    let tolerating = |toleration: Value| plain("probe").spec(json!({ "tolerations": [toleration] }));
    let bound = plain("probe").spec(json!({ "nodeName": "node2" }));
    settle(
        "the node is guarded",
        || lab.dry_run(&bound),
        |reply| reply.text.contains("names the node node2"),
    );
    for (pod, why) in [
        (plain("probe").gpus(1), "asks for 1 GPU"),
        (plain("probe").gpus(1).key("injection", "disabled"), "asks for 1 GPU"),
        (plain("probe").on("node1"), "names the node node1"),
        (
            tolerating(json!({ "key": TAINT, "operator": "Exists" })),
            "tolerates the taint",
        ),
        (tolerating(json!({ "operator": "Exists" })), "tolerates the taint"),
    ] {
        assert_refused(lab.dry_run(&pod), &[why, "injection: enabled"]);
        let deployments = format!("{}?dryRun=All", lab.path("apis/apps/v1", "deployments"));
        assert_refused(request("POST", &deployments, &pod.deployment(1)), &[why]);
        accepted(request(
            "POST",
            "/api/v1/namespaces/kube-public/pods?dryRun=All",
            &pod.json,
        ));
    }
    assert!(!calls_us(&lab, ADMIN, &plain("probe")));

    let (outsider, insider) = (lab.create(&plain("outsider")), lab.create(&pod("insider").gpus(1)));
    assert_eq!(insider.await_start(), "0");
    let by_annotation = json!({ "metadata": { "annotations": { "nvidia.cdi.k8s.io/pod": "nvidia.com/gpu=all" } } });
    assert_refused(
        request("PATCH", &insider.path, &by_annotation),
        &["a GPU that Slurm did not grant"],
    );
    assert_eq!(
        lab.kubectl("exec insider -c main -- sh -c 'echo $DOCKER_RESOURCE_GPU'"),
        "0"
    );
    until(
        "the taint holds the other off",
        || outsider.field("/status/conditions/0/message"),
        |why| why.contains("taint"),
    );
    let mut tolerations = outsider.get()["spec"]["tolerations"].take();
    tolerations
        .as_array_mut()
        .unwrap()
        .push(json!({ "operator": "Exists" }));
    assert_refused(
        request(
            "PATCH",
            &outsider.path,
            &json!({ "spec": { "tolerations": tolerations } }),
        ),
        &[TAINT],
    );

    // The same restart serves to try the rule of the environment.
    let gpu = labelled(json!({ "component": "nvidia-gpu" }));
    assert_eq!(tolerations_of(&accepted(lab.dry_run(&gpu)), "dedicated"), [dedicated()]);
    let mut by_own_label = plain("own").deployment(0);
    by_own_label["metadata"]["labels"] = json!({ "component": "nvidia-gpu" });
    for deployment in [gpu.deployment(0), by_own_label] {
        let made = accepted(request("POST", &lab.path("apis/apps/v1", "deployments"), &deployment));
        assert_eq!(made["spec"]["template"]["spec"]["tolerations"], json!([dedicated()]));
    }
    lab.kubectl("delete pods --all --wait=false");
}

#[test]
fn rules_too_many_to_spell_out_still_reach_their_pods_and_no_others() {
    let lab = Lab::alone();
    let name = lab.namespace.as_str();
    for number in 0..60 {
        let labels = json!({ "matchLabels": { "course": format!("c{number}") } });
        add_rule(
            &lab,
            &format!("by-pod-{number}"),
            json!({ "match": { "podSelector": labels } }),
        );
        add_rule(
            &lab,
            &format!("by-namespace-{number}"),
            json!({ "match": { "namespaceSelector": labels } }),
        );
    }
    add_rule(
        &lab,
        "by-user",
        json!({ "match": { "users": ["admin"], "namespaces": ["elsewhere"] } }),
    );
    await_rules(&lab, ADMIN, &labelled(json!({ "course": "c59" })), "by-pod-59");
    assert!(!calls_us(&lab, ADMIN, &labelled(json!({ "course": "c60" }))));
    lab.kubectl(&format!("label namespace {name} course=c59"));
    await_rules(&lab, ADMIN, &plain("probe"), "by-namespace-59");
}
