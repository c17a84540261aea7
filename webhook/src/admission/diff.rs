//! The patch from one object to another. List items are matched by name, so that those that stay are untouched.

use std::borrow::Cow;
use std::fmt::Write;

use serde_json::{Map, Value};

use super::patch::Patch;

/// How far ahead an item's match is sought. It keeps a huge list from taking quadratic time.
const LOOKAHEAD: usize = 64;

pub fn patch(old: &Value, new: &Value) -> Patch {
    let mut differ = Differ::default();
    differ.compare(old, new);
    differ.operations
}

fn escaped(key: &str) -> Cow<'_, str> {
    if key.contains(['~', '/']) { key.replace('~', "~0").replace('/', "~1").into() } else { key.into() }
}

#[derive(Default)]
struct Differ {
    path: String,
    operations: Patch,
}

impl Differ {
    fn compare(&mut self, old: &Value, new: &Value) {
        if old != new {
            self.change(old, new);
        }
    }

    fn change(&mut self, old: &Value, new: &Value) {
        match (old, new) {
            (Value::Object(old), Value::Object(new)) => self.compare_objects(old, new),
            (Value::Array(old), Value::Array(new)) => self.compare_lists(old, new),
            _ => self.emit("replace", new),
        }
    }

    fn compare_objects(&mut self, old: &Map<String, Value>, new: &Map<String, Value>) {
        for key in old.keys().filter(|key| !new.contains_key(*key)) {
            self.within(escaped(key), |differ| differ.remove());
        }
        for (key, value) in new {
            match old.get(key) {
                Some(before) if before == value => {}
                Some(before) => self.within(escaped(key), |differ| differ.change(before, value)),
                None => self.within(escaped(key), |differ| differ.emit("add", value)),
            }
        }
    }

    fn compare_lists(&mut self, mut old: &[Value], new: &[Value]) {
        let same = |a: &Value, b: &Value| a.get("name").unwrap_or(a) == b.get("name").unwrap_or(b);
        for (index, item) in new.iter().enumerate() {
            self.within(index, |differ| match old.iter().take(LOOKAHEAD).position(|before| same(before, item)) {
                Some(skipped) => {
                    (0..skipped).for_each(|_| differ.remove());
                    differ.compare(&old[skipped], item);
                    old = &old[skipped + 1..];
                }
                None => differ.emit("add", item),
            });
        }
        self.within(new.len(), |differ| old.iter().for_each(|_| differ.remove()));
    }

    fn within(&mut self, segment: impl std::fmt::Display, work: impl FnOnce(&mut Self)) {
        let length = self.path.len();
        write!(self.path, "/{segment}").ok();
        work(self);
        self.path.truncate(length);
    }

    fn emit(&mut self, operation: &str, value: &Value) {
        self.operations.set(operation, &self.path, value);
    }

    fn remove(&mut self) {
        self.operations.remove(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn any_json() -> impl Strategy<Value = Value> {
        prop_oneof![Just(Value::Null), (0..3).prop_map(Value::from)].prop_recursive(4, 40, 5, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
                prop::collection::btree_map("name|a|~|/|~1", inner, 0..4).prop_map(|map| json!(map)),
            ]
        })
    }

    proptest! {
        #[test]
        fn the_patch_turns_the_old_into_the_new(mut old in any_json(), new in any_json()) {
            let operations: json_patch::Patch = serde_json::from_slice(&patch(&old, &new).to_json()).unwrap();
            json_patch::patch(&mut old, &operations).unwrap();
            prop_assert_eq!(old, new);
        }
    }

    #[test]
    fn an_item_put_first_is_one_operation() {
        let (theirs, ours) = (json!({ "name": "theirs", "x": 1 }), json!({ "name": "ours" }));
        let operations: Vec<Value> =
            serde_json::from_slice(&patch(&json!([theirs]), &json!([ours, theirs])).to_json()).unwrap();
        assert_eq!(operations, [json!({ "op": "add", "path": "/0", "value": ours })]);
    }
}
