//! The two containers and the two volumes that we add.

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

/// Where a variable or a file gets its value from.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FieldRef {
    field_path: String,
}

impl FieldRef {
    pub fn to_annotation(name: &str) -> Self {
        Self { field_path: ["metadata.annotations['", name, "']"].concat() }
    }
}

pub static VOLUMES: LazyLock<[Rendered; 2]> = LazyLock::new(|| {
    let file =
        |mark: &&str| json!({ "path": mark.trim_start_matches(PREFIX), "fieldRef": FieldRef::to_annotation(mark) });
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
pub struct Variable<'a> {
    pub name: &'a str,
    pub value: &'a str,
}

pub fn shim_and_wait(pod: &Value, request: &Request, around: &Surroundings<'_>) -> [Rendered; 2] {
    type Fields = Vec<(&'static str, Rendered)>;
    static FIXED: LazyLock<[Fields; 3]> = LazyLock::new(|| {
        let mounts = json!([
            { "name": POD_VOLUME, "mountPath": POD_DIR, "readOnly": true },
            { "name": STATE_VOLUME, "mountPath": STATE_DIR },
        ]);
        [
            [("name", json!(SHIM_CONTAINER)), ("restartPolicy", json!("Always"))],
            [("name", json!(WAIT_CONTAINER)), ("args", json!(["wait"]))],
            [("terminationMessagePolicy", json!("FallbackToLogsOnError")), ("volumeMounts", mounts)],
        ]
        .map(|fields| fields.map(|(name, value)| (name, Rendered::of(&value))).into())
    });
    let [shim, wait, both] = FIXED.each_ref().map(|fields| fields.iter().map(|(name, value)| (*name, value)));
    let (image, env) = (Rendered::of(&around.settings.shim_image), environment(request, around));
    let both =
        both.chain([("image", &image), ("resources", own_resources(pod)), ("securityContext", security_context(pod))]);
    [Rendered::object(shim.chain(both.clone()).chain([("env", &env)])), Rendered::object(wait.chain(both))]
}

fn environment(request: &Request, around: &Surroundings<'_>) -> Rendered {
    // The kubelet would expand `$(NAME)` in a name that the user chose.
    let request = serde_json::to_string(request).unwrap_or_default().replace('$', "\\u0024");
    let webhook = format!("{}.{}.svc:{}", crate::NAME, around.own_namespace, protocol::PORT);
    let webhook_ip = around.settings.service_ip.map(|ip| SocketAddr::new(ip, protocol::PORT).to_string());
    let variables = [
        (env::REQUEST, Some(request.as_str())),
        (env::WEBHOOK, Some(&webhook)),
        (env::WEBHOOK_IP, webhook_ip.as_deref()),
        (env::AUTHORITY, Some(around.authority)),
    ];
    let variables = variables.into_iter().filter_map(|(name, value)| Some(Variable { name, value: value? }));
    Rendered::of(&variables.collect::<Vec<_>>())
}

/// A quota wants requests and limits on every container, and a Guaranteed pod wants them equal.
fn own_resources(pod: &Value) -> &'static Rendered {
    static CHOICES: LazyLock<[Rendered; 3]> = LazyLock::new(|| {
        [
            json!({}),
            json!({ "requests": { "cpu": "100m", "memory": "32Mi" }, "limits": { "cpu": "100m", "memory": "32Mi" } }),
            json!({ "requests": { "cpu": "10m", "memory": "16Mi" }, "limits": { "cpu": "200m", "memory": "64Mi" } }),
        ]
        .map(|resources| Rendered::of(&resources))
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
        [any_user, own_user].map(|context| Rendered::of(&context))
    });
    let [any_user, own_user] = &*CHOICES;
    if pod["spec"]["securityContext"]["runAsUser"] == 0 { own_user } else { any_user }
}
