//! GPUs as CDI devices.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use super::await_finding;
use crate::support::*;

/// A runtime class of runc alone, which knows no variable. It lasts until the test ends.
fn plain_class(lab: &Lab) -> Value {
    let (classes, name) = ("/apis/node.k8s.io/v1/runtimeclasses", lab.namespace.clone());
    assert!(
        request(
            "POST",
            classes,
            &json!({ "metadata": { "name": name }, "handler": "plain" })
        )
        .is_ok()
    );
    lab.afterwards(move || drop(request("DELETE", &format!("{classes}/{name}"), &Value::Null)));
    json!({ "runtimeClassName": lab.namespace })
}

fn lister(name: &str) -> PodSpec {
    let script = "echo started $NVIDIA_VISIBLE_DEVICES /dev/nvidia*; trap exit TERM; sleep 600 & wait";
    pod(name).on(agent::NODE).script(script)
}

#[test]
fn each_container_gets_its_own_gpus_from_a_runtime_that_ignores_the_variable() {
    let lab = Lab::agent_node();
    lab.occupy(lab.node, 1);
    let mut spec = lister("three").gpus(2).spec(plain_class(&lab));
    for (name, other) in [("one", lister("").gpus(1)), ("none", lister(""))] {
        let container = other.container(json!({ "name": name })).json["spec"]["containers"][0].take();
        spec.json["spec"]["containers"].as_array_mut().unwrap().push(container);
    }
    let pod = lab.create(&spec);
    assert_eq!(
        ["main", "one", "none"].map(|name| pod.await_log(name, "started")),
        [
            "started 1,2 /dev/nvidia1 /dev/nvidia2\n",
            "started 3 /dev/nvidia3\n",
            "started void /dev/nvidia*\n"
        ]
    );
}

#[test]
fn a_command_that_is_missing_for_a_while_costs_a_container_no_cdi_device() {
    let lab = Lab::agent_node();
    let directory = format!("/lab/{}", lab.namespace);
    let late = json!({ "name": "late", "hostPath": { "path": directory, "type": "DirectoryOrCreate" } });
    let mut spec = lister("late")
        .gpus(1)
        .spec(plain_class(&lab))
        .spec(json!({ "restartPolicy": "OnFailure", "volumes": [late] }))
        .container(json!({ "volumeMounts": [{ "name": "late", "mountPath": "/late" }] }));
    spec.json["spec"]["containers"][0]["command"][0] = "/late/sh".into();
    let pod = lab.create(&spec);
    let status = || pod.get()["status"]["containerStatuses"][0].clone();
    until("it has failed twice", status, |status| {
        status["restartCount"].as_u64() > Some(0) && status["state"]["running"].is_null()
    });
    run(&format!("ln -s /bin/sh {directory}/sh"));
    assert!(pod.await_start().ends_with(char::is_numeric));
    let last = until("it runs", status, |status| status["state"]["running"].is_object());
    assert!(last["lastState"].to_string().contains("/late/sh"), "{last}");
}

#[test]
fn a_runtime_that_drops_cdi_devices_is_found_out_and_no_app_starts_without_its_gpus() {
    let lab = Lab::alone();
    let use_containerd = |change: &str, version: &str| {
        let before = agent::logs().matches(version).count();
        run(&format!("{change} /lab/node1/old-containerd"));
        restart(&["node1-containerd"]);
        eventually("the agent is connected", || {
            let logs = try_run(&format!("kubectl -n {NAME} logs daemonset/{NAME}-agent"))?;
            if logs.matches(version).count() > before {
                Ok(())
            } else {
                Err(logs)
            }
        });
        // One version does not take over the other's containers, and the webhook's may be among them.
        webhook::replace();
    };
    lab.afterwards(move || use_containerd("rm", "Connected to containerd 2."));
    use_containerd("touch", "Connected to containerd 1.7.");
    assert_eq!(
        lab.create(&lister("by-variable").gpus(1)).await_start(),
        "0 /dev/nvidia0"
    );
    let told = doctor_says(&lab, "--no-trial", "agent");
    assert!(
        told.starts_with("warn") && told.contains("drops the CDI devices") && told.contains("1.7.30"),
        "{told}"
    );

    let without = lab.create(&lister("without").gpus(1).spec(plain_class(&lab)));
    without.await_phase("Failed");
    let why = without.field("/status/containerStatuses/0/state/terminated/message");
    assert!(
        why.contains("gave no /dev/nvidia1") && !without.log("main").contains("started"),
        "{why}"
    );
}

