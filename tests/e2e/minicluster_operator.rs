//! MiniClusters as they are written for the Flux Operator.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Mutex;

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::clusters::*;

const CRD: &str = "crd/miniclusters.flux-framework.org";

fn flux_images() {
    static BUILT_IN: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let mut built_in = BUILT_IN.lock().unwrap();
    if built_in.insert(state_dir()) {
        for kind in ["flux", "view"] {
            build_image(&[kind, &std::env::var("FLUX_PREFIX").unwrap()]);
        }
    }
}

/// With Flux in the container's own image.
fn with_own_flux(size: u32, flux: Value, container: Value) -> Value {
    let mut spec = json!({ "size": size, "flux": flux, "containers": [container] });
    spec["flux"]["container"] = json!({ "disable": true });
    spec["containers"][0]["image"] = "lab.local/flux:1".into();
    spec
}

#[test]
fn the_pods_names_labels_services_and_conditions_are_the_operators() {
    let lab = Lab::shared();
    let wait = "trap exit TERM; sleep 600 & wait";
    // The image has no Flux, so the cluster fails once this hook lets it go on.
    let main = busybox(json!({ "runFlux": true, "commands": { "pre": "until [ -e /tmp/go ]; do sleep 0.2; done" } }));
    let sidecar = busybox(json!({ "name": "web", "noWrapEntrypoint": true, "command": "httpd -f", "ports": [80] }));
    let spec = json!({
        "size": 3, "cleanup": true, "containers": [main, sidecar], "services": [busybox(json!({ "name": "db", "command": wait }))],
        "flux": { "container": { "disable": true }, "minimalService": true },
    });
    let cluster = Cluster::operators(&lab, "flux", spec);
    let status = cluster.await_phase("Starting");
    assert_eq!(
        (true_conditions(&status), &status["selector"]),
        (vec!["JobWaitingForResources"], &json!("hpa-selector=flux"))
    );
    let names = |selector: &str| lab.kubectl(&format!("get pods -l {selector} -o name"));
    assert_eq!(names("hpa-selector=flux").lines().count(), 3);
    assert!(names("job-index=0").starts_with("pod/flux-0-"));
    assert_eq!(names("'job-name=flux,!hpa-selector'"), "pod/flux-services");
    assert_eq!(lab.kubectl("get services -o name"), "service/flux\nservice/web");
    let look_up = |host: &str| {
        let name = format!("{host}.flux.{}.svc.cluster.local", lab.namespace);
        lab.try_kubectl(&format!(
            "exec {} -c flux -- nslookup -type=a {name}",
            cluster.pod(2).name
        ))
    };
    for host in ["flux-0", "flux-services"] {
        eventually("it has a name", || look_up(host));
    }
    assert!(look_up("flux-1").is_err());

    let ours = post(&lab, "flux", json!({ "containers": [busybox(json!({}))] }), "");
    assert!(ours.refusal().contains("of flux-framework.org is named flux too"));
    for rank in 0..3 {
        eventually("the hook runs", || {
            lab.try_kubectl(&format!("exec {} -- touch /tmp/go", cluster.pod(rank).name))
        });
    }
    lab.kubectl("wait --for delete minicluster/flux --timeout 90s");
    lab.await_no_jobs();
}

#[test]
fn empty_values_are_no_values_and_what_cannot_work_is_refused_at_apply() {
    let lab = Lab::shared();
    let try_it = |spec: Value| post_to(&lab, OPERATORS, "flux", spec, "?dryRun=All");
    let unset = json!({ "name": "", "command": "true", "workingDir": "", "logs": "" });
    let reply = try_it(
        json!({ "maxSize": 0, "network": { "headlessName": "" }, "flux": { "container": {} }, "containers": [unset] }),
    );
    assert_eq!((reply.status, reply.warnings.as_str()), (201, ""), "{reply:?}");
    assert_eq!(reply.json()["spec"]["flux"]["container"]["mountPath"], "/mnt/flux");
    assert!(
        try_it(json!({ "interactive": true, "containers": [unset] }))
            .warnings
            .contains("the command is not run")
    );
    let always = json!({ "pod": { "restartPolicy": "Always" }, "containers": [unset] });
    assert!(try_it(always).refusal().contains("pod.restartPolicy"));
}

