//! A JSON patch, written straight as text. Building it as a tree would take longer than all the rest of a review.

use serde::Serialize;
use serde_json::Value;

use super::json::list;

#[derive(Debug, Default)]
pub struct Patch {
    /// Each with a comma before it.
    operations: Vec<u8>,
}

/// A value that is JSON already, so that what is the same for every pod is written once.
#[derive(Debug, Clone)]
pub struct Rendered(Vec<u8>);

impl Rendered {
    pub fn of(value: &impl Serialize) -> Self {
        Self(serde_json::to_vec(value).unwrap_or_default())
    }

    /// The names must need no escaping.
    pub fn object<'a>(fields: impl IntoIterator<Item = (&'static str, &'a Self)>) -> Self {
        let mut text = Vec::with_capacity(2 << 10);
        text.push(b'{');
        for (index, (name, value)) in fields.into_iter().enumerate() {
            for part in [if index > 0 { ",\"" } else { "\"" }, name, "\":"] {
                text.extend_from_slice(part.as_bytes());
            }
            text.extend_from_slice(&value.0);
        }
        text.push(b'}');
        Self(text)
    }
}

impl Patch {
    /// With room for a usual injection.
    pub fn roomy() -> Self {
        Self { operations: Vec::with_capacity(8 << 10) }
    }

    pub fn is_empty(&self) -> bool {
        self.operations.is_empty()
    }

    pub fn to_json(&self) -> Vec<u8> {
        [b"[", self.operations.get(1..).unwrap_or_default(), b"]"].concat()
    }

    pub fn then(mut self, later: &Self) -> Self {
        self.operations.extend_from_slice(&later.operations);
        self
    }

    pub fn remove(&mut self, path: &str) {
        self.begin("remove", path);
        self.operations.push(b'}');
    }

    pub fn set(&mut self, operation: &str, path: &str, value: &impl Serialize) {
        self.with_value(operation, path, |text| drop(serde_json::to_writer(text, value)));
    }

    /// Puts items at the start of the list at `path`, which is `present` so far.
    pub fn prepend<'a>(&mut self, path: &str, present: &Value, items: impl IntoIterator<Item = &'a Rendered>) {
        if list(present).is_empty() {
            return self.with_value("add", path, |text| {
                text.push(b'[');
                for (index, item) in items.into_iter().enumerate() {
                    text.extend((index > 0).then_some(b','));
                    text.extend_from_slice(&item.0);
                }
                text.push(b']');
            });
        }
        for (index, item) in items.into_iter().enumerate() {
            self.with_value("add", &format!("{path}/{index}"), |text| text.extend_from_slice(&item.0));
        }
    }

    fn begin(&mut self, operation: &str, path: &str) {
        for part in [r#",{"op":""#, operation, r#"","path":"#] {
            self.operations.extend_from_slice(part.as_bytes());
        }
        serde_json::to_writer(&mut self.operations, path).ok();
    }

    fn with_value(&mut self, operation: &str, path: &str, write: impl FnOnce(&mut Vec<u8>)) {
        self.begin(operation, path);
        self.operations.extend_from_slice(br#","value":"#);
        write(&mut self.operations);
        self.operations.push(b'}');
    }
}
