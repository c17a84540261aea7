//! The requests and limits of the containers that we add.

use common::units::quantity::Quantity;
use serde_json::{Value, json};

use crate::LimitRange;
use crate::limit_range::Bounds;
use crate::podspec::json::{self, containers, entries};
use crate::podspec::resources;

const MIB: u128 = 1000 << 20;
/// A limit of ours on it would cap the whole pod's, so we set none, and keep what a policy gives every container.
const STORAGE: &str = "ephemeral-storage";

/// In thousandths. To the kubelet, 0 is none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Amounts {
    request: u128,
    limit: u128,
}

struct Need {
    resource: &'static str,
    usual: Amounts,
    /// Where the request must equal the limit.
    equal: u128,
    /// The largest request that is kept. Neither Slurm nor a rule counts ours, so more would let a tenant fill a node.
    largest: u128,
    show: fn(u128) -> String,
}

const NEEDS: [Need; 2] = [
    Need {
        resource: "cpu",
        usual: Amounts {
            request: 10,
            limit: 200,
        },
        equal: 100,
        largest: 1000,
        show: |cpu| format!("{cpu}m"),
    },
    Need {
        resource: "memory",
        usual: Amounts {
            request: 16 * MIB,
            limit: 64 * MIB,
        },
        equal: 32 * MIB,
        largest: 1024 * MIB,
        show: bytes,
    },
];

/// In words, for a warning.
pub(crate) fn usual_limits() -> String {
    let [cpu, memory] = NEEDS.map(|need| (need.show)(need.usual.limit));
    format!("{cpu} of CPU and {memory}")
}

fn bytes(thousandths: u128) -> String {
    match thousandths % MIB {
        0 => format!("{}Mi", thousandths / MIB),
        _ => thousandths.div_ceil(1000).to_string(),
    }
}

/// `earlier` holds the resources that the container had when the pod came to us.
pub(crate) fn choose(pod: &Value, earlier: &Value, range: &LimitRange) -> Value {
    let mut chosen = harmless(earlier).unwrap_or_else(|| usual(pod));
    // Under a maximum for the pod every container has a limit, and a default for ours could take the pod above it.
    let is_bounded = |bounds: &Bounds| bounds.pod_max.is_some() && bounds.ratio.is_none();
    for (name, bounds) in range
        .0
        .iter()
        .filter(|(name, bounds)| *name != STORAGE || is_bounded(bounds))
    {
        let amount = |kind: &str| {
            resources::quantity(&chosen[kind][name])
                .unwrap_or_default()
                .thousandths()
        };
        let present = Amounts {
            request: amount("requests"),
            limit: amount("limits"),
        };
        // A range wants a value for all that it names, and its default could be a device.
        let [request, limit] = NEEDS.iter().find(|need| need.resource == name).map_or_else(
            || [if name == STORAGE { bounds.min.whole() } else { 0 }; 2].map(|amount| amount.to_string()),
            |need| {
                let fitted = need.fit(present, bounds, resources::ceiling(&pod["spec"], name));
                [fitted.request, fitted.limit].map(need.show)
            },
        );
        *json::make(&mut chosen, &["requests", name]) = request.into();
        *json::make(&mut chosen, &["limits", name]) = limit.into();
    }
    chosen
}

/// Without the devices and claims, which would be a way past Slurm.
fn harmless(earlier: &Value) -> Option<Value> {
    let mut kept = json!({});
    for kind in ["requests", "limits"] {
        for name in ["cpu", "memory", STORAGE]
            .into_iter()
            .filter(|name| !earlier[kind][name].is_null())
        {
            *json::make(&mut kept, &[kind, name]) = earlier[kind][name].clone();
        }
    }
    let is_sized = entries(&kept).next().is_some();
    let holder = json::object([("resources", kept.clone())]);
    let is_small =
        |need: &Need| resources::requested(&holder, need.resource).is_none_or(|it| it.thousandths() <= need.largest);
    (is_sized && NEEDS.iter().all(is_small)).then_some(kept)
}

/// A quota wants requests and limits on every container, and a Guaranteed pod wants them equal.
fn usual(pod: &Value) -> Value {
    if entries(&pod["spec"]["resources"]).next().is_some() {
        // The pod's own budget covers us, and adding to the containers' sum could exceed it.
        return json!({});
    }
    let is_guaranteed = containers(pod).all(resources::is_guaranteed);
    let each = |pick: fn(Amounts) -> u128| -> Value {
        let amount = |need: &Need| (need.show)(if is_guaranteed { need.equal } else { pick(need.usual) });
        NEEDS.iter().map(|need| (need.resource, amount(need))).collect()
    };
    json::object([
        ("requests", each(|usual| usual.request)),
        ("limits", each(|usual| usual.limit)),
    ])
}

impl Need {
    /// The nearest amounts that the bounds allow, beside the user's containers, which come to `theirs`.
    fn fit(&self, present: Amounts, bounds: &Bounds, theirs: Quantity) -> Amounts {
        let [max, pod_max] = [bounds.max, bounds.pod_max].map(|max| max.map_or(u128::MAX, Quantity::thousandths));
        // Our two containers run together before the user's do.
        let room = pod_max.saturating_sub(theirs.thousandths()).min(pod_max / 2);
        let min = bounds.min.thousandths();
        if min == 0 && bounds.ratio.is_none() && (present == Amounts::default() || room < self.usual.request) {
            return Amounts::default();
        }
        // The API server compares ratios as floats, so one that is met exactly may fail.
        let is_too_wide = |ratio: Quantity| {
            present.limit == 0
                || present.limit.saturating_mul(1000) >= present.request.saturating_mul(ratio.thousandths())
        };
        let must_be_equal = bounds.ratio.is_some_and(is_too_wide);
        let limit = if must_be_equal || present.limit == 0 {
            self.equal
        } else {
            present.limit
        };
        let limit = limit.min(max).min(room.max(self.usual.request)).max(min);
        Amounts {
            request: if must_be_equal {
                limit
            } else {
                present.request.max(min).min(limit)
            },
            limit,
        }
    }
}
