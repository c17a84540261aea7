//! Whether a NetworkPolicy may be what keeps a pod's shim from the webhook or the login host. No I/O.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use common::api::NAME;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyEgressRule, NetworkPolicyPeer, NetworkPolicyPort};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};

/// The second is OpenShift's.
const DNS_PORTS: [u16; 2] = [53, 5353];

#[derive(Debug, PartialEq, Eq)]
pub struct Diagnosis {
    pub cause: String,
    pub advice: String,
}

/// What the shim cannot reach.
#[derive(Debug, PartialEq, Eq)]
pub enum Destination<'a> {
    Webhook { namespace: &'a str, port: u16 },
    LoginHost { host: &'a str, port: u16 },
}

impl<'a> Destination<'a> {
    /// From a line of the shim's log. Only its start counts, since the shim also quotes the webhook's own failures.
    pub fn of(line: &'a str) -> Option<Self> {
        if let Some(rest) = line.strip_prefix("Cannot reach the webhook at ") {
            let (host, port) = rest.split(' ').next()?.rsplit_once(':')?;
            let (namespace, port) = (host.split('.').nth(1)?, port.parse().ok()?);
            return Some(Self::Webhook { namespace, port });
        }
        let (endpoint, _cause) = line.strip_prefix("Cannot reach the login host ")?.split_once(": ")?;
        let (host, port) = match endpoint.strip_prefix('[').and_then(|rest| rest.split_once("]:")) {
            Some((host, port)) => (host, port.parse().ok()?),
            None => (endpoint, 22),
        };
        Some(Self::LoginHost { host, port })
    }

    /// False also where the rules do not tell, as with an `ipBlock` and a host that we know only by name.
    fn is_surely_allowed(&self, rules: &[&NetworkPolicyEgressRule]) -> bool {
        let (Self::Webhook { port, .. } | Self::LoginHost { port, .. }) = *self;
        let allows = |rule: &&NetworkPolicyEgressRule| {
            has_port(rule, "TCP", port) && any_or_unlimited(rule.to.as_deref(), |peer| self.is_among(peer))
        };
        let allows_dns = |rule: &&NetworkPolicyEgressRule| DNS_PORTS.iter().any(|&port| has_port(rule, "UDP", port));
        let needs_dns = matches!(self, Self::LoginHost { host, .. } if host.parse::<IpAddr>().is_err());
        rules.iter().any(allows) && (!needs_dns || rules.iter().any(allows_dns))
    }

    fn is_among(&self, peer: &NetworkPolicyPeer) -> bool {
        match self {
            Self::Webhook { namespace, .. } => {
                let has = |selector: &LabelSelector, key: &str, value: &str| {
                    selects(selector, &[(key.to_owned(), value.to_owned())].into())
                };
                let (namespaces, pods) = (peer.namespace_selector.as_ref(), peer.pod_selector.as_ref());
                namespaces.is_some_and(|selector| has(selector, "kubernetes.io/metadata.name", namespace))
                    && pods.is_none_or(|selector| has(selector, "app", NAME))
            }
            Self::LoginHost { host, .. } => {
                let (Some(block), Ok(address)) = (&peer.ip_block, host.parse()) else {
                    return false;
                };
                let holds = |cidr: &String| is_in_cidr(address, cidr).unwrap_or(false);
                holds(&block.cidr) && !block.except.iter().flatten().any(holds)
            }
        }
    }
}

impl fmt::Display for Destination<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Webhook { namespace, port } => {
                write!(f, "TCP port {port} of the pods app={NAME} in namespace {namespace}")
            }
            Self::LoginHost { host, port } => write!(f, "TCP port {port} of {host}"),
        }
    }
}

/// `problem` is what the shim is retrying. `policies` are the namespace's, or nothing if they could not be listed.
pub fn diagnose(problem: &str, pod: &Pod, policies: Option<&[NetworkPolicy]>) -> Option<Diagnosis> {
    let destination = Destination::of(problem)?;
    // Most network plugins apply no policy to such a pod.
    if pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true)) {
        return None;
    }
    let cause = match policies {
        Some(policies) => {
            let names = suspects(&destination, pod, policies)?;
            format!("Its egress is limited by NetworkPolicy {names}, which may be the cause")
        }
        None => "A NetworkPolicy may be the cause, but the namespace's policies could not be listed".to_owned(),
    };
    // Whoever allows only the one that failed would meet the other next.
    let other = match destination {
        Destination::Webhook { .. } => "the login hosts' SSH port",
        Destination::LoginHost { .. } => "the webhook",
    };
    let is_notebook = pod.annotations().contains_key("hub.jupyter.org/username");
    let place = if is_notebook {
        ". With Zero to JupyterHub, add the rules to singleuser.networkPolicy.egress"
    } else {
        ""
    };
    let advice = format!("The namespace's policies must allow egress to {destination}, to {other}, and to DNS{place}");
    Some(Diagnosis { cause, advice })
}