#[test]
fn the_real_operators_crd_is_left_alone() {
    let lab = Lab::alone();
    lab.afterwards(|| {
        run(&format!("kubectl delete {CRD}"));
        let is_hooked = "kubectl get mutatingwebhookconfigurations -o yaml | grep -q flux-framework.org";
        eventually("ours is back", || {
            try_run(&format!("kubectl get miniclusters.flux-framework.org && {is_hooked}"))
        });
    });
    run(&format!(
        "kubectl annotate {CRD} controller-gen.kubebuilder.io/version=v0.19.0"
    ));
    let version = || run(&format!("kubectl get {CRD} -o jsonpath={{.metadata.resourceVersion}}"));
    let before = version();
    eventually("it says so", || {
        try_run("kubectl get events -n default | grep 'FluxOperatorInstalled.*do not take it over'")
    });
    let chart = "helm template x deploy/chart --dry-run=server --set ssh.destination=a@b,fluxOperatorApi=true";
    assert!(try_run(chart).unwrap_err().contains("do not take it over"));
    let spec = json!({ "pod": { "restartPolicy": "Always" }, "containers": [{}] });
    until(
        "we no longer review its objects",
        || post_to(&lab, OPERATORS, "theirs", spec.clone(), ""),
        Reply::is_ok,
    );
    let path = format!("{}/theirs", lab.path(OPERATORS, "miniclusters"));
    throughout(2, "nothing touches it", || {
        get(&path)["status"].is_null() && version() == before
    });
}

#[test]
#[cfg_attr(not(has_flux), ignore = "set FLUX_PREFIX to where flux-core is installed")]
fn a_lone_containers_command_runs_once_under_flux_from_its_own_image_or_a_view() {
    let lab = Lab::shared();
    flux_images();
    let command = json!({ "command": "echo ran in $(flux getattr size) as $FLUX_TASK_RANK" });
    let own = Cluster::operators(&lab, "own", with_own_flux(2, json!({ "disableSocket": true }), command));
    let flux =
        json!({ "container": { "image": "lab.local/flux-view:1" }, "environment": { "GREETING": "hello $viewbase" } });
    let main = json!({ "image": "lab.local/no-flux:1", "command": "echo task on $(hostname)", "runFlux": true });
    let sidecar = json!({ "image": "lab.local/no-flux:1", "name": "side", "command": "flux proxy $fluxsocket flux getattr size" });
    let viewed = Cluster::operators(
        &lab,
        "viewed",
        json!({ "size": 2, "tasks": 2, "flux": flux, "containers": [main] }),
    );
    let spec = json!({ "size": 2, "interactive": true, "flux": flux, "containers": [main, sidecar] });
    let desk = Cluster::operators(&lab, "desk", spec);

    let status = own.await_phase("Succeeded");
    assert_eq!(
        true_conditions(&status),
        ["Finished", "JobMiniClusterReady", "JobFinished"]
    );
    assert_eq!(
        (own.log(0) + &own.log(1)).matches("ran in 2 as 0").count(),
        1,
        "{}",
        own.log(0)
    );
    viewed.await_phase("Succeeded");
    for line in ["task on viewed-0", "task on viewed-1"] {
        assert_lines(&viewed.log(0), &[line]);
    }

    desk.await_phase("Running");
    desk.pod(0).await_log("side", "2");
    let as_the_sdk =
        ". /mnt/flux/flux-view.sh && echo $GREETING && flux proxy $fluxsocket flux run -N2 hostname | sort";
    assert_eq!(desk.exec(as_the_sdk), "hello /mnt/flux\ndesk-0\ndesk-1");
    for size in [1, 2] {
        desk.scale(size).unwrap();
        desk.await_status("has that size", |status| status["size"] == size);
    }
    assert_eq!(
        desk.exec(&as_the_sdk.replace("run", "run -t 1m")),
        "hello /mnt/flux\ndesk-0\ndesk-1"
    );
}

