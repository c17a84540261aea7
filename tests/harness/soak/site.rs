//! Sets the lab up for a soak, until the test ends.

use serde_json::{Value, json};

use super::Depth;
use crate::{Lab, NAME, add_user, eventually, pod, request, request_as, run, until, webhook};

const SUFFIX: &str = "@example.edu";

pub fn kubernetes_name(login: &str) -> String {
    format!("{login}{SUFFIX}")
}

/// The lease stays the lab's, so that outages outlast it. The placement timeout is the product's default: the lab's is
/// shorter than an outage, and would rightly end the jobs of gated pods. The liveness probe is made lenient, since a
/// frozen replica that is restarted would lose the memory that is being watched.
pub fn configure_webhook(lab: &Lab) {
    let patch = |timeout: Value, failures: Value| {
        let container = run(&format!(
            "kubectl -n {NAME} get deployment {NAME} -o jsonpath={{..containers[0].name}}"
        ));
        let mut variable = json!({ "name": "SLURM_INJECTOR_PLACEMENT_TIMEOUT" });
        match timeout {
            Value::Null => variable["$patch"] = "delete".into(),
            timeout => variable["value"] = timeout,
        }
        let container =
            json!({ "name": container, "env": [variable], "livenessProbe": { "failureThreshold": failures } });
        let patch = json!({ "spec": { "template": { "spec": { "containers": [container] } } } });
        webhook::change(&format!("patch deployment {NAME} --patch '{patch}'"));
    };
    lab.afterwards(move || patch(Value::Null, Value::Null));
    patch("2m".into(), 30.into());
}

pub fn configure_slurm(lab: &Lab) {
    const SETTINGS: [&str; 2] = [
        // By default a job behind one that waits for GPUs starts only by backfill, every 30 s, and most faults would
        // meet a queue and few running pods.
        "SchedulerParameters=bf_interval=2,sched_interval=2",
        // With the default of 60 s, Slurm can drain a node on which any job's step is killed while slurmctld is down.
        "UnkillableStepTimeout=300",
    ];
    let set = |present| {
        set_slurm_conf(&SETTINGS, present);
        for verb in ["stop", "start"] {
            crate::lab(&[verb, "node1-slurmd", "node2-slurmd"]);
        }
    };
    lab.afterwards(move || set(false));
    set(true);
}

/// Adds or removes lines, and restarts slurmctld.
pub fn set_slurm_conf(lines: &[&str], present: bool) {
    for line in lines {
        let edit = if present {
            format!("$a {line}")
        } else {
            format!("/^{line}$/d")
        };
        run(&format!("sed -i '{edit}' /etc/slurm/slurm.conf"));
    }
    crate::lab(&["stop", "slurmctld"]);
    crate::lab(&["start", "slurmctld"]);
}

/// Users who have enrolled, under a rule that runs their pods as them. From three on, the leader reads their jobs in turns.
pub fn add_owners(lab: &Lab, depth: Depth) -> Vec<String> {
    let count = if depth == Depth::Full { 3 } else { 1 };
    let logins = Vec::from_iter((0..count).map(|n| format!("{}u{n}", lab.namespace.replace('-', ""))));
    let names = Vec::from_iter(logins.iter().map(|login| kubernetes_name(login)));
    let spec = json!({ "match": { "namespaces": [lab.namespace], "users": names }, "slurm": { "runAs": { "stripSuffix": SUFFIX } } });
    lab.apply(&json!({
        "apiVersion": format!("{NAME}.io/v1alpha1"), "kind": "PodRule", "metadata": { "name": lab.namespace }, "spec": spec,
    }));
    let path = format!("/apis/{NAME}.io/v1alpha1/podrules/{}", lab.namespace);
    lab.afterwards(move || drop(request("DELETE", &path, &Value::Null)));
    for (login, name) in logins.iter().zip(&names) {
        add_user(login);
        lab.kubectl(&format!("create rolebinding {login} --clusterrole edit --user {name}"));
        let line = eventually("the user enrolls", || {
            crate::try_run(&format!("kubectl slurm enroll {login} --as {name}"))
        });
        run(&format!(
            "echo '{line}' | install -o {login} /dev/stdin /home/{login}/.ssh/authorized_keys"
        ));
        let dry_run = format!("{}?dryRun=All", lab.path("api/v1", "pods"));
        until(
            "the role holds",
            || request_as(&[name], "POST", &dry_run, &pod("probe").json),
            crate::Reply::is_ok,
        );
    }
    logins
}
