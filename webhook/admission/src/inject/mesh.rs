//! Service meshes. The shim starts before any proxy and ends after it, so its traffic must go around the proxy.

use serde_json::Value;

use crate::podspec::json::{self, text};

const ANNOTATIONS: [&str; 2] = [
    "traffic.sidecar.istio.io/excludeOutboundPorts",
    "config.linkerd.io/skip-outbound-ports",
];
/// For a mesh whose webhook ran before ours: the container that captures traffic, and its option.
const CAPTURERS: [(&str, &str); 2] = [("istio-init", "-o"), ("linkerd-init", "--outbound-ports-to-ignore")];

pub(crate) fn exclude_our_ports(pod: &mut Value, ssh_ports: &[u16]) {
    let ssh = ssh_ports.iter().copied();
    let ports: Vec<_> = ssh
        .chain([common::api::protocol::PORT])
        .map(|port| port.to_string())
        .collect();
    for annotation in ANNOTATIONS {
        add_ports(json::make(pod, &["metadata", "annotations", annotation]), &ports);
    }
    for container in json::containers_mut(pod) {
        let Some((_, option)) = CAPTURERS.iter().find(|(name, _)| container["name"] == *name) else {
            continue;
        };
        let arguments = json::make_list(container, &["args"]);
        if !arguments.iter().any(|argument| argument == option) {
            arguments.extend([*option, ""].map(Value::from));
        }
        if let Some(value) = arguments.iter_mut().skip_while(|argument| *argument != option).nth(1) {
            add_ports(value, &ports);
        }
    }
}

fn add_ports(list: &mut Value, ports: &[String]) {
    let mut all: Vec<_> = text(list)
        .split(',')
        .map(str::trim)
        .filter(|port| !port.is_empty())
        .collect();
    for port in ports {
        if !all.contains(&port.as_str()) {
            all.push(port);
        }
    }
    *list = all.join(",").into();
}
