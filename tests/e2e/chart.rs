//! The Helm chart, and the plain manifests that come from it.

use serde_json::{Value, json};
use slurm_injector_tests::*;

/// Not the usual one, so that a namespace left in a template shows.
pub const HOME: &str = "chart-home";
pub const DESTINATION: &str = "k8s@login.lab.example";

fn try_render(values: &Value) -> Result<String, String> {
    let command = format!("helm template x deploy/chart -n {HOME} --kube-version 1.34.0 --values -");
    with_input("head", &command, &values.to_string())
}

fn with_login(mut values: Value) -> Value {
    values["ssh"]["destination"] = DESTINATION.into();
    values
}

#[test]
fn the_plain_manifests_are_what_the_chart_renders() {
    run("deploy/generate.sh --check");
    let version = env!("CARGO_PKG_VERSION");
    let chart = run("helm show chart deploy/chart");
    assert!(
        ["version", "appVersion"]
            .iter()
            .all(|key| chart.lines().any(|line| line == format!("{key}: {version}")))
    );
}

#[test]
fn a_wrong_value_is_refused_by_its_name() {
    for (values, named) in [
        (json!({}), "ssh.destination=USER@HOST"),
        (json!({ "ssh": { "destination": "login" } }), "destination"),
        (with_login(json!({ "ssh": { "port": 70000 } })), "port"),
        (with_login(json!({ "replica": 3 })), "replica"),
        (
            with_login(json!({ "settings": { "slurm-bin": "/opt" } })),
            "settings.slurm-bin is no flag",
        ),
        (
            with_login(json!({ "settings": { "enroll": true } })),
            "use the value ssh.enroll",
        ),
        (
            with_login(json!({ "ssh": { "privateKey": "~/.ssh/id_rsa" } })),
            "--set-file",
        ),
        (
            with_login(json!({ "ssh": { "knownHosts": "host key" } })),
            "needs ssh.privateKey",
        ),
        (
            with_login(json!({ "accounts": { "physics": {} } })),
            "settings.accounting=true",
        ),
    ] {
        let refusal = try_render(&values).unwrap_err();
        assert!(refusal.contains(named), "{values}: {refusal}");
    }
}

#[test]
fn the_agent_and_the_rights_for_it_are_there_unless_it_is_turned_off() {
    let has = |values: Value| {
        let text = try_render(&with_login(values)).unwrap();
        ["kind: DaemonSet", "resources: [pods/proxy]"].map(|part| text.contains(part))
    };
    assert_eq!(has(json!({})), [true; 2]);
    assert_eq!(has(json!({ "agent": { "enabled": false } })), [false; 2]);
}

