//! A TrainJob has no pod templates. Its keys reach its JobSet's own metadata by a patch to its runtime.

use common::api::keys::Key;
use serde_json::{Value, json};

use crate::podspec::json::{self, list};
use crate::podspec::keys::{Keys, complaint};
use crate::podspec::request::accepts;
use crate::{Denial, Settings, inheritance};

const PATCHES: [&str; 2] = ["spec", "runtimePatches"];
const MANAGER: &str = "k8s-slurm-injector.io/keys";

pub(crate) fn hand_down(keys: Keys, job: &mut Value, old: &Value, settings: &Settings) -> Result<(), Denial> {
    let place_in = |job: &Value| {
        list(json::at(job, &PATCHES))
            .iter()
            .position(|it| it["manager"] == MANAGER)
    };
    if !old.is_null() {
        // Trainer refuses a change to the patches of a job that runs, and a manifest that is applied again lacks ours.
        if let (Some(place), None) = (place_in(old), place_in(job)) {
            let patches = json::make_list(job, &PATCHES);
            patches.insert(place.min(patches.len()), json::at(old, &PATCHES)[place].clone());
        }
        return Ok(());
    }
    let wrong = Key::ALL.iter().find_map(|&key| {
        let value = keys.get(key).filter(|value| !accepts(key, value, settings))?;
        Some(complaint(key, value, key.allowed()))
    });
    if let Some(problem) = wrong.filter(|_| keys.switch() != Some(false)) {
        return Err(Denial::Invalid(problem));
    }
    if !keys.is_empty() && place_in(job).is_none() {
        // The first, so that the user's own patches win.
        json::make_list(job, &PATCHES).insert(0, json!({ "manager": MANAGER }));
    }
    if let Some(patch) = place_in(job).and_then(|place| json::find(job, &PATCHES)?.get_mut(place)) {
        inheritance::hand_down(keys, json::make(patch, &["trainingRuntimeSpec", "template"]));
    }
    Ok(())
}
