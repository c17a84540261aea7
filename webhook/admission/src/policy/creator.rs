//! Who made a pod. A controller's request says nothing of that, so a workload's template carries a stamp.
//!
//! A stamp cannot be forged, since it is sealed. A copy gains nothing: on a template it is replaced, on a pod it is
//! believed only from a controller, and it is good for one workload of one namespace.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;
use ring::hmac;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::podspec::json::{list, text};
use crate::rules::{Creator, Secret};
use crate::{AdmissionInputs, AdmissionRequest};

/// Not under our keys' prefix, which would make each stamped pod call the webhook.
pub const STAMP: &str = "k8s-slurm-injector.io/creator";
/// Controllers name what they make after the workload, but cut a long name short.
const STEM: usize = 40;

#[derive(Serialize, Deserialize)]
struct Stamp {
    #[serde(flatten)]
    creator: Creator,
    workload: String,
    seal: String,
}

impl Stamp {
    fn sealed_text(&self, namespace: &str) -> String {
        json!([
            STAMP,
            namespace,
            self.workload,
            self.creator.username,
            self.creator.groups
        ])
        .to_string()
    }
}

fn key(secret: &Secret) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, secret.0.as_bytes())
}

/// The same for the same user and workload, so that a rollback finds its old ReplicaSet.
pub(crate) fn stamp(review: &AdmissionRequest, secret: &Secret) -> String {
    let mut creator = review.user_info.clone();
    creator.groups.sort();
    let metadata = &review.object["metadata"];
    let name = Some(text(&metadata["name"]))
        .filter(|name| !name.is_empty())
        .unwrap_or(text(&metadata["generateName"]));
    let mut stamp = Stamp {
        creator,
        workload: name.chars().take(STEM).collect(),
        seal: String::new(),
    };
    stamp.seal = BASE64.encode(hmac::sign(
        &key(secret),
        stamp.sealed_text(&review.namespace).as_bytes(),
    ));
    json!(stamp).to_string()
}

pub(crate) fn is_controller(review: &AdmissionRequest, inputs: &AdmissionInputs<'_>) -> bool {
    let user = &review.user_info.username;
    // We make the Jobs of MiniClusters.
    let is_us = || *user == format!("system:serviceaccount:{}:{}", inputs.own_namespace, common::api::NAME);
    inputs.settings.rules.controllers().any(|controller| controller == user) || is_us()
}

fn verified(pod: &Value, review: &AdmissionRequest, inputs: &AdmissionInputs<'_>) -> Option<Stamp> {
    let stamp: Stamp = serde_json::from_str(pod["metadata"]["annotations"][STAMP].as_str()?).ok()?;
    let (sealed, seal) = (stamp.sealed_text(&review.namespace), BASE64.decode(&stamp.seal).ok()?);
    hmac::verify(&key(&inputs.rules.secret), sealed.as_bytes(), &seal).ok()?;
    Some(stamp)
}

/// The creator that a stored template names.
pub(crate) fn recorded(template: &Value, review: &AdmissionRequest, inputs: &AdmissionInputs<'_>) -> Option<Creator> {
    verified(template, review, inputs).map(|stamp| stamp.creator)
}

/// The creator of the pod or the template that a request brings.
pub(crate) fn of<'a>(pod: &Value, review: &'a AdmissionRequest, inputs: &AdmissionInputs<'_>) -> Cow<'a, Creator> {
    let stamped = || {
        let stamp = verified(pod, review, inputs)?;
        text(&controller_of(&review.object)?["name"])
            .starts_with(&stamp.workload)
            .then_some(stamp.creator)
    };
    is_controller(review, inputs)
        .then(stamped)
        .flatten()
        .map_or(Cow::Borrowed(&review.user_info), Cow::Owned)
}

pub(crate) fn controller_of(object: &Value) -> Option<&Value> {
    list(&object["metadata"]["ownerReferences"])
        .iter()
        .find(|owner| owner["controller"] == true)
}
