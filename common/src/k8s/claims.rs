//! Tells a pod's claims for GPUs from those for other devices, such as a NIC. Only the API server knows what they select.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, Client};
use serde_json::Value;

use super::bypass::{DEVICE_CLASSES, resource_names};
use super::json::{list, text};
use crate::text::one_line;

pub const GROUP: &str = "resource.k8s.io";
/// From Kubernetes 1.34.
pub const VERSION: &str = "v1";
/// The newest first. A cluster serves one or two of them.
const VERSIONS: [&str; 4] = [VERSION, "v1beta2", "v1beta1", "v1alpha3"];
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

    /// With the version that served it. Nothing if it does not exist.
    async fn spec(&self, client: &Client, namespace: &str) -> kube::Result<Option<(&'static str, Value)>> {
        let (kind, name) = self.kind_and_name();
        let is_name = !name.is_empty()
            && name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte));
        for version in VERSIONS.into_iter().filter(|_| is_name) {
            let namespace = Some(namespace).filter(|_| !matches!(self, Self::Class(_)));
            match api_of_version(client, version, kind, namespace).get(name).await {
                // A version that is not served answers in plain text, with no reason.
                Err(kube::Error::Api(status)) if status.code == 404 => {}
                found => return Ok(Some((version, found?.data["spec"].take()))),
            }
        }
        Ok(None)
    }

    async fn purpose(&self, client: &Client, namespace: &str, mapped: &[&str]) -> kube::Result<Purpose> {
        let (mut classes, template) = match self {
            Self::Class(name) => (BTreeSet::from([name.clone()]), None),
            _ => match self.spec(client, namespace).await? {
                Some((version, spec)) => (
                    classes_in(spec.get("spec").unwrap_or(&spec)),
                    Some(spec).filter(|_| version == VERSION && matches!(self, Self::Template(_))),
                ),
                None => return Ok(Purpose::Missing),
            },
        };
        let template = template.filter(|_| mapped.iter().any(|class| classes.contains(*class)));
        classes.retain(|class| template.is_none() || !mapped.contains(&class.as_str()));
        let is_for_gpus = |name: &String| names_gpus(name) || mapped.contains(&name.as_str());
        if classes.len() > MOST_LOOKUPS || classes.iter().any(is_for_gpus) {
            return Ok(Purpose::OtherGpus);
        }
        for class in classes {
            match Self::Class(class).spec(client, namespace).await? {
                Some((_, spec)) if may_select_gpus(&spec) => return Ok(Purpose::OtherGpus),
                Some(_) => {}
                None => return Ok(Purpose::Missing),
            }
        }
        Ok(template.map_or(Purpose::OtherDevices, Purpose::SlurmsGpus))
    }
}

enum Purpose {
    /// With the template's `spec`. Any other devices in it are no GPUs.
    SlurmsGpus(Value),
    OtherGpus,
    OtherDevices,
    /// It, or a class that it names, does not exist yet.
    Missing,
}

/// A kind of `resource.k8s.io`, in the version in which we make claims.
pub fn api(client: &Client, kind: &str, namespace: Option<&str>) -> Api<DynamicObject> {
    api_of_version(client, VERSION, kind, namespace)
}

fn api_of_version(client: &Client, version: &str, kind: &str, namespace: Option<&str>) -> Api<DynamicObject> {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, version, kind));
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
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
    /// By name, the `spec` of each template whose GPUs Slurm can serve.
    pub templates: BTreeMap<String, Value>,
}

impl Known {
    /// `mapped` are the classes of `--gpu-device-classes`.
    pub async fn look_up(client: &Client, namespace: &str, pod: &Value, mapped: &[&str]) -> kube::Result<Self> {
        let mut known = Self::default();
        for claim in Claim::all_of(pod).into_iter().take(MOST_LOOKUPS) {
            match claim.purpose(client, namespace, mapped).await? {
                Purpose::SlurmsGpus(spec) => _ = known.templates.insert(claim.kind_and_name().1.to_owned(), spec),
                Purpose::OtherGpus => {}
                Purpose::OtherDevices => _ = known.other_devices.insert(claim),
                Purpose::Missing => _ = known.missing.insert(claim),
            }
        }
        Ok(known)
    }

    /// The pod's claims that may be for GPUs.
    pub fn suspects(&self, pod: &Value) -> impl Iterator<Item = Claim> {
        Claim::all_of(pod)
            .into_iter()
            .filter(|claim| !self.other_devices.contains(claim))
    }

    /// The same, in words.
    pub fn for_gpus(&self, pod: &Value) -> impl Iterator<Item = String> {
        self.suspects(pod).map(|claim| match self.missing.contains(&claim) {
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

pub fn names_gpus(text: &str) -> bool {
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
