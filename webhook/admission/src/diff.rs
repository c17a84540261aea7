//! The patch from one object to another.
//!
//! `json_patch::diff` compares lists by position, so an item that is put first would rewrite all the others. Here
//! items are matched by name, and those that stay are untouched.

use json_patch::jsonptr::PointerBuf;
use json_patch::{AddOperation, PatchOperation, RemoveOperation, ReplaceOperation};
use serde_json::{Map, Value};

/// How far ahead an item's match is sought. It keeps a huge list from taking quadratic time.
const LOOKAHEAD: usize = 64;

#[derive(Debug, Default)]
pub struct Patch(Vec<PatchOperation>);

/// It takes `new` apart, so that what was added need not be copied.
pub(super) fn patch(old: &Value, new: Value) -> Patch {
    let mut patch = Patch::default();
    patch.compare(&PointerBuf::new(), old, new);
    patch
}

impl Patch {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(&self.0).unwrap_or_default()
    }

    fn compare(&mut self, path: &PointerBuf, old: &Value, new: Value) {
        match (old, new) {
            (Value::Object(old), Value::Object(new)) => self.compare_objects(path, old, new),
            (Value::Array(old), Value::Array(new)) => self.compare_lists(path, old, new),
            (_, value) if *old == value => {}
            (_, value) => self.0.push(PatchOperation::Replace(ReplaceOperation {
                path: path.clone(),
                value,
            })),
        }
    }

    fn compare_objects(&mut self, path: &PointerBuf, old: &Map<String, Value>, new: Map<String, Value>) {
        for key in old.keys().filter(|key| !new.contains_key(*key)) {
            self.remove(&path.with_trailing_token(key), 1);
        }
        for (key, value) in new {
            match old.get(&key) {
                Some(before) if *before == value => {}
                Some(before) => self.compare(&path.with_trailing_token(key), before, value),
                None => self.add(path.with_trailing_token(key), value),
            }
        }
    }

    fn compare_lists(&mut self, path: &PointerBuf, mut old: &[Value], new: Vec<Value>) {
        let same = |a: &Value, b: &Value| a.get("name").unwrap_or(a) == b.get("name").unwrap_or(b);
        let length = new.len();
        for (index, item) in new.into_iter().enumerate() {
            let path = path.with_trailing_token(index);
            match old.iter().take(LOOKAHEAD).position(|before| same(before, &item)) {
                Some(skipped) => {
                    self.remove(&path, skipped);
                    self.compare(&path, &old[skipped], item);
                    old = &old[skipped + 1..];
                }
                None => self.add(path, item),
            }
        }
        self.remove(&path.with_trailing_token(length), old.len());
    }

    fn add(&mut self, path: PointerBuf, value: Value) {
        self.0.push(PatchOperation::Add(AddOperation { path, value }));
    }

    fn remove(&mut self, path: &PointerBuf, times: usize) {
        self.0
            .extend((0..times).map(|_| PatchOperation::Remove(RemoveOperation { path: path.clone() })));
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
            let operations: json_patch::Patch = serde_json::from_slice(&patch(&old, new.clone()).to_json()).unwrap();
            json_patch::patch(&mut old, &operations).unwrap();
            prop_assert_eq!(old, new);
        }
    }

    #[test]
    fn an_item_put_first_is_one_operation() {
        let (theirs, ours) = (json!({ "name": "theirs", "x": 1 }), json!({ "name": "ours" }));
        let operations: Vec<Value> =
            serde_json::from_slice(&patch(&json!([theirs]), json!([ours, theirs])).to_json()).unwrap();
        assert_eq!(operations, [json!({ "op": "add", "path": "/0", "value": ours })]);
    }
}