#[test]
#[cfg_attr(not(has_flux), ignore = "set FLUX_PREFIX to where flux-core is installed")]
fn a_quiet_batch_a_configuration_of_the_users_and_a_deeper_tree_run_under_flux() {
    let lab = Lab::shared();
    flux_images();
    let config = r#"
        resource = { path = "/mnt/flux/config/etc/flux/system/R", noverify = true }
        [bootstrap]
        curve_cert = "/mnt/flux/config/curve/curve.cert"
        default_bind = "tcp://eth0:8050"
        default_connect = "tcp://%h:8050"
        hosts = [{ host = "custom-[0-1]" }]"#;
    let hosts = |size| json!({ "command": format!("flux run -N{size} hostname && flux overlay parentof {}", size - 1), "launcher": true });
    let custom = Cluster::operators(
        &lab,
        "custom",
        with_own_flux(2, json!({ "brokerConfig": config }), hosts(2)),
    );
    let chain = Cluster::operators(
        &lab,
        "chain",
        with_own_flux(3, json!({ "topology": "kary:1" }), hosts(3)),
    );
    let lines =
        json!({ "batch": true, "command": "echo one\necho two", "commands": { "post": "cat /tmp/fluxout/job-*.out" } });
    let mut quiet = with_own_flux(1, json!({}), lines);
    quiet["logging"] = json!({ "quiet": true });
    let batch = Cluster::operators(&lab, "batch", quiet);
    batch.await_phase("Succeeded");
    assert_eq!(batch.log(0), "one\ntwo\n");
    for (cluster, lines) in [(custom, ["custom-1", "0"]), (chain, ["chain-2", "1"])] {
        cluster.await_phase("Succeeded");
        assert_lines(&cluster.log(0), &lines);
    }
}

#[test]
#[cfg_attr(not(has_flux), ignore = "set FLUX_PREFIX to where flux-core is installed")]
fn a_flux_follower_that_comes_late_joins_and_one_that_loses_its_job_leaves_the_lead_running() {
    let lab = Lab::shared();
    flux_images();
    let clusters = json!([{ "name": "far", "size": 1 }]);
    let lead = Cluster::operators(
        &lab,
        "lead",
        with_own_flux(1, json!({ "bursting": { "clusters": clusters } }), json!({})),
    );
    lead.await_phase("Running");
    let job = lead.exec("flux submit -N2 hostname");

    let address = format!("lead-0.lead.{}.svc.cluster.local", lab.namespace);
    let bursting = json!({ "leadBroker": { "address": address, "name": "lead", "size": 1 }, "clusters": clusters });
    let flux = json!({ "bursting": bursting, "curveCert": lead.exec("cat /mnt/flux/config/curve/curve.cert") + "\n" });
    let follow = || Cluster::operators(&lab, "far", with_own_flux(1, flux.clone(), json!({})));
    let far = follow();
    assert_eq!(
        lead.exec(&format!("timeout 90 flux job attach {job} </dev/null | sort")),
        "far-0\nlead-0"
    );
    assert_ne!(far.pod(0).job(), lead.pod(0).job());

    run(&format!("scancel {}", far.pod(0).job()));
    far.await_phase("Failed");
    assert_eq!(lead.exec("flux run -N1 hostname"), "lead-0");
    lab.kubectl("delete minicluster/far --cascade=foreground");
    let far = follow();
    assert_eq!(lead.exec("timeout 90 flux run -N2 hostname | sort"), "far-0\nlead-0");
    lead.exec("flux shutdown --background");
    lead.await_phase("Succeeded");
    far.await_phase("Succeeded");
    lab.await_no_jobs();
}
