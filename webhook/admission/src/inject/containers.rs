//! The two containers and the two volumes that we add.

use std::net::SocketAddr;

use common::api::keys::{PREFIX, annotation};
use common::api::protocol::{
    self, POD_DIR, POD_VOLUME, SHIM_ANNOTATIONS, SHIM_CONTAINER, STATE_DIR, STATE_VOLUME, WAIT_CONTAINER, env,
};
use common::api::request::Request;
use serde_json::{Value, json};

use super::shim_resources;
use crate::podspec::{json, named};
use crate::{AdmissionInputs, LimitRange};

/// Where a variable or a file gets an annotation's value from.
pub(crate) fn field_ref(annotation: &str) -> Value {
    json::object([(
        "fieldPath",
        ["metadata.annotations['", annotation, "']"].concat().into(),
    )])
}

pub(crate) fn volumes() -> [Value; 2] {
    let file = |name: &&str| {
        json::object([
            ("path", name.trim_start_matches(PREFIX).into()),
            ("fieldRef", field_ref(name)),
        ])
    };
    let mut projected = json!({ "name": POD_VOLUME, "projected": { "sources": [
        { "serviceAccountToken": { "audience": protocol::AUDIENCE, "expirationSeconds": 3600, "path": "token" } },
        { "downwardAPI": {} },
    ] } });
    let files = SHIM_ANNOTATIONS.iter().chain(&[annotation::SIGNED_GRANT]).map(file);
    projected["projected"]["sources"][1]["downwardAPI"]["items"] = files.collect();
    [
        projected,
        json!({ "name": STATE_VOLUME, "emptyDir": { "sizeLimit": protocol::STATE_LIMIT_BYTES.to_string() } }),
    ]
}

/// What our two containers were when the pod came to us, or null. Admission plugins, other webhooks and the user may
/// have set fields on them, and a policy that checks those afterwards must still find them.
#[derive(Debug)]
pub(crate) struct Earlier([Value; 2]);

impl Earlier {
    pub(crate) fn of(pod: &Value) -> Self {
        let all = &pod["spec"]["initContainers"];
        Self([SHIM_CONTAINER, WAIT_CONTAINER].map(|name| named(all, name).cloned().unwrap_or_default()))
    }
}

/// Of the earlier containers it keeps the pull policy, the resources, and the user, group and SELinux options.
pub(crate) fn shim_and_wait(
    pod: &Value,
    request: &Request,
    Earlier([earlier_shim, earlier_wait]): &Earlier,
    range: &LimitRange,
    inputs: &AdmissionInputs<'_>,
) -> [Value; 2] {
    let container = |name: &str, earlier: &Value| {
        let mut container = json!({
            "name": name,
            "image": inputs.settings.shim_image,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [
                { "name": POD_VOLUME, "mountPath": POD_DIR, "readOnly": true },
                { "name": STATE_VOLUME, "mountPath": STATE_DIR },
            ],
        });
        container["resources"] = shim_resources::choose(pod, &earlier["resources"], range);
        container["securityContext"] = security_context(pod, &earlier["securityContext"]);
        if let Some(policy) = earlier.get("imagePullPolicy") {
            container["imagePullPolicy"] = policy.clone();
        }
        container
    };
    let (mut shim, mut wait) = (
        container(SHIM_CONTAINER, earlier_shim),
        container(WAIT_CONTAINER, earlier_wait),
    );
    shim["restartPolicy"] = "Always".into();
    shim["env"] = environment(request, inputs);
    wait["args"] = json!(["wait"]);
    [shim, wait]
}

fn environment(request: &Request, inputs: &AdmissionInputs<'_>) -> Value {
    // The kubelet would expand `$(NAME)` in a name that the user chose.
    let request = serde_json::to_string(request)
        .unwrap_or_default()
        .replace('$', "\\u0024");
    let webhook = format!("{}.{}.svc:{}", common::api::NAME, inputs.own_namespace, protocol::PORT);
    let webhook_ip = inputs
        .settings
        .service_ip
        .map(|ip| SocketAddr::new(ip, protocol::PORT).to_string());
    let variables = [
        (env::REQUEST, Some(request.as_str())),
        (env::WEBHOOK, Some(&webhook)),
        (env::WEBHOOK_IP, webhook_ip.as_deref()),
        (env::AUTHORITY, Some(inputs.authority)),
    ];
    variables
        .into_iter()
        .filter_map(|(name, value)| Some(json!({ "name": name, "value": value? })))
        .collect()
}

/// Fit for PodSecurity `restricted` by itself. It has no UID, which a platform may assign, unless the pod's is root.
fn security_context(pod: &Value, earlier: &Value) -> Value {
    let mut context = json!({
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": { "drop": ["ALL"] },
        "seccompProfile": { "type": "RuntimeDefault" },
    });
    for field in ["runAsUser", "runAsGroup", "seLinuxOptions"] {
        if !earlier[field].is_null() {
            context[field] = earlier[field].clone();
        }
    }
    if *context
        .get("runAsUser")
        .unwrap_or(&pod["spec"]["securityContext"]["runAsUser"])
        == 0
    {
        context["runAsUser"] = 65532.into();
    }
    context
}
