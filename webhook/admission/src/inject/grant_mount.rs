//! Keeps the kubelet from creating a container whose variables are from before the grant.
//!
//! The kubelet takes its copy of a pod before it waits for the containers' state. So it can find that `slurm-wait` has
//! exited, and make the variables from annotations that have no grant. But it creates no container whose `subPathExpr`
//! names an empty variable, and tries again at once with its next copy.

use std::path::Path;

use common::api::protocol::STATE_VOLUME;
use common::api::request::Request;
use common::k8s::bypass::is_our_variable;
use serde_json::{Value, json};

use crate::podspec::json::{self, list, text};

/// An empty directory.
const PATH: &str = "/slurm-injector/granted";
/// Any grant makes each of these a number. A user may have set some, and even to nothing.
const VARIABLES: [&str; 3] = ["SLURM_JOB_ID", "SLURM_JOBID", "SLURM_LOCALID"];

/// To a container that has its variables. Those of a pod that runs without a job stay empty, so it gets no mount.
pub(crate) fn add(container: &mut Value, request: &Request) {
    let ours = list(&container["env"]).iter().filter(|it| is_our_variable(it));
    let variable = ours.map(|it| text(&it["name"])).find(|name| VARIABLES.contains(name));
    let is_in_the_way = |mount: &Value| {
        Path::new(PATH).starts_with(text(&mount["mountPath"])) || Path::new(text(&mount["mountPath"])).starts_with(PATH)
    };
    if let Some(variable) = variable
        && !request.can_do_without_slurm()
        && !list(&container["volumeMounts"]).iter().any(is_in_the_way)
    {
        let directory = format!("granted-$({variable})");
        let mount = json!({ "name": STATE_VOLUME, "mountPath": PATH, "subPathExpr": directory, "readOnly": true });
        json::make_list(container, &["volumeMounts"]).push(mount);
    }
}

pub(crate) fn remove(container: &mut Value) {
    json::retain_items(container, &["volumeMounts"], |mount| !is_ours(mount));
}

/// Puts ours back, if the manifest's own mounts are those of the `original` container.
pub(crate) fn restore(container: &mut Value, old: &Value, original: &Value) {
    let theirs = list(&container["volumeMounts"]).iter().filter(|mount| !is_ours(mount));
    if old["volumeMounts"] != original["volumeMounts"] && theirs.eq(list(&original["volumeMounts"])) {
        json::make(container, &["volumeMounts"]).clone_from(&old["volumeMounts"]);
    }
}

fn is_ours(mount: &Value) -> bool {
    mount["name"] == STATE_VOLUME && mount["mountPath"] == PATH
}

#[cfg(test)]
mod tests {
    use super::super::containers::field_ref;
    use super::*;

    #[test]
    fn the_mount_goes_by_a_variable_of_ours_and_gives_way_to_the_users_mounts() {
        let added = |mode: &str, path: &str| {
            let ours = json!({ "fieldRef": field_ref("k8s-slurm-injector/env.SLURM_JOBID") });
            let mut container = json!({
                "env": [{ "name": "SLURM_JOB_ID", "value": "" }, { "name": "SLURM_JOBID", "valueFrom": ours }],
                "volumeMounts": [{ "name": "own", "mountPath": path }],
            });
            add(
                &mut container,
                &serde_json::from_value(json!({ "mode": mode, "tasks": 1, "cpusPerTask": 1 })).unwrap(),
            );
            container["volumeMounts"][1]["subPathExpr"].clone()
        };
        assert_eq!(added("slurm", "/slurm"), "granted-$(SLURM_JOBID)");
        assert_eq!(added("auto", "/slurm"), Value::Null);
        for path in ["/slurm-injector/", PATH, "/slurm-injector/granted/below"] {
            assert_eq!(added("slurm", path), Value::Null, "{path}");
        }
    }
}
