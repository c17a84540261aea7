//! Tells a pod's claims for GPUs from those for other devices, such as a NIC. Only the API server knows what they select.

use std::collections::BTreeSet;
use std::fmt;

use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, Client};
use serde_json::Value;

use super::bypass::{DEVICE_CLASSES, resource_names};
use super::json::{list, text};
use crate::text::one_line;

/// The newest first. A cluster serves one or two of them.
const VERSIONS: [&str; 4] = ["v1", "v1beta2", "v1beta1", "v1alpha3"];
/// Each costs calls to the API server. Any further ones count as GPUs.
const MOST_LOOKUPS: usize = 16;

/// An object by which a pod asks for devices.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    Template(String),
    Shared(String),
    Class(String),
}

impl Claim {
    pub fn all_of(pod: &Value) -> BTreeSet<Self> {
        let listed = list(&pod["spec"]["resourceClaims"]).iter().map(|entry| {
            // Kubernetes 1.30 has them one level down.
            let source = entry.get("source").unwrap_or(entry);
            match source["resourceClaimName"].as_str() {
                Some(name) => Self::Shared(name.to_owned()),
                None => Self::Template(text(&source["resourceClaimTemplateName"]).to_owned()),
            }
        });
        let classes = resource_names(pod).filter_map(|name| name.strip_prefix(DEVICE_CLASSES));
        listed.chain(classes.map(|name| Self::Class(name.to_owned()))).collect()
    }

    fn kind_and_name(&self) -> (&'static str, &str) {
        match self {
            Self::Template(name) => ("ResourceClaimTemplate", name),
            Self::Shared(name) => ("ResourceClaim", name),
            Self::Class(name) => ("DeviceClass", name),
        }
    }

    /// Nothing if it does not exist.
    async fn spec(&self, client: &Client, namespace: &str) -> kube::Result<Option<Value>> {
        let (kind, name) = self.kind_and_name();
        let is_name = !name.is_empty()
            && name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte));
        for version in VERSIONS.into_iter().filter(|_| is_name) {
            let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("resource.k8s.io", version, kind));
            let api = match self {
                Self::Class(_) => Api::<DynamicObject>::all_with(client.clone(), &resource),
                _ => Api::namespaced_with(client.clone(), namespace, &resource),
            };
            match api.get(name).await {
                // A version that is not served answers in plain text, with no reason.
                Err(kube::Error::Api(status)) if status.code == 404 => {}
                found => return Ok(Some(found?.data["spec"].take())),
            }
        }
        Ok(None)
    }

    /// Nothing if it, or a class that it names, does not exist yet.
    async fn is_for_gpus(&self, client: &Client, namespace: &str) -> kube::Result<Option<bool>> {
        let classes = match self {
            Self::Class(name) => BTreeSet::from([name.clone()]),
            _ => match self.spec(client, namespace).await? {
                Some(spec) => classes_in(spec.get("spec").unwrap_or(&spec)),
                None => return Ok(None),
            },
        };
        if classes.len() > MOST_LOOKUPS || classes.iter().any(|name| names_gpus(name)) {
            return Ok(Some(true));
        }
        for class in classes {
            match Self::Class(class).spec(client, namespace).await? {
                Some(spec) if !may_select_gpus(&spec) => {}
                spec => return Ok(spec.map(|_| true)),
            }
        }
        Ok(Some(false))
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, name) = self.kind_and_name();
        write!(f, "the {kind} {}", one_line(name))
    }
}

/// What the API server has shown of a pod's claims. Any other may be for GPUs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Known {
    pub other_devices: BTreeSet<Claim>,
    pub missing: BTreeSet<Claim>,
}

impl Known {
    pub async fn look_up(client: &Client, namespace: &str, pod: &Value) -> kube::Result<Self> {
        let mut known = Self::default();
        for claim in Claim::all_of(pod).into_iter().take(MOST_LOOKUPS) {
            match claim.is_for_gpus(client, namespace).await? {
                Some(true) => {}
                Some(false) => _ = known.other_devices.insert(claim),
                None => _ = known.missing.insert(claim),
            }
        }
        Ok(known)
    }

    /// The pod's claims that may be for GPUs, in words.
    pub fn for_gpus(&self, pod: &Value) -> impl Iterator<Item = String> {
        let suspects = Claim::all_of(pod)
            .into_iter()
            .filter(|claim| !self.other_devices.contains(claim));
        suspects.map(|claim| match self.missing.contains(&claim) {
            true => format!("{claim}, which does not exist yet or names a class that does not,"),
            false => claim.to_string(),
        })
    }
}

fn classes_in(claim: &Value) -> BTreeSet<String> {
    let requests = list(&claim["devices"]["requests"]).iter();
    let forms = requests.flat_map(|request| {
        [request, &request["exactly"]]
            .into_iter()
            .chain(list(&request["firstAvailable"]))
    });
    forms
        .filter_map(|form| form["deviceClassName"].as_str())
        .map(str::to_owned)
        .collect()
}

fn names_gpus(text: &str) -> bool {
    text.to_ascii_lowercase().contains("gpu") || text.starts_with("mig.")
}

/// A class with no selector has every device.
fn may_select_gpus(class: &Value) -> bool {
    let selectors = list(&class["selectors"]);
    selectors.is_empty()
        || selectors
            .iter()
            .any(|selector| names_gpus(text(&selector["cel"]["expression"])))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_version_and_form_of_a_request_tells_its_class() {
        let requests = json!([
            { "deviceClassName": "a" },
            { "exactly": { "deviceClassName": "b" } },
            { "firstAvailable": [{ "deviceClassName": "c" }, { "deviceClassName": "a" }] },
        ]);
        assert_eq!(
            Vec::from_iter(classes_in(&json!({ "devices": { "requests": requests } }))),
            ["a", "b", "c"]
        );
    }

    #[test]
    fn a_class_with_a_name_of_the_sites_own_is_known_by_its_driver() {
        let of = |driver: &str| json!({ "selectors": [{ "cel": { "expression": format!("device.driver == '{driver}'") } }] });
        let classes = [of("gpu.nvidia.com"), json!({}), of("dra.net")];
        assert_eq!(classes.map(|class| may_select_gpus(&class)), [true, true, false]);
    }
}
