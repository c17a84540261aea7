//! JupyterHub with KubeSpawner. The hub runs on the login host.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::manual::*;
use crate::members::*;

const PORT: u16 = 8081;
const TOKEN: &str = "only-for-this-test";

/// Starts a hub with these values of the chart, and a user named bob, until the test ends.
fn start_hub(lab: &Lab, values: &Value) {
    let namespace = &lab.namespace;
    let script = format!(
        "set -e; config=$PWD/tests/ecosystem/python/jupyterhub_config.py; mkdir /tmp/{namespace}; cd /tmp/{namespace}
        cat >values.json
        NAMESPACE={namespace} IMAGE={IMAGE} PORT={PORT} TOKEN={TOKEN} \
            /lab/ecosystem/python/bin/python -m jupyterhub -f $config >>/lab/log/jupyterhub.log 2>&1 &
        echo $!"
    );
    let pid = with_input("head", &script, &values.to_string()).unwrap();
    lab.afterwards(move || drop(run(&format!("kill -KILL {pid}"))));
    eventually("the hub has its user", || call("POST", ""));
}

/// Calls the hub's API about bob, and returns the answer's body.
fn call(method: &str, path: &str) -> Result<String, String> {
    let request = format!("{method} /hub/api/users/bob{path} HTTP/1.0\r\nAuthorization: token {TOKEN}\r\n\r\n");
    let script = format!("exec 3<>/dev/tcp/127.0.0.1/{PORT} && cat >&3 && timeout 200 cat <&3");
    let answer = with_input("head", &script, &request)?;
    match answer.split_once("\r\n\r\n") {
        _ if !answer.starts_with("HTTP/1.1 2") => Err(answer),
        parts => Ok(parts.unwrap_or_default().1.to_owned()),
    }
}

/// Starts a notebook, and returns the last that the hub tells its user of that.
fn spawn() -> Value {
    // Unless the spawn has failed already, the hub answers at once.
    _ = call("POST", "/server");
    let progress = call("GET", "/server/progress").unwrap();
    let last = progress.lines().rev().find_map(|line| line.strip_prefix("data: "));
    serde_json::from_str(last.unwrap()).unwrap()
}

fn await_stopped(lab: &Lab) {
    let user = || serde_json::from_str::<Value>(&call("GET", "").unwrap()).unwrap();
    until("the hub has no server", user, |user| user["servers"] == json!({}));
    await_members(lab, 0);
}

#[test]
fn a_notebook_can_be_spawned_again_after_scancel_and_after_its_pod_is_deleted() {
    let lab = Lab::both_nodes();
    start_hub(&lab, &recipe("JupyterHub"));
    let notebook = || {
        let told = spawn();
        assert_eq!(told["ready"], true, "{told}");
        await_members(&lab, 1).remove(0)
    };
    let first = notebook();
    assert_eq!(
        (first.gpus.len(), &*lab.job_field(first.job, "TimeLimit")),
        (1, "08:00:00")
    );
    scancel(first.job);
    await_stopped(&lab);
    notebook().pod.delete();
    await_stopped(&lab);
    notebook();
    call("DELETE", "/server").unwrap();
    await_stopped(&lab);
}

#[test]
fn a_wrong_account_fails_the_spawn_with_slurms_reason_each_time() {
    let lab = Lab::both_nodes();
    let mut values = recipe("JupyterHub");
    values["singleuser"]["extraLabels"][format!("{NAME}/account")] = "nobody".into();
    values["hub"]["extraConfig"] = json!({});
    start_hub(&lab, &values);
    for _ in 0..2 {
        let told = spawn();
        assert!(
            told["failed"] == true && told.to_string().contains("Invalid account"),
            "{told}"
        );
        await_stopped(&lab);
    }
}

#[test]
fn scancel_in_the_queue_fails_the_spawn_with_the_reason() {
    let lab = Lab::both_nodes();
    start_hub(&lab, &recipe("JupyterHub"));
    lab.occupy("node1", 4);
    lab.occupy("node2", 4);
    let told = std::thread::scope(|scope| {
        let spawn = scope.spawn(in_this_lab(spawn));
        scancel(await_queued(&lab));
        spawn.join().unwrap()
    });
    assert!(
        told["failed"] == true && told.to_string().contains("cancelled"),
        "{told}"
    );
    await_stopped(&lab);
}
