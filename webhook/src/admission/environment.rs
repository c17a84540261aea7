//! The variables that we give the user's containers. Their values come later, by annotation.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use common::keys::mark;
use common::request::Request;
use serde_json::{Value, json};

use super::containers::annotation_path;
use super::json::{self, list, text};
use super::patch::{Patch, Rendered};
use crate::jobs::variables;
use crate::settings::Settings;

static JOB_VARIABLES: LazyLock<BTreeMap<&str, Rendered>> = LazyLock::new(|| {
    variables::all_names().map(|name| (name, from_annotation(name, &format!("{}{name}", mark::ENV)))).collect()
});

fn from_annotation(name: &str, annotation: &str) -> Rendered {
    let field = json!({ "apiVersion": "v1", "fieldPath": annotation_path(annotation) });
    Rendered::of(&json!({ "name": name, "valueFrom": { "fieldRef": field } }))
}

pub struct Environment<'a> {
    /// Without one, the container gets no GPU and no job variables.
    pub request: Option<&'a Request>,
    pub settings: &'a Settings,
    pub additions: &'a mut Patch,
    pub warnings: &'a mut Vec<String>,
}

impl Environment<'_> {
    /// Ours come first, so that the user's can refer to them. A job variable that the user sets is left to the user.
    pub fn give_to(&mut self, container: &mut Value, path: &str) {
        let gpus = self.gpu_variables(container);
        let theirs: Vec<_> = list(&container["env"]).iter().map(|variable| text(&variable["name"])).collect();
        let names = self.request.into_iter().flat_map(variables::names);
        let missing = names.filter(|name| !theirs.contains(name));
        let ours = gpus.values().chain(missing.filter_map(|name| JOB_VARIABLES.get(name)));
        self.additions.prepend(&format!("{path}/env"), &container["env"], ours);
    }

    /// The container's share of the GPUs, or none: a CUDA image left to itself sees them all.
    fn gpu_variables(&mut self, container: &mut Value) -> BTreeMap<String, Rendered> {
        let name = text(&container["name"]).to_owned();
        let gpus = self.request.and_then(|request| request.gpus.as_ref());
        let mut ours = BTreeMap::new();
        for resource in &self.settings.gpu_resources {
            let variable = resource.variable.as_str();
            json::retain_items(container, &["env"], |theirs| {
                let clashes = theirs["name"] == variable;
                if clashes && theirs["value"] != resource.hidden() {
                    self.warnings.push(format!("{variable} of container {name} is ignored: Slurm's grant sets it"));
                }
                !clashes
            });
            let entry = match gpus.filter(|gpus| gpus.variable == variable).and_then(|gpus| gpus.shares.get(&name)) {
                Some(share) => from_annotation(variable, &share.annotation()),
                None => Rendered::of(&json!({ "name": variable, "value": resource.hidden() })),
            };
            ours.insert(variable.to_owned(), entry);
        }
        ours
    }
}