/// The names of the policies that limit the pod's egress. Policies add up, so one rule that allows it clears them all.
fn suspects(destination: &Destination<'_>, pod: &Pod, policies: &[NetworkPolicy]) -> Option<String> {
    let (mut names, mut rules) = (Vec::new(), Vec::new());
    for policy in policies {
        let Some(spec) = &policy.spec else { continue };
        // The API server fills in `policyTypes`. With `Egress` and no rule, a policy allows nothing.
        let limits_egress = spec.policy_types.iter().flatten().any(|kind| kind == "Egress");
        if limits_egress && spec.pod_selector.iter().all(|selector| selects(selector, pod.labels())) {
            names.push(policy.name_any());
            rules.extend(spec.egress.iter().flatten());
        }
    }
    (!names.is_empty() && !destination.is_surely_allowed(&rules)).then(|| names.join(" and "))
}

fn selects(selector: &LabelSelector, labels: &BTreeMap<String, String>) -> bool {
    Selector::try_from(selector.clone()).is_ok_and(|selector| selector.matches(labels))
}

/// A rule that lists no ports, or no peers, is for all of them.
fn any_or_unlimited<T>(list: Option<&[T]>, matches: impl Fn(&T) -> bool) -> bool {
    list.is_none_or(|list| list.is_empty() || list.iter().any(matches))
}

fn has_port(rule: &NetworkPolicyEgressRule, protocol: &str, port: u16) -> bool {
    any_or_unlimited(rule.ports.as_deref(), |listed: &NetworkPolicyPort| {
        listed.protocol.as_deref().unwrap_or("TCP") == protocol
            && match listed.port {
                None => true,
                Some(IntOrString::Int(first)) => (first..=listed.end_port.unwrap_or(first)).contains(&port.into()),
                Some(IntOrString::String(_)) => false,
            }
    })
}