#[test]
fn the_options_that_need_other_software_render_what_it_reads() {
    let on = json!({ "enabled": true });
    let text = try_render(&json!({
        "ssh": { "destination": "k8s@a, b:2200,[::1]:23,fd00::24", "port": 2222 },
        "settings": { "metrics-path": "/m", "default-memory": 2_000_000, "target-namespaces": ["^a$", "^b$"] },
        "nodeSelector": { "role": "system" },
        "image": { "pullSecrets": ["pull"] },
        "tls": { "certManager": on },
        "networkPolicy": on,
        "monitoring": { "serviceMonitor": on, "prometheusRule": on, "dashboard": on },
    }));
    let objects: Vec<Value> = serde_saphyr::from_multiple(&text.unwrap()).unwrap();
    let find = |kind: &str, name: &str| {
        objects
            .iter()
            .find(|object| object["kind"] == kind && object["metadata"]["name"] == name)
            .unwrap()
    };
    for kind in ["Account", "PodRule", "Secret"] {
        assert!(objects.iter().all(|object| object["kind"] != kind));
    }
    assert!(
        objects
            .iter()
            .filter_map(|object| object["metadata"]["namespace"].as_str())
            .all(|name| name == HOME)
    );

    let pod = &find("Deployment", NAME)["spec"]["template"]["spec"];
    let values: Vec<_> = pod["containers"][0]["env"]
        .as_array()
        .unwrap()
        .iter()
        .map(|env| &env["value"])
        .collect();
    assert_eq!(values, ["2000000", "/m", "^a$,^b$", "true"]);
    for pod in [
        pod,
        &find("Job", &format!("{NAME}-uninstall"))["spec"]["template"]["spec"],
    ] {
        assert_eq!(
            [&pod["nodeSelector"]["role"], &pod["imagePullSecrets"][0]["name"]],
            ["system", "pull"]
        );
    }

    let serving = &find("Certificate", NAME)["spec"];
    assert_eq!(serving["dnsNames"], json!([format!("{NAME}.{HOME}.svc")]));
    assert_eq!(serving["secretName"], pod["volumes"][0]["secret"]["secretName"]);
    let issuer = |certificate: &Value| &find("Issuer", certificate["issuerRef"]["name"].as_str().unwrap())["spec"];
    let authority = &find("Certificate", &format!("{NAME}-authority"))["spec"];
    assert_eq!(issuer(serving)["ca"]["secretName"], authority["secretName"]);
    assert_eq!(issuer(authority)["selfSigned"], json!({}));

    let policy = &find("NetworkPolicy", NAME)["spec"];
    assert_eq!(
        policy["egress"][0]["ports"],
        json!([{ "port": 2222 }, { "port": 2200 }, { "port": 23 }])
    );
    assert_eq!(policy["ingress"][1], json!({ "ports": [{ "port": 8444 }] }));

    let (monitor, service) = (&find("ServiceMonitor", NAME)["spec"], find("Service", NAME));
    assert_eq!(monitor["selector"]["matchLabels"], service["metadata"]["labels"]);
    assert_eq!(monitor["endpoints"][0]["path"], "/m");
    let [monitor, agents] = ["PodMonitor", "DaemonSet"].map(|kind| &find(kind, &format!("{NAME}-agent"))["spec"]);
    assert_eq!(monitor["selector"], agents["selector"]);
    assert!(agents.to_string().contains("METRICS_NAMES"));
    let unasked = try_render(&with_login(json!({}))).unwrap();
    assert!(!unasked.contains("METRICS_NAMES"));
    assert_eq!(
        find("PrometheusRule", NAME)["spec"]["groups"][0]["rules"][0]["alert"],
        "SlurmInjectorDown"
    );
    let dashboard = find("ConfigMap", &format!("{NAME}-dashboard"))["data"][format!("{NAME}.json")].as_str();
    assert_eq!(serde_json::from_str::<Value>(dashboard.unwrap()).unwrap()["uid"], NAME);
}

/// Uninstalls the plain manifests as the manual says, and installs them again when the test ends.
pub fn clear_the_cluster(lab: &Lab) {
    lab.afterwards(|| {
        run(&format!(
            "helm uninstall x -n {HOME} --no-hooks --ignore-not-found; kubectl delete ns {HOME} --wait=false --ignore-not-found"
        ));
        run("kubectl apply --server-side --force-conflicts -f deploy/crds.yaml");
        let filled = format!("sed -e 's/<SSH Destination>/{DESTINATION}/' -e 's/<SSH Port>/22/' deploy/app.yaml");
        run(&format!("{filled} | kubectl apply -f - -f deploy/webhooks.yaml"));
        webhook::settle();
        let admitted = || request("POST", "/api/v1/namespaces/default/pods?dryRun=All", &pod("probe").json).text;
        until("pods are injected again", admitted, |pod| pod.contains("slurm-shim"));
        slurm_injector_tests::lab(&["install"]);
    });
    // The namespaces of earlier tests may still hold workloads.
    run(&format!(
        "kubectl -n {NAME} annotate deployment {NAME} {NAME}/uninstall=force"
    ));
    run("kubectl apply -f deploy/uninstall/job.yaml");
    run(&format!(
        "kubectl -n {NAME} wait --for condition=Complete job/{NAME}-uninstall --timeout 100s"
    ));
    run(
        "kubectl delete --ignore-not-found -f deploy/uninstall -f deploy/flux-operator-api -f deploy/agent.yaml -f deploy/webhooks.yaml -f deploy/app.yaml -f deploy/crds.yaml",
    );
}

/// Runs helm in a directory that holds the packaged chart and nothing of the repository.
fn helm(directory: &str, arguments: &str, values: &Value) {
    let command = format!("cd {directory}; helm {arguments} x {NAME}-*.tgz -n {HOME} --wait --timeout 100s --values -");
    with_input("head", &command, &values.to_string()).unwrap();
}

fn await_injection(lab: &Lab, shim_image: &str) {
    let image = || lab.dry_run(&pod("probe")).json()["spec"]["initContainers"][0]["image"].clone();
    until("pods get the shim", image, |image| image == shim_image);
}

