//! A class of students: who they are, what they may run, and whom Slurm bills.

use super::*;

const NOTEBOOKS: &[&str] = &["system:serviceaccount:opendatahub:notebook-controller-service-account"];

/// The example's class, under the name of the test's namespace.
fn open_class(lab: &Lab) {
    open_to_all(lab);
    for name in ["podrule-class.yaml", "podrule-policy.yaml"] {
        let manifest = example(name).replace("registry.example/cs101/", "lab.local/");
        install(
            lab,
            manifest
                .replace("cs101", &lab.namespace)
                .replace("[notebooks]", &format!("[{}]", lab.namespace)),
        );
    }
    await_rules(lab, &["alice", &lab.namespace], &plain("probe"), &lab.namespace);
}

#[test]
fn a_students_pod_is_labelled_limited_and_billed_to_the_class() {
    let lab = Lab::shared();
    let class = lab.namespace.as_str();
    let (alice, bob, pods) = (&["alice", class], &["bob"], lab.path("api/v1", "pods"));
    run(&format!(
        "sacctmgr -i add account {class} && sacctmgr -i add user k8s Account={class}"
    ));
    open_class(&lab);

    let with_port = plain("probe").container(json!({ "ports": [{ "containerPort": 80, "hostPort": 8080 }] }));
    until(
        "the policy sees the label",
        || try_as(&lab, alice, &with_port),
        |reply| reply.text.contains("host ports"),
    );
    accepted(try_as(&lab, bob, &with_port));
    let forged = try_as(&lab, bob, &labelled(json!({ "class": class })));
    assert!(
        forged.warnings.contains("the label class belongs to PodRule"),
        "{forged:?}"
    );
    assert!(accepted(forged)["metadata"]["labels"]["class"].is_null());

    let rule = format!("PodRule {class}");
    let foreign = plain("probe").container(json!({ "image": "busybox:1" }));
    assert_refused(
        try_as(&lab, alice, &foreign),
        &[&rule, "limits.images", "busybox:1", "the Small size."],
    );
    assert_refused(
        try_as(&lab, alice, &plain("probe").key("ngpus", "1")),
        &[&rule, "limits.maxGpus is 0", "1 GPU"],
    );

    eventually("Slurm knows the account", || {
        try_run(&format!("runuser -u k8s -- sbatch --test-only -A {class} --wrap true"))
    });
    let made = request_as(alice, "POST", &pods, &plain("work").key("account", "lab").json);
    assert!(made.warnings.contains(&format!("{rule} makes it")), "{made:?}");
    let work = &lab.await_pods(1)[0];
    work.await_start();
    assert_eq!(
        [
            lab.job_field(work.job(), "Account"),
            lab.job_field(work.job(), "TimeLimit")
        ],
        [class, "02:00:00"]
    );

    // The rule holds outside Slurm too, and whoever makes the change.
    let sized = |cpu: &str| json!({ "resources": { "requests": { "cpu": cpu }, "limits": { "cpu": cpu } } });
    let idle = plain("idle")
        .key("injection", "disabled")
        .on("nowhere")
        .container(sized("1"));
    accepted(request_as(alice, "POST", &pods, &idle.json));
    accepted(request_as(bob, "POST", &pods, &plain("other").on("nowhere").json));
    let patch = |path: &str, patch: Value| request("PATCH", &format!("{pods}/{path}"), &patch);
    for (path, value) in [
        ("idle", json!("x")),
        ("idle", Value::Null),
        ("idle/status", json!("x")),
        ("other", json!(class)),
    ] {
        assert_refused(
            patch(path, json!({ "metadata": { "labels": { "class": value } } })),
            &[&rule, "cannot change"],
        );
    }
    let unrecorded = json!({ "metadata": { "annotations": { "k8s-slurm-injector/rules": null } } });
    assert_refused(patch("idle", unrecorded), &["cannot change"]);
    accepted(patch("idle", json!({ "metadata": { "labels": { "colour": "red" } } })));
    let resize = |cpu: &str| {
        let patch = json!({ "spec": { "containers": [{ "name": "main", "resources": sized(cpu)["resources"] }] } });
        format!("patch pod idle --subresource resize --patch '{patch}'")
    };
    for (command, wrong) in [
        ("set image pod/idle main=busybox:1", "limits.images"),
        ("debug work --image busybox:1 --profile general", "limits.images"),
    ] {
        let refusal = lab.try_kubectl(command).unwrap_err();
        assert!(refusal.contains(wrong), "{command}: {refusal}");
    }
    if lab.has_kubernetes(33, "resizing a pod") {
        let refusal = lab.try_kubectl(&resize("3")).unwrap_err();
        assert!(refusal.contains("3 CPUs, and limits.maxCpu is 2"), "{refusal}");
    }
    lab.kubectl("set image pod/idle main=lab.local/busybox:1");
}