fn is_in_cidr(address: IpAddr, cidr: &str) -> Option<bool> {
    let (network, length) = cidr.split_once('/')?;
    let common_bits = match (address, network.parse().ok()?) {
        (IpAddr::V4(address), IpAddr::V4(network)) => (address.to_bits() ^ network.to_bits()).leading_zeros(),
        (IpAddr::V6(address), IpAddr::V6(network)) => (address.to_bits() ^ network.to_bits()).leading_zeros(),
        _ => return None,
    };
    Some(common_bits >= length.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use common::ssh::{Endpoint, Error};
    use serde_json::{Value, json};

    use super::*;
    use crate::pods::samples::{container, injected};
    use crate::why::{WhyInputs, explain};

    const WEBHOOK: &str = "Cannot reach the webhook at k8s-slurm-injector.k8s-slurm-injector.svc:8444 (is it up, and \
        does a NetworkPolicy allow it?): no answer.";

    fn login_host(host: &str, port: u16) -> String {
        let (host, cause) = (host.into(), "no answer".into());
        let endpoint = Endpoint { host, port };
        Error::Unreachable { endpoint, cause }.to_string().replacen('c', "C", 1)
    }

    fn notebook(stored: &[(&str, &str)], status: Value) -> Pod {
        let mut pod = injected(stored, status);
        pod.labels_mut().insert("component".into(), "singleuser-server".into());
        pod.annotations_mut()
            .insert("hub.jupyter.org/username".into(), "bob".into());
        pod
    }

    fn policy(name: &str, spec: Value) -> NetworkPolicy {
        serde_json::from_value(json!({ "metadata": { "name": name }, "spec": spec })).unwrap()
    }

    fn for_all_pods(name: &str, rules: Value) -> NetworkPolicy {
        policy(
            name,
            json!({ "podSelector": {}, "policyTypes": ["Egress"], "egress": rules }),
        )
    }

    /// As Zero to JupyterHub makes it by default.
    fn singleuser() -> NetworkPolicy {
        let public = json!({ "cidr": "0.0.0.0/0", "except": ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"] });
        let spec = json!({
            "podSelector": { "matchLabels": { "component": "singleuser-server" } },
            "policyTypes": ["Ingress", "Egress"],
            "egress": [
                { "to": [{ "podSelector": { "matchLabels": { "component": "hub" } } }], "ports": [{ "port": 8081 }] },
                { "to": [{ "ipBlock": { "cidr": "10.0.0.0/8" } }], "ports": [{ "port": 53, "protocol": "UDP" }] },
                { "to": [{ "ipBlock": public }] },
            ],
        });
        policy("singleuser", spec)
    }

    fn cause(problem: &str, policies: &[NetworkPolicy]) -> Option<String> {
        diagnose(problem, &notebook(&[], json!({})), Some(policies)).map(|diagnosis| diagnosis.cause)
    }

    fn told(pod: Pod, network_policies: Option<Vec<NetworkPolicy>>) -> String {
        let inputs = WhyInputs {
            pod: Some(pod),
            shim_log: Some(format!("{WEBHOOK} Trying again.\n")),
            network_policies,
            ..WhyInputs::default()
        };
        explain(&inputs).unwrap().to_string()
    }

    #[test]
    fn a_pod_is_told_the_policy_and_the_way_out_wherever_its_job_is() {
        for stored in [
            &[][..],
            &[("jobid", "7"), ("state", "PENDING")],
            &[("granted", "job 7")],
        ] {
            let text = told(notebook(stored, json!({})), Some(vec![singleuser()]));
            let port = "port 8444 of the pods app=k8s-slurm-injector in namespace k8s-slurm-injector";
            for words in ["NetworkPolicy singleuser", port, "singleuser.networkPolicy.egress"] {
                assert!(text.contains(words), "{text}");
            }
        }
    }

    #[test]
    fn a_user_who_may_not_list_policies_still_gets_the_way_out() {
        let text = told(injected(&[], json!({})), None);
        for words in ["could not be listed", "must allow egress to TCP port 8444", "doctor"] {
            assert!(text.contains(words) && !text.contains("JupyterHub"), "{text}");
        }
    }

    #[test]
    fn a_pod_that_has_started_or_ended_is_told_of_no_policy() {
        let passed = container("slurm-wait", json!({ "terminated": { "exitCode": 0 } }));
        for status in [
            json!({ "initContainerStatuses": [passed] }),
            json!({ "phase": "Failed" }),
        ] {
            let text = told(notebook(&[("granted", "job 7")], status), Some(vec![singleuser()]));
            assert!(!text.contains("egress"), "{text}");
        }
    }

    #[test]
    fn only_policies_that_limit_this_pods_egress_are_named() {
        let others = json!({ "matchExpressions": [{ "key": "component", "operator": "DoesNotExist" }] });
        let mut policies = vec![
            policy("ingress", json!({ "podSelector": {}, "policyTypes": ["Ingress"] })),
            policy("others", json!({ "podSelector": others, "policyTypes": ["Egress"] })),
            NetworkPolicy::default(),
        ];
        assert_eq!(cause(WEBHOOK, &policies), None);
        policies.extend([for_all_pods("deny", Value::Null), singleuser()]);
        assert!(
            cause(WEBHOOK, &policies)
                .unwrap()
                .contains("Policy deny and singleuser,")
        );
    }

    #[test]
    fn the_recipes_rules_clear_the_charts_policy() {
        let page = include_str!("../../../docs/recipes.md");
        let mut blocks = page.split("```").filter_map(|block| block.strip_prefix("yaml"));
        let values: Value =
            serde_saphyr::from_str(blocks.find(|block| block.contains("singleuser:")).unwrap()).unwrap();
        let recipe = for_all_pods("recipe", values["singleuser"]["networkPolicy"]["egress"].clone());
        for problem in [WEBHOOK, &login_host("10.0.0.10", 22)] {
            assert!(cause(problem, &[singleuser()]).is_some());
            assert_eq!(cause(problem, &[singleuser(), recipe.clone()]), None);
        }
    }

    #[test]
    fn a_rule_must_have_both_the_port_and_the_peer() {
        let named = |name| json!({ "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": name } } });
        for (rule, allows) in [
            (json!({}), true),
            (json!({ "to": [named("k8s-slurm-injector")] }), true),
            (json!({ "to": [], "ports": [{ "port": 8000, "endPort": 9000 }] }), true),
            (json!({ "to": [named("kube-system")] }), false),
            (json!({ "to": [{ "podSelector": {} }] }), false),
            (
                json!({ "ports": [{ "port": 443 }, { "port": 8444, "protocol": "UDP" }] }),
                false,
            ),
        ] {
            let policies = [for_all_pods("one", json!([rule]))];
            assert_eq!(cause(WEBHOOK, &policies).is_none(), allows, "{rule}");
        }
    }

    #[test]
    fn a_login_host_is_judged_by_its_address_and_needs_dns_for_its_name() {
        assert_eq!(cause(&login_host("192.0.2.1", 22), &[singleuser()]), None);
        assert!(cause(&login_host("2001:db8::1", 22), &[singleuser()]).is_some());
        assert!(cause(&login_host("login", 22), &[singleuser()]).is_some());
        let ssh = for_all_pods("ssh", json!([{ "ports": [{ "port": 2222 }] }]));
        assert_eq!(cause(&login_host("login", 2222), &[ssh.clone(), singleuser()]), None);
        assert_eq!(
            cause(&login_host("2001:db8::1", 2222), std::slice::from_ref(&ssh)),
            None
        );
        assert!(cause(&login_host("login", 2222), &[ssh]).is_some());
    }

    #[test]
    fn other_failures_and_pods_on_the_hosts_network_are_not_blamed_on_a_policy() {
        let quoted = "The webhook says: cannot reach the login host login: no answer.";
        for problem in [
            quoted,
            "",
            "Cannot reach the webhook at ",
            "Cannot reach the login host [a]:b: c",
        ] {
            assert_eq!(cause(problem, &[singleuser()]), None);
        }
        let mut pod = notebook(&[], json!({}));
        pod.spec.as_mut().unwrap().host_network = Some(true);
        assert_eq!(diagnose(WEBHOOK, &pod, None), None);
    }
}
