//! The two containers and the two volumes that we add.

use std::net::SocketAddr;

use common::keys::PREFIX;
use common::protocol::{self, MARKS_FOR_THE_SHIM, POD_DIR, SHIM_CONTAINER, STATE_DIR, WAIT_CONTAINER, env};
use common::request::Request;
use serde_json::{Value, json};

use super::json::{containers, entries};
use super::{Surroundings, resources};

pub const POD_VOLUME: &str = "slurm-shim-pod";
pub const STATE_VOLUME: &str = "slurm-shim-state";

pub fn annotation_path(name: &str) -> String {
    format!("metadata.annotations['{name}']")
}

pub fn volumes() -> [Value; 2] {
    let file = |mark: &&str| {
        json!({
            "path": mark.trim_start_matches(PREFIX),
            "fieldRef": { "apiVersion": "v1", "fieldPath": annotation_path(mark) },
        })
    };
    let sources = json!([
        { "serviceAccountToken": { "audience": protocol::AUDIENCE, "expirationSeconds": 3600, "path": "token" } },
        { "downwardAPI": { "items": MARKS_FOR_THE_SHIM.iter().map(file).collect::<Vec<_>>() } },
    ]);
    [
        json!({ "name": POD_VOLUME, "projected": { "sources": sources } }),
        json!({ "name": STATE_VOLUME, "emptyDir": { "sizeLimit": protocol::STATE_LIMIT_BYTES.to_string() } }),
    ]
}

pub fn shim_and_wait(pod: &Value, request: &Request, around: &Surroundings<'_>) -> [Value; 2] {
    let mut wait = json!({
        "name": WAIT_CONTAINER,
        "image": around.settings.shim_image,
        "resources": own_resources(pod),
        "securityContext": security_context(pod),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            { "name": POD_VOLUME, "mountPath": POD_DIR, "readOnly": true },
            { "name": STATE_VOLUME, "mountPath": STATE_DIR },
        ],
    });
    let mut shim = wait.clone();
    shim["name"] = SHIM_CONTAINER.into();
    shim["restartPolicy"] = "Always".into();
    shim["env"] = environment(request, around);
    wait["args"] = json!(["wait"]);
    [shim, wait]
}

fn environment(request: &Request, around: &Surroundings<'_>) -> Value {
    // The kubelet would expand `$(NAME)` in a name that the user chose.
    let request = serde_json::to_string(request).unwrap_or_default().replace('$', "\\u0024");
    let variables = [
        (env::REQUEST, Some(request)),
        (env::WEBHOOK, Some(format!("{}.{}.svc:{}", crate::NAME, around.own_namespace, protocol::PORT))),
        (env::WEBHOOK_IP, around.settings.service_ip.map(|ip| SocketAddr::new(ip, protocol::PORT).to_string())),
        (env::AUTHORITY, Some(around.authority.to_owned())),
    ];
    variables.into_iter().filter_map(|(name, value)| Some(json!({ "name": name, "value": value? }))).collect()
}

/// A quota wants requests and limits on every container, and a Guaranteed pod wants them equal.
fn own_resources(pod: &Value) -> Value {
    if entries(&pod["spec"]["resources"]).next().is_some() {
        // The pod's own budget covers us, and adding to the containers' sum could exceed it.
        json!({})
    } else if containers(pod).all(resources::is_guaranteed) {
        json!({ "requests": { "cpu": "100m", "memory": "32Mi" }, "limits": { "cpu": "100m", "memory": "32Mi" } })
    } else {
        json!({ "requests": { "cpu": "10m", "memory": "16Mi" }, "limits": { "cpu": "200m", "memory": "64Mi" } })
    }
}

/// Fit for PodSecurity `restricted` by itself, and with no UID, which a platform may want to assign.
fn security_context(pod: &Value) -> Value {
    let mut context = json!({
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": { "drop": ["ALL"] },
        "seccompProfile": { "type": "RuntimeDefault" },
    });
    if pod["spec"]["securityContext"]["runAsUser"] == 0 {
        context["runAsUser"] = 65532.into();
    }
    context
}