#[test]
fn a_workloads_pods_are_of_whoever_last_changed_its_template() {
    let lab = Lab::shared();
    let class = lab.namespace.as_str();
    let (alice, bob): (&[&str], &[&str]) = (&["alice", class], &["bob"]);
    open_class(&lab);
    // These pods are only looked at, so they go to no node.
    let idle = |name: &str| {
        plain(name)
            .on("nowhere")
            .merge(json!({ "metadata": { "labels": { "app": name } } }))
    };
    let of_kind = |kind: &str, pod: PodSpec| {
        let mut workload = pod.deployment(1);
        workload["kind"] = kind.into();
        workload
    };
    let create = |identity: &[&str], workload: Value| {
        let (group, kind) = (
            workload["apiVersion"].as_str().unwrap(),
            workload["kind"].as_str().unwrap(),
        );
        accepted(request_as(
            identity,
            "POST",
            &lab.path(&format!("apis/{group}"), &format!("{}s", kind.to_lowercase())),
            &workload,
        ))
    };
    let pods_of = |selector: &str| items(&format!("{}?labelSelector={selector}", lab.path("api/v1", "pods")));
    let is_in_class = |selector: &str| {
        let pods = until(
            &format!("a pod has {selector}"),
            || pods_of(selector),
            |pods| !pods.is_empty(),
        );
        pods[0]["metadata"]["labels"]["class"] == class
    };

    let web = create(alice, idle("web").deployment(1));
    create(alice, idle("job").job(json!({})));
    create(alice, of_kind("StatefulSet", idle("set")));
    let spec = json!({ "schedule": "* * * * *", "suspend": true, "jobTemplate": { "spec": idle("cron").job(json!({}))["spec"] } });
    create(
        alice,
        json!({ "apiVersion": "batch/v1", "kind": "CronJob", "metadata": { "name": "cron" }, "spec": spec }),
    );
    // With a run overdue, it makes a Job at once.
    let cron = format!("{}/cron", lab.path("apis/batch/v1", "cronjobs"));
    let overdue = run("date -u -d '-90 seconds' +%FT%TZ");
    accepted(request(
        "PATCH",
        &format!("{cron}/status"),
        &json!({ "status": { "lastScheduleTime": overdue } }),
    ));
    accepted(request_as(
        bob,
        "PATCH",
        &cron,
        &json!({ "spec": { "suspend": false } }),
    ));
    let spec = json!({ "containers": [{ "image": "lab.local/busybox:1", "command": "true", "launcher": true }], "pod": { "labels": { "app": "mini" } } });
    create(
        alice,
        json!({ "apiVersion": "k8s-slurm-injector.io/v1alpha1", "kind": "MiniCluster", "metadata": { "name": "mini" }, "spec": spec }),
    );
    let spec =
        json!({ "containers": [{ "image": "lab.local/busybox:1" }], "flux": { "container": { "disable": true } } });
    create(
        alice,
        json!({ "apiVersion": "flux-framework.org/v1alpha2", "kind": "MiniCluster", "metadata": { "name": "flux" }, "spec": spec }),
    );

    let notebook = |name: &str| {
        let user = json!({ "metadata": { "labels": { "opendatahub.io/user": "mary-2djo-40example-2eedu" } } });
        of_kind("StatefulSet", idle(name).merge(user))
    };
    create(NOTEBOOKS, notebook("mary"));
    create(bob, notebook("not-mary"));

    let stamp = &web["spec"]["template"]["metadata"]["annotations"][STAMP];
    let copy = |name: &str| idle(name).merge(json!({ "metadata": { "annotations": { STAMP: stamp } } }));
    create(bob, copy("web-copy").deployment(1));
    create(bob, of_kind("ReplicaSet", copy("web-replica")));
    accepted(request_as(
        bob,
        "POST",
        &lab.path("api/v1", "pods"),
        &copy("web-pod").json,
    ));

    for app in ["web", "job", "set", "cron", "mini", "flux-operator", "mary"] {
        assert!(is_in_class(&format!("app={app}")), "{app} is not in the class");
    }
    for app in ["not-mary", "web-copy", "web-replica", "web-pod"] {
        assert!(!is_in_class(&format!("app={app}")), "{app} is in the class");
    }

    let path = format!("{}/web", lab.path("apis/apps/v1", "deployments"));
    let mut scaled = idle("web").deployment(2);
    let replaced = accepted(request_as(bob, "PUT", &path, &scaled));
    assert_eq!(
        replaced["spec"]["template"], web["spec"]["template"],
        "scaling started a rollout"
    );
    scaled["spec"]["template"]["metadata"]["labels"]["version"] = "2".into();
    accepted(request_as(bob, "PUT", &path, &scaled));
    assert!(!is_in_class("version=2"));
    lab.kubectl("delete smc,miniclusters.flux-framework.org,cronjobs,jobs,deployments,replicasets,statefulsets --all --wait=false");
}

#[test]
fn members_follow_openshifts_groups() {
    let lab = Lab::shared();
    let name = lab.namespace.as_str();
    open_to_all(&lab);
    let label = json!({ "key": "opendatahub.io/user", "creators": NOTEBOOKS });
    add_rule(
        &lab,
        name,
        json!({ "match": { "namespaces": [name], "groups": [name], "userLabel": label } }),
    );
    await_rules(&lab, &["alice", name], &plain("probe"), name);

    let schema = json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
    let api = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": { "name": "groups.user.openshift.io" },
        "spec": {
            "group": "user.openshift.io", "scope": "Cluster", "names": { "kind": "Group", "plural": "groups" },
            "versions": [{ "name": "v1", "served": true, "storage": true, "schema": schema }],
        },
    });
    install(&lab, api.to_string());
    let groups = "/apis/user.openshift.io/v1/groups";
    let group = json!({
        "apiVersion": "user.openshift.io/v1", "kind": "Group", "metadata": { "name": name }, "users": ["Carol@example.edu"],
    });
    until("the API is served", || request("POST", groups, &group), Reply::is_ok);
    let notebook = labelled(json!({ "opendatahub.io/user": "carol-40example-2eedu" }));
    await_rules(&lab, &["Carol@example.edu"], &plain("probe"), name);
    await_rules(&lab, NOTEBOOKS, &notebook, name);

    accepted(request(
        "PATCH",
        &format!("{groups}/{name}"),
        &json!({ "users": ["dave"] }),
    ));
    await_rules(&lab, &["dave"], &plain("probe"), name);
    await_rules(&lab, NOTEBOOKS, &notebook, "");
    assert!(!calls_us(&lab, &["Carol@example.edu"], &plain("probe")));
}
