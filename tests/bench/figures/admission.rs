//! Reviews a second of one replica, which has one core to itself, over TLS from a client on another.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::{median, report};

const ROUNDS: usize = 7;
const TASKSET: &str = "taskset --all-tasks --pid --cpu-list";

pub fn rates(lab: &Lab) {
    let replica = &webhook::pods()[0];
    let text = |pointer: &str| replica.pointer(pointer).and_then(Value::as_str).unwrap();
    let pin_replica = |cpus: &str| {
        let pid = format!(
            "$(grep -ls pod{} $(pgrep -f '^/{NAME}' | sed 's,.*,/proc/&/cgroup,') | cut -d / -f 3)",
            text("/metadata/uid")
        );
        on(text("/spec/nodeName"), &format!("{TASKSET} {cpus} {pid}"));
    };
    std::fs::copy(std::env::current_exe().unwrap(), state_dir().join("load")).unwrap();
    run(&format!(
        r"kubectl -n {NAME} get secret {NAME}-state -o 'jsonpath={{.data.ca\.crt}}' | base64 -d >/lab/load.crt"
    ));
    // The pod as the API server presents it, with its defaults filled in.
    let stored = lab.dry_run(&pod("reviewed").gpus(1).unlabelled()).json();
    let load = |injection: &str, rate: f64, has_rules: bool| {
        let mut object = stored.clone();
        object["metadata"]["labels"] = json!({ "k8s-slurm-injector/injection": injection });
        let request = json!({
            "uid": object["metadata"]["uid"], "kind": { "group": "", "version": "v1", "kind": "Pod" },
            "resource": { "group": "", "version": "v1", "resource": "pods" }, "namespace": lab.namespace,
            "operation": "CREATE", "userInfo": { "username": "alice", "groups": ["system:authenticated"] },
            "object": object, "oldObject": null, "dryRun": false,
        });
        let review = json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request });
        let command = format!(
            "taskset --cpu-list 1 nice -n -20 /lab/load load {}:8080 {rate}",
            text("/status/podIP")
        );
        let result: Value = serde_json::from_str(&with_input("head", &command, &review.to_string()).unwrap()).unwrap();
        // A rule labels the other pod too.
        assert_eq!(result["patched"], injection == "enabled" || has_rules);
        ["rate", "p99"].map(|figure| result[figure].as_f64().unwrap())
    };
    pin_the_lab("1");
    pin_replica("0");
    // In turns, so that the machine's other work falls on both alike.
    let in_turns = |rate: f64, figure: usize, has_rules: bool| {
        let (plain, patched) = (0..ROUNDS)
            .map(|_| {
                (
                    load("disabled", rate, has_rules)[figure],
                    load("enabled", rate, has_rules)[figure],
                )
            })
            .unzip();
        (median(plain), median(patched))
    };
    let measure = |title: &str, has_rules: bool| {
        let (plain, patched) = in_turns(0.0, 0, has_rules);
        let (plain_p99, p99) = in_turns(patched / 2.0, 1, has_rules);
        let measured = format!(
            "{patched:.0} a second, floor {plain:.0} with no injection: {:.2}x",
            patched / plain
        );
        report(title, measured);
        report("Its p99 at half load", format!("{p99:.2} ms, floor {plain_p99:.2} ms"));
    };
    measure("Admission on one core", false);
    add_rules(lab);
    measure("The same with 1,000 rules", true);
    run("kubectl delete --raw /apis/k8s-slurm-injector.io/v1alpha1/podrules");
    pin_the_lab(&format!(
        "0-{}",
        std::thread::available_parallelism().unwrap().get() - 1
    ));
}

/// A process may end meanwhile.
fn pin_the_lab(cpus: &str) {
    for host in ["head", "login2", "node1", "node2"] {
        on(
            host,
            &format!("for pid in $(pgrep .); do {TASKSET} {cpus} $pid || true; done"),
        );
    }
}

/// All cover the pod's namespace, so that each is tried, and only the last matches.
fn add_rules(lab: &Lab) {
    let rule = |number: usize| {
        let group = if number == 999 {
            "system:authenticated".to_owned()
        } else {
            format!("class-{number}")
        };
        let members = Vec::from_iter((0..10).map(|member| format!("student-{number}-{member}@example.edu")));
        json!({
            "apiVersion": "k8s-slurm-injector.io/v1alpha1", "kind": "PodRule", "metadata": { "name": format!("class-{number:03}") },
            "spec": {
                "match": { "namespaces": [lab.namespace], "groups": [group], "members": members },
                "labels": { "class": format!("class-{number}") }, "slurm": { "defaults": { "time": "2h" } },
            },
        })
    };
    lab.apply(&json!({ "apiVersion": "v1", "kind": "List", "items": Vec::from_iter((0..1000).map(rule)) }));
    let applied = || lab.dry_run(&pod("ruled")).json()["metadata"]["labels"]["class"].clone();
    until("the last rule applies", applied, |class| class == "class-999");
}
