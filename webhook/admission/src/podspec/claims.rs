//! Reads which GPUs a pod asks for by ResourceClaimTemplates, and refuses what Slurm could not honour.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use common::api::keys::Key;
use common::api::request::{GpuClaim, Share};
use common::k8s::claims::Known;
use common::text::one_line;
use serde_json::Value;

use super::json::{self, containers, list, text};
use crate::settings::{DeviceClass, Settings};

/// In bytes, for all of a pod's templates. They are kept in the shim's env.
const LARGEST: usize = 32 * 1024;
/// Kubernetes allocates no more to one claim.
const MOST_DEVICES: u32 = 32;

/// The GPUs of a pod's claims.
pub(crate) struct Claimed<'a> {
    pub class: &'a DeviceClass,
    pub count: u32,
    pub claims: Vec<GpuClaim>,
}

fn template_of<'a>(entry: &'a Value, known: &'a Known) -> Option<(&'a String, &'a Value)> {
    known
        .templates
        .get_key_value(entry["resourceClaimTemplateName"].as_str()?)
}

/// The pod without the claims that become a request to Slurm, for the checks that refuse all others.
pub(crate) fn without_served<'a>(pod: &'a Value, known: &Known) -> Cow<'a, Value> {
    let mut rest = Cow::Borrowed(pod);
    if !known.templates.is_empty() {
        json::retain_items(rest.to_mut(), &["spec", "resourceClaims"], |entry| {
            template_of(entry, known).is_none()
        });
    }
    rest
}

pub(crate) fn read<'a>(pod: &Value, known: &Known, settings: &'a Settings) -> Result<Option<Claimed<'a>>, String> {
    let (mut found, mut size) = (None::<Claimed<'a>>, 0);
    for entry in list(&pod["spec"]["resourceClaims"]) {
        let Some((name, template)) = template_of(entry, known) else {
            continue;
        };
        let refuse = |what: String| format!("the ResourceClaimTemplate {} {what}", one_line(name));
        size += template.to_string().len();
        if size > LARGEST {
            return Err(refuse(format!(
                "takes the pod's templates past {LARGEST} bytes: shorten it"
            )));
        }
        let (devices, mut requests) = (&template["spec"]["devices"], BTreeMap::new());
        for request in list(&devices["requests"]) {
            let Some((class, count)) = gpus_of(request, devices, settings).map_err(refuse)? else {
                continue;
            };
            let all = found.get_or_insert(Claimed {
                class,
                count: 0,
                claims: Vec::new(),
            });
            if all.class != class {
                let (own, other) = (&class.name, &all.class.name);
                return Err(refuse(format!("asks for {own} beside {other}: use one kind of GPU")));
            }
            requests.insert(text(&request["name"]).to_owned(), all.count..all.count + count);
            all.count += count;
        }
        if let Some(all) = &mut found {
            all.claims.push(GpuClaim {
                entry: text(&entry["name"]).to_owned(),
                template_name: Some(name.clone()),
                template: template.clone(),
                class: all.class.name.clone(),
                requests,
                name: String::new(),
            });
        }
    }
    Ok(found)
}

/// The class and count of a request for GPUs. Nothing if it is for other devices.
fn gpus_of<'a>(
    request: &Value,
    devices: &Value,
    settings: &'a Settings,
) -> Result<Option<(&'a DeviceClass, u32)>, String> {
    let class_of = |form: &Value| settings.gpu_device_classes.find(text(&form["deviceClassName"]));
    let refuse = |field, way_out: &str| {
        Err(format!(
            "has {field} for its GPUs, which Slurm cannot honour: {way_out}"
        ))
    };
    if list(&request["firstAvailable"])
        .iter()
        .any(|form| class_of(form).is_some())
    {
        return refuse("firstAvailable", "ask for one kind, under `exactly`");
    }
    let exactly = &request["exactly"];
    let Some(class) = class_of(exactly) else {
        return Ok(None);
    };
    let binds = |constraint: &Value| {
        let bound = list(&constraint["requests"]);
        bound.is_empty() || bound.contains(&request["name"])
    };
    let count = exactly["count"].as_u64().unwrap_or(1);
    if exactly["allocationMode"] == "All" {
        refuse("allocationMode: All", "give a count")
    } else if !list(&exactly["selectors"]).is_empty() {
        let way_out = format!("take them out, and name a type with {}", Key::GpuType.qualified());
        refuse("selectors", &way_out)
    } else if list(&devices["constraints"]).iter().any(binds) {
        refuse("constraints", "take them out, since Slurm picks the devices")
    } else if exactly["adminAccess"] == true {
        refuse(
            "adminAccess",
            "run such a pod outside Slurm, in a namespace of --guard-exempt-namespaces",
        )
    } else if !exactly["capacity"].is_null() {
        refuse("capacity", "take it out, or ask for shards and no claim")
    } else if !(1..=MOST_DEVICES.into()).contains(&count) {
        refuse("a count", &format!("use 1 to {MOST_DEVICES}"))
    } else {
        Ok(Some((class, count as u32)))
    }
}

impl Claimed<'_> {
    /// For each container, the GPUs from the first to the last that it names. The driver gives it only those.
    pub(crate) fn shares(&self, pod: &Value) -> BTreeMap<String, Share> {
        let share = |container: &Value| {
            let named = list(&container["resources"]["claims"]).iter();
            let ranges = Vec::from_iter(named.flat_map(|named| self.ranges_of(named)));
            let first = ranges.iter().map(|range| range.start).min()?;
            let count = ranges.iter().map(|range| range.end).max()? - first;
            Some((text(&container["name"]).to_owned(), Share { first, count, asked: 0 }))
        };
        containers(pod).filter_map(share).collect()
    }

    fn ranges_of(&self, named: &Value) -> impl Iterator<Item = &Range<u32>> {
        let claims = self.claims.iter().filter(|claim| named["name"] == claim.entry);
        let wanted = text(&named["request"]);
        let requests = claims.flat_map(|claim| &claim.requests);
        requests.filter_map(move |(name, range)| (wanted.is_empty() || wanted == name).then_some(range))
    }
}