#[test]
fn a_faulty_cdi_file_is_named_and_costs_no_pod_that_the_variable_can_serve() {
    let lab = Lab::alone();
    let files = "/run/cdi/nvidia.yaml /run/cdi/second.yaml /etc/cdi/old.yaml";
    let original = on(agent::NODE, "cat /run/cdi/nvidia.yaml");
    let write = move |changes: &[(&str, String)]| {
        on(agent::NODE, &format!("rm -f {files}"));
        for (file, text) in changes {
            with_input(agent::NODE, &format!("cat >{file}.new; mv {file}.new {file}"), text).unwrap();
        }
    };
    let sound = ("/run/cdi/nvidia.yaml", original.clone());
    let restored = sound.clone();
    lab.afterwards(move || {
        write(&[restored]);
        agent::restart();
    });
    let start = |spec: PodSpec| {
        let pod = lab.create(&spec.gpus(1));
        assert_eq!(pod.await_start(), "0 /dev/nvidia0");
        pod.delete();
        lab.await_no_jobs();
    };

    // /etc is the same on all of the lab's hosts, and node2 uses no CDI.
    write(&[
        sound.clone(),
        (
            "/etc/cdi/old.yaml",
            original.replace("path: /dev/nvidia", "path: /dev/old"),
        ),
    ]);
    start(lister("overridden").spec(plain_class(&lab)));

    write(&[sound.clone(), ("/run/cdi/second.yaml", original.clone())]);
    start(lister("twice"));
    await_finding(&lab, "/run/cdi/second.yaml both have");

    let library = "containerEdits: { mounts: [{ hostPath: /usr/lib/libcuda.so.1.2, containerPath: /lib/libcuda.so }] }";
    write(&[(sound.0, format!("{original}\n{library}"))]);
    start(lister("stale"));
    await_finding(&lab, "nvidia.yaml names /usr/lib/libcuda.so.1.2");

    write(&[(sound.0, original.replace("0.5.0", "99.0.0"))]);
    start(lister("too-new"));
    await_finding(&lab, "creates no container with /var/run/cdi/nvidia.yaml");
}

#[test]
fn a_pod_outside_slurm_gets_no_gpu_from_its_image_unless_it_is_an_exporter() {
    let lab = Lab::shared();
    let with = |name: &str, context: Value| {
        lister(name)
            .unlabelled()
            .container(json!({ "securityContext": context }))
    };
    let [plain, privileged, sys_admin] = [
        with("plain", json!({})),
        with("privileged", json!({ "privileged": true })),
        with("sys-admin", json!({ "capabilities": { "add": ["SYS_ADMIN"] } })),
    ]
    .map(|spec| lab.create(&spec));
    let exempt = Pod {
        path: format!("/api/v1/namespaces/kube-public/pods/{}", lab.namespace),
        ..plain.clone()
    };
    assert!(
        request(
            "POST",
            "/api/v1/namespaces/kube-public/pods",
            &with(&lab.namespace, json!({})).json
        )
        .is_ok()
    );
    let made = exempt.clone();
    lab.afterwards(move || made.delete());
    assert_eq!(plain.await_start(), "void /dev/nvidia*");
    for pod in [privileged, sys_admin, exempt] {
        assert_eq!(
            pod.await_start(),
            "all /dev/nvidia0 /dev/nvidia1 /dev/nvidia2 /dev/nvidia3"
        );
    }

    // Admission would take the annotation off a new pod.
    let gates = |gates: Value| json!({ "spec": { "schedulingGates": gates } });
    let liar = lab.create(&with("liar", json!({})).merge(gates(json!([{ "name": "hold" }]))));
    let mut lie = gates(json!([]));
    lie["metadata"] = json!({ "annotations": { format!("{NAME}/sys-admin"): "main" } });
    assert!(request("PATCH", &liar.path, &lie).is_ok());
    liar.await_phase("Failed");
    let why = liar.field("/status/containerStatuses/0/state/terminated/message");
    assert!(
        why.contains("lacks SYS_ADMIN") && !liar.log("main").contains("started"),
        "{why}"
    );
}
