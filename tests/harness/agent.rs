//! The node agent, which the lab runs on one node.

use serde_json::Value;

use crate::{Lab, NAME, Reply, get, items, request, run, until};

pub const NODE: &str = "node1";
const SELECTOR: &str = "app=k8s-slurm-injector-agent";

fn pods() -> Vec<Value> {
    items(&format!("/api/v1/namespaces/{NAME}/pods?labelSelector={SELECTOR}"))
}

pub fn is_labelled() -> bool {
    get(&format!("/api/v1/nodes/{NODE}"))["metadata"]["labels"][format!("{NAME}/slurm-agent")] == "true"
}

fn ask(path: &str) -> Reply {
    let name = pods()[0]["metadata"]["name"].as_str().unwrap().to_owned();
    request(
        "GET",
        &format!("/api/v1/namespaces/{NAME}/pods/{name}:8081/proxy/{path}"),
        &Value::Null,
    )
}

pub fn metrics() -> String {
    ask("metrics").text
}

/// By its own word, which the pod's status follows only later.
pub(crate) fn is_ready() -> bool {
    ask("readyz").is_ok()
}

pub fn logs() -> String {
    run(&format!(
        "kubectl -n {NAME} logs --selector {SELECTOR} --tail -1 --ignore-errors"
    ))
}

/// Runs a kubectl command on the DaemonSet, and waits until so many agents are left, all current and on the labels.
fn change(verb: &str, arguments: &str, count: usize) {
    run(&format!(
        "set -e; kubectl -n {NAME} {verb} daemonset/{NAME}-agent {arguments}
        kubectl -n {NAME} rollout status daemonset/{NAME}-agent --timeout 10m"
    ));
    until(
        "the agents are as wanted",
        || (pods().len(), is_labelled()),
        |seen| *seen == (count, count > 0),
    );
}

fn move_to(node: &str) {
    let patch =
        format!(r#"{{"spec":{{"template":{{"spec":{{"nodeSelector":{{"kubernetes.io/hostname":"{node}"}}}}}}}}}}"#);
    change("patch", &format!("--patch '{patch}'"), (node == NODE).into());
}

pub(crate) fn stop() {
    move_to("none");
}

pub fn start() {
    move_to(NODE);
}

fn reserve_job_cores(on: bool) {
    let path = "/spec/template/spec/containers/0/args";
    let patch = format!(r#"[{{"op":"replace","path":"{path}","value":["--reserve-job-cores={on}"]}}]"#);
    change("patch", &format!("--type json --patch '{patch}'"), 1);
}

impl Lab {
    /// Until `agent::start`, or until the test ends.
    pub fn remove_agent(&self) {
        assert!(self.turn.is_alone(), "a fault needs Lab::alone()");
        self.afterwards(start);
        stop();
    }

    /// Until the test ends.
    pub fn reserve_job_cores(&self) {
        assert!(self.turn.is_alone(), "settings need Lab::alone()");
        self.afterwards(|| reserve_job_cores(false));
        reserve_job_cores(true);
    }
}
