//! Copies an object's own keys to its templates, and records which, so that an update can take them back.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::podspec::json::{self, text};
use crate::podspec::keys::{INHERITED, Keys};

const ANNOTATIONS: [&str; 2] = ["metadata", "annotations"];

/// The keys that were copied to this template.
pub(crate) fn recorded(heir: &Value) -> Keys {
    let copied: Value = serde_json::from_str(text(&json::at(heir, &ANNOTATIONS)[INHERITED])).unwrap_or_default();
    Keys::of_metadata(&json::object([("annotations", copied)]))
}

/// Gives a template those of `outer` that it does not set itself, in place of those that it was given before.
pub(crate) fn hand_down(outer: Keys, heir: &mut Value) {
    if let Some(Value::Object(annotations)) = json::find(heir, &ANNOTATIONS)
        && let Some(record) = annotations.remove(INHERITED)
    {
        let copied: BTreeMap<String, Value> = serde_json::from_str(text(&record)).unwrap_or_default();
        annotations.retain(|name, value| copied.get(name) != Some(value));
    }
    let taken = Keys::of_pod(heir).inherit(outer).into_iter();
    let copied = Map::from_iter(taken.map(|(key, value)| (key.qualified(), value.into())));
    if !copied.is_empty() {
        let annotations = json::make_object(heir, &ANNOTATIONS);
        annotations.extend(copied.clone());
        annotations.insert(INHERITED.to_owned(), Value::Object(copied).to_string().into());
    }
}
