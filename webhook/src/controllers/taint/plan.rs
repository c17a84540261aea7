//! Which taints a node should have. An annotation records the one that is ours, so that no other is ever removed.

use common::api::keys::node::{GUARD_TAINT, USUAL_TAINT};
use k8s_openapi::api::core::v1::{self as core, Taint};
use serde_json::{Value, json};

const NO_SCHEDULE: &str = "NoSchedule";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodeTaints {
    pub name: String,
    version: Option<String>,
    taints: Vec<Taint>,
    /// The key of ours.
    recorded: Option<String>,
}

impl NodeTaints {
    pub fn read(node: core::Node) -> Option<Self> {
        Some(Self {
            name: node.metadata.name?,
            version: node.metadata.resource_version,
            taints: node.spec.unwrap_or_default().taints.unwrap_or_default(),
            recorded: node.metadata.annotations.unwrap_or_default().remove(GUARD_TAINT),
        })
    }

    /// The node with our taint of this key, or with none of ours.
    pub fn guarded_by(&self, key: Option<&str>) -> Self {
        let mut node = self.clone();
        if let Some(old) = node.recorded.take_if(|old| Some(old.as_str()) != key) {
            node.taints.retain(|taint| !is_like_ours(taint, &old));
        }
        let Some(key) = key else { return node };
        let keeps_pods_off = |taint: &Taint| taint.key == key && taint.effect != "PreferNoSchedule";
        let is_ours = if node.taints.iter().any(keeps_pods_off) {
            // A taint in our own prefix is ours, whoever put it there.
            (node.recorded.is_some() || key == USUAL_TAINT) && node.taints.iter().any(|it| is_like_ours(it, key))
        } else {
            node.taints.push(ours(key));
            true
        };
        node.recorded = is_ours.then(|| key.to_owned());
        node
    }

    /// The node as uninstalling leaves it. The usual taint goes too where no leader has adopted it.
    pub fn uninstalled(&self) -> Self {
        let mut node = self.guarded_by(None);
        node.taints.retain(|taint| !is_like_ours(taint, USUAL_TAINT));
        node
    }

    /// A merge patch that makes the node so. It replaces the whole list, so it fails if the node has changed since.
    pub fn patch(&self) -> Value {
        json!({
            "metadata": { "resourceVersion": self.version, "annotations": { GUARD_TAINT: self.recorded } },
            "spec": { "taints": self.taints },
        })
    }
}

pub fn ours(key: &str) -> Taint {
    Taint {
        key: key.to_owned(),
        effect: NO_SCHEDULE.to_owned(),
        ..Taint::default()
    }
}

fn is_like_ours(taint: &Taint, key: &str) -> bool {
    taint.key == key && taint.effect == NO_SCHEDULE && taint.value.as_deref().is_none_or(str::is_empty)
}

#[cfg(test)]
mod tests {
    use super::*;

    const USUAL: &str = "k8s-slurm-injector/shared:NoSchedule";

    /// The taints are written as for `kubectl taint`.
    fn node(taints: &[&str], recorded: Option<&str>) -> NodeTaints {
        let taint = |text: &&str| {
            let (pair, effect) = text.split_once(':').unwrap();
            let mut pair = pair.split('=').map(str::to_owned);
            Taint {
                key: pair.next().unwrap(),
                value: pair.next(),
                effect: effect.into(),
                ..Taint::default()
            }
        };
        NodeTaints {
            taints: taints.iter().map(taint).collect(),
            recorded: recorded.map(Into::into),
            ..NodeTaints::default()
        }
    }

    #[test]
    fn our_taint_comes_and_goes_beside_the_others() {
        let bare = node(&["gpu:NoSchedule", "a:PreferNoSchedule"], None);
        let guarded = node(&["gpu:NoSchedule", "a:PreferNoSchedule", "a:NoSchedule"], Some("a"));
        assert_eq!(bare.guarded_by(Some("a")), guarded);
        assert_eq!(guarded.guarded_by(Some("a")), guarded);
        assert_eq!([guarded.guarded_by(None), guarded.uninstalled()], [bare.clone(), bare]);
    }

    #[test]
    fn a_taint_that_was_taken_off_comes_back_and_a_new_key_replaces_the_old() {
        let guarded = node(&["a:NoSchedule"], Some("a"));
        assert_eq!(node(&[], Some("a")).guarded_by(Some("a")), guarded);
        assert_eq!(guarded.guarded_by(Some("b")), node(&["b:NoSchedule"], Some("b")));
    }

    #[test]
    fn a_sites_own_taint_serves_the_guard_and_is_never_removed() {
        for taint in ["a:NoSchedule", "a=gpu:NoSchedule", "a:NoExecute"] {
            let own = node(&[taint], None);
            assert_eq!(own.guarded_by(Some("a")), own);
            assert_eq!(own.uninstalled(), own);
        }
        let (overwritten, own) = (
            node(&["a=gpu:NoSchedule"], Some("a")),
            node(&["a=gpu:NoSchedule"], None),
        );
        assert_eq!(overwritten.guarded_by(Some("a")), own);
        assert_eq!(overwritten.guarded_by(None), own);
    }

    #[test]
    fn the_usual_taint_is_adopted_once_slurm_knows_the_node() {
        let by_hand = node(&[USUAL], None);
        assert_eq!(by_hand.guarded_by(None), by_hand);
        assert_eq!(by_hand.guarded_by(Some(USUAL_TAINT)), node(&[USUAL], Some(USUAL_TAINT)));
        assert_eq!(by_hand.uninstalled(), node(&[], None));
    }
}
