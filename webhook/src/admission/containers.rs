//! The two containers and the two volumes that we add.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::LazyLock;

use common::keys::PREFIX;
use common::protocol::{self, MARKS_FOR_THE_SHIM, POD_DIR, SHIM_CONTAINER, STATE_DIR, WAIT_CONTAINER, env};
use common::request::Request;
use serde::Serialize;
use serde_json::{Value, json};

use super::json::{containers, entries};
use super::patch::Rendered;
use super::{Surroundings, resources};

pub const POD_VOLUME: &str = "slurm-shim-pod";
pub const STATE_VOLUME: &str = "slurm-shim-state";

pub fn annotation_path(name: &str) -> String {
    format!("metadata.annotations['{name}']")
}

pub static VOLUMES: LazyLock<[Rendered; 2]> = LazyLock::new(|| {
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
    .map(|volume| Rendered::of(&volume))
});

#[derive(Serialize)]
struct Variable<'a> {
    name: &'a str,
    value: String,
}

pub fn shim_and_wait(pod: &Value, request: &Request, around: &Surroundings<'_>) -> [Rendered; 2] {
    static FIXED: LazyLock<[Rendered; 3]> = LazyLock::new(|| {
        let mounts = json!([
            { "name": POD_VOLUME, "mountPath": POD_DIR, "readOnly": true },
            { "name": STATE_VOLUME, "mountPath": STATE_DIR },
        ]);
        [
            json!({ "name": SHIM_CONTAINER, "restartPolicy": "Always" }),
            json!({ "name": WAIT_CONTAINER, "args": ["wait"] }),
            json!({ "terminationMessagePolicy": "FallbackToLogsOnError", "volumeMounts": mounts }),
        ]
        .map(|fields| Rendered::of(&fields))
    });
    let [shim, wait, both] = &*FIXED;
    let (image, env) = (field("image", &around.settings.shim_image), field("env", &environment(request, around)));
    let both = Rendered::merged(&[&image, own_resources(pod), security_context(pod), both]);
    [Rendered::merged(&[shim, &env, &both]), Rendered::merged(&[wait, &both])]
}

/// An object of one field.
fn field(name: &str, value: &impl Serialize) -> Rendered {
    Rendered::of(&BTreeMap::from([(name, value)]))
}

fn environment(request: &Request, around: &Surroundings<'_>) -> Vec<Variable<'static>> {
    // The kubelet would expand `$(NAME)` in a name that the user chose.
    let request = serde_json::to_string(request).unwrap_or_default().replace('$', "\\u0024");
    let variables = [
        (env::REQUEST, Some(request)),
        (env::WEBHOOK, Some(format!("{}.{}.svc:{}", crate::NAME, around.own_namespace, protocol::PORT))),
        (env::WEBHOOK_IP, around.settings.service_ip.map(|ip| SocketAddr::new(ip, protocol::PORT).to_string())),
        (env::AUTHORITY, Some(around.authority.to_owned())),
    ];
    variables.into_iter().filter_map(|(name, value)| Some(Variable { name, value: value? })).collect()
}

/// A quota wants requests and limits on every container, and a Guaranteed pod wants them equal.
fn own_resources(pod: &Value) -> &'static Rendered {
    static CHOICES: LazyLock<[Rendered; 3]> = LazyLock::new(|| {
        [
            json!({}),
            json!({ "requests": { "cpu": "100m", "memory": "32Mi" }, "limits": { "cpu": "100m", "memory": "32Mi" } }),
            json!({ "requests": { "cpu": "10m", "memory": "16Mi" }, "limits": { "cpu": "200m", "memory": "64Mi" } }),
        ]
        .map(|resources| field("resources", &resources))
    });
    let [none, equal, small] = &*CHOICES;
    if entries(&pod["spec"]["resources"]).next().is_some() {
        // The pod's own budget covers us, and adding to the containers' sum could exceed it.
        none
    } else if containers(pod).all(resources::is_guaranteed) {
        equal
    } else {
        small
    }
}

/// Fit for PodSecurity `restricted` by itself. It has no UID, which a platform may assign, unless the pod's is root.
fn security_context(pod: &Value) -> &'static Rendered {
    static CHOICES: LazyLock<[Rendered; 2]> = LazyLock::new(|| {
        let any_user = json!({
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": { "drop": ["ALL"] },
            "seccompProfile": { "type": "RuntimeDefault" },
        });
        let mut own_user = any_user.clone();
        own_user["runAsUser"] = 65532.into();
        [any_user, own_user].map(|context| field("securityContext", &context))
    });
    let [any_user, own_user] = &*CHOICES;
    if pod["spec"]["securityContext"]["runAsUser"] == 0 { own_user } else { any_user }
}
