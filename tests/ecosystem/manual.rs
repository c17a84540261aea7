//! Reads the recipes from `docs/recipes.md`.

use serde_json::{Value, json};
use slurm_injector_tests::repository;

/// See `stand-in/`.
pub const IMAGE: &str = "lab.local/stand-in:1";

/// The first block of this language under the heading, as it is written.
pub fn block(heading: &str, language: &str) -> String {
    let page = std::fs::read_to_string(repository().join("docs/recipes.md")).unwrap();
    let section = page.split("\n## ").find(|it| it.lines().next() == Some(heading));
    let mut blocks = section.expect(heading).split("```").skip(1).step_by(2);
    let block = blocks.find_map(|block| block.strip_prefix(language));
    block.expect(language).to_owned()
}

/// All of a recipe's objects, as a List.
pub fn whole_recipe(heading: &str) -> Value {
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&block(heading, "yaml")).unwrap();
    objects.iter_mut().for_each(fit_to_the_lab);
    json!({ "apiVersion": "v1", "kind": "List", "items": objects })
}

/// A recipe's first object, which is the one that makes pods.
pub fn recipe(heading: &str) -> Value {
    whole_recipe(heading)["items"][0].take()
}

/// The lab can pull no image, and its nodes have only the machine's memory.
pub fn fit_to_the_lab(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(fit_to_the_lab),
        Value::Object(fields) => {
            for (name, value) in fields {
                let gibibytes = value.as_str().and_then(|it| it.strip_suffix("Gi")?.parse::<u32>().ok());
                match (name.as_str(), gibibytes) {
                    ("image", _) => *value = IMAGE.into(),
                    ("memory", Some(amount)) => *value = format!("{}Mi", amount * 64).into(),
                    _ => fit_to_the_lab(value),
                }
            }
        }
        _ => {}
    }
}
