//! Copies an object's own keys to its templates, and records which, so that an update can take them back.

use std::collections::BTreeMap;

use common::api::keys::Key;
use serde_json::{Map, Value};

use crate::podspec::json::{self, text};
use crate::podspec::keys::{INHERITED, Keys};

const ANNOTATIONS: [&str; 2] = ["metadata", "annotations"];

/// Gives a template those of `outer` that it does not set itself, in place of those that it was given before.
pub(crate) fn hand_down(outer: Keys, heir: &mut Value) {
    if let Some(Value::Object(annotations)) = json::find(heir, &ANNOTATIONS)
        && let Some(record) = annotations.remove(INHERITED)
    {
        let copied: BTreeMap<String, Value> = serde_json::from_str(text(&record)).unwrap_or_default();
        annotations.retain(|name, value| copied.get(name) != Some(value));
    }
    record(Keys::of_pod(heir).inherit(outer), heir);
}

/// Writes keys to a template, with the record that they are not the user's own.
pub(crate) fn record(keys: Vec<(Key, String)>, heir: &mut Value) {
    let copied = Map::from_iter(keys.into_iter().map(|(key, value)| (key.qualified(), value.into())));
    if !copied.is_empty() {
        let annotations = json::make_object(heir, &ANNOTATIONS);
        annotations.extend(copied.clone());
        annotations.insert(INHERITED.to_owned(), Value::Object(copied).to_string().into());
    }
}