/// What admission refused while `change` ran.
fn refusals_during(lab: &Lab, change: impl FnOnce() + Send) -> Vec<String> {
    std::thread::scope(|scope| {
        let changing = scope.spawn(in_this_lab(change));
        let mut refusals = Vec::new();
        while !changing.is_finished() {
            refusals.extend(Some(lab.dry_run(&pod("probe")).text).filter(|text| !text.contains("slurm-shim")));
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        refusals
    })
}

fn webhook_entries() -> Vec<Value> {
    let path = format!("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/{NAME}-webhook");
    get(&path)["webhooks"].as_array().cloned().unwrap_or_default()
}

fn sacctmgr(query: &str) -> String {
    run(&format!("sacctmgr --noheader --parsable2 show {query}"))
}

#[test]
fn the_packaged_chart_installs_upgrades_under_running_pods_and_uninstalls() {
    let lab = Lab::alone();
    clear_the_cluster(&lab);
    lab.afterwards(|| _ = try_run("sacctmgr -i delete user chart-user; sacctmgr -i delete account chart-team"));
    let away = run("mktemp -d");
    run(&format!("helm package deploy/chart --destination {away}"));

    let mut values = with_login(json!({
        "ssh": { "enroll": true },
        "agent": { "nodeSelector": { "kubernetes.io/hostname": agent::NODE } },
        "networkPolicy": { "enabled": true },
        "monitoring": { "dashboard": { "enabled": true } },
        "settings": { "target-namespaces": "^swept-", "accounting": true, "accounting-ssh-user": "k8sadmin" },
        "accounts": { "chart-team": { "limits": { "grpTRES": { "gres/gpu": "4" } } } },
        "users": { "chart-user": { "associations": [{ "account": "chart-team" }] } },
        "rules": { "chart-class": { "match": { "namespaces": [lab.namespace] }, "labels": { "class": "first" } } },
    }));
    let key = "--set-file ssh.privateKey=/lab/id_rsa --set-file ssh.knownHosts=/lab/known_hosts";
    helm(&away, &format!("install --create-namespace {key}"), &values);
    await_injection(&lab, &format!("{NAME}/shim:{}", env!("CARGO_PKG_VERSION")));
    lab.kubectl("apply -f deploy/sample-pod.yaml");
    let sample = lab.await_pods(1).remove(0);
    let job = sample.job();
    let told = sample.await_log("main", &format!("Slurm job {job} gave me GPU"));
    assert!(
        told.contains(&format!(
            "GPU {0}: /dev/nvidia{0}\n",
            sample.annotation("env.SLURM_JOB_GPUS")
        )),
        "{told}"
    );
    assert_eq!(sample.field("/metadata/labels/class"), "first");
    let association = || sacctmgr("association where user=chart-user format=account");
    until("Slurm has the user", association, |account| account == "chart-team");
    until("the agent's node is labelled", agent::is_labelled, |is| *is);
    let node = sample.node();
    let waiter = lab.create(&pod("waiter").gpus(4).on(&node));
    waiter.await_annotation("state", "PENDING");

    // An upgrade to other images disturbs neither admission, nor the pods, nor what the webhook has registered.
    for (host, image) in ["node1", "node2"]
        .into_iter()
        .flat_map(|host| [(host, "webhook"), (host, "shim"), (host, "agent")])
    {
        let source = format!("docker.io/{NAME}/{image}:{}", env!("CARGO_PKG_VERSION"));
        on(
            host,
            &format!("ctr --namespace k8s.io images tag --force {source} lab.local/site/{image}:next"),
        );
    }
    let registered = webhook_entries();
    assert!(
        registered
            .iter()
            .any(|entry| entry["name"].as_str().unwrap().starts_with("target-namespaces."))
    );
    values["image"] = json!({ "registry": "lab.local/site", "tag": "next" });
    values["settings"]["log-format"] = "json".into();
    values["guard"] = json!({ "enabled": true });
    values["accounts"]["chart-team"]["description"] = "upgraded".into();
    let replicas = || items(&format!("/api/v1/namespaces/{HOME}/pods?labelSelector=app={NAME}")).len();
    let refusals = refusals_during(&lab, || {
        helm(&away, &format!("upgrade {key}"), &values);
        until("the old replicas are gone", replicas, |count| *count == 2);
    });
    assert_eq!(refusals, [""; 0]);
    let entries = webhook_entries();
    assert!(registered.iter().all(|entry| entries.contains(entry)));
    let nodes = || json!(items("/api/v1/nodes")).to_string();
    let taint = format!(r#""key":"{NAME}/shared""#);
    until(
        "both nodes are guarded",
        || nodes().matches(&taint).count(),
        |count| *count == 2,
    );
    await_injection(&lab, "lab.local/site/shim:next");
    until(
        "Slurm has the change",
        || sacctmgr("account chart-team format=description"),
        |text| text == "upgraded",
    );
    let log = run(&format!("kubectl -n {HOME} logs --selector app={NAME} --tail -1"));
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines
            .iter()
            .any(|line| line["message"] == "Ready" && line["level"] == "INFO"),
        "{log}"
    );

    // With a given certificate, the shim that was made before still trusts the webhook.
    run(&format!("tests/e2e/data/certificate.sh {HOME} {away}"));
    values["tls"] = json!({ "secretName": "given" });
    helm(&away, &format!("upgrade {key}"), &values);
    let given = run(&format!("base64 -w 0 {away}/ca.crt"));
    let trust_it = |entries: &Vec<Value>| entries.iter().all(|entry| entry["clientConfig"]["caBundle"] == given);
    until("the caBundle is the given authority", webhook_entries, trust_it);
    await_injection(&lab, "lab.local/site/shim:next");
    assert!(sample.job() == job && sample.field("/status/phase") == "Running");
    lab.await_job(job, "RUNNING");
    sample.delete();
    waiter.await_start();

    for agent_or_replica in items(&format!("/api/v1/namespaces/{HOME}/pods")) {
        let name = agent_or_replica["metadata"]["name"].as_str().unwrap();
        let metrics = request(
            "GET",
            &format!("/api/v1/namespaces/{HOME}/pods/{name}:8081/proxy/metrics"),
            &Value::Null,
        );
        assert!(!metrics.text.contains(&lab.namespace), "{metrics:?}");
    }

    // A workload whose next pod would take the held GPUs stops the uninstall.
    let uninstall = format!("helm uninstall x -n {HOME} --wait --timeout 100s");
    lab.apply(&pod("train").gpus(1).on(&node).job(json!({})));
    lab.kubectl(&format!("create cronjob nightly --image busybox:1 --schedule '0 0 29 2 *' && kubectl -n {} label cronjob nightly {NAME}/injection=enabled", lab.namespace));
    let of_job = lab.await_pods(2).into_iter().find(|pod| pod.uid != waiter.uid).unwrap();
    let job_of_job = of_job.job();
    let refusal = try_run(&uninstall).unwrap_err();
    let namespace = &lab.namespace;
    for part in [
        format!(" Job {namespace}/train"),
        format!("CronJob {namespace}/nightly"),
        "uninstall=force".into(),
    ] {
        assert!(refusal.contains(&part), "{refusal}");
    }
    assert!(of_job.job() == job_of_job && nodes().matches(&taint).count() == 2);
    await_injection(&lab, "lab.local/site/shim:next");
    lab.kubectl("delete job/train cronjob/nightly --cascade=foreground");

    // The running pod outlasts the uninstall. The waiting ones, which could never start, go with their jobs.
    let queued = [pod("queued"), pod("gated").by_slurm()].map(|spec| lab.create(&spec.gpus(1).on(&node)));
    queued
        .iter()
        .for_each(|pod| _ = pod.await_annotation("state", "PENDING"));
    run(&uninstall);
    assert!(!nodes().contains(&taint) && !nodes().contains(&format!(r#""{NAME}/guard-taint""#)));
    for node in ["node1", "node2"] {
        assert!(
            !get(&format!("/api/v1/nodes/{node}"))["metadata"]["labels"]
                .to_string()
                .contains(NAME)
        );
    }
    queued.iter().for_each(Pod::await_deleted);
    let left = || lab.jobs().iter().map(|job| job.id).collect::<Vec<_>>();
    until("only the running pod has a job", left, |jobs| *jobs == [waiter.job()]);
    assert!(waiter.app_runs());
    waiter.delete();
    waiter.await_deleted();
    lab.await_no_jobs();
    let kinds = "clusterroles,clusterrolebindings,mutatingwebhookconfigurations,validatingadmissionpolicies";
    let rest = run(&format!("kubectl get {kinds},accounts,users,podrules -A -o name"));
    assert!(!rest.contains(NAME), "{rest}");
    assert_eq!(association(), "chart-team");
    let of_agent = || run(&format!("kubectl -n {HOME} get pods,configmaps,roles -o name"));
    until("nothing of the agent is left", of_agent, |rest| !rest.contains("agent"));
    until(
        "pods are plain again",
        || lab.dry_run(&pod("probe")),
        |got| got.is_ok() && !got.text.contains("slurm-shim"),
    );
}
