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
    let name = pods()
        .first()
        .and_then(|pod| Some(pod["metadata"]["name"].as_str()?.to_owned()));
    let name = name.unwrap_or_default();
    request(
        "GET",
        &format!("/api/v1/namespaces/{NAME}/pods/{name}:8081/proxy/{path}"),
        &Value::Null,
    )
}

pub fn metrics() -> String {
    ask("metrics").text
}

pub fn status() -> String {
    ask("status").text
}

/// Until the agent is connected to the container runtime.
pub fn await_runtime() {
    until("the agent has its runtime", status, |status| {
        status.contains(r#""runtime":""#)
    });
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

pub fn restart() {
    change("rollout restart", "", 1);
}

/// Without the node's processes it cannot see Slurm.
pub fn set_host_pid(on: bool) {
    run(&format!(
        r#"set -e; kubectl -n {NAME} patch daemonset/{NAME}-agent --patch '{{"spec":{{"template":{{"spec":{{"hostPID":{on}}}}}}}}}'
        kubectl -n {NAME} rollout status daemonset/{NAME}-agent --timeout 10m"#
    ));
    until("the node's label follows", is_labelled, |is_labelled| {
        *is_labelled == on
    });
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
