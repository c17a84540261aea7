//! What each life is made of, and what is done to it. Both follow from the seed and the life's number.

use fastrand::Rng;
use serde_json::json;

use super::deck::deal;
use super::{AGENT_NODE, Depth, KILL_WAIT, Run};
use crate::{PodSpec, pod};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Shape {
    PlacedByKubernetes,
    PlacedBySlurm,
    Gang,
    GangWithLightHead,
    GangOnOneNode,
    GangOfTwoEachNode,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    Finish,
    /// It runs for longer than a long outage.
    FinishLate,
    DeleteEarly,
    Delete,
    ForceDelete,
    Cancel,
    /// While a `postStart` hook runs that outlasts `KillWait`.
    CancelInHook,
    KillShim,
    KillSandbox,
    EditGrant,
    /// All its processes are killed while the API server is down, which leaves its job to the keeper's lease.
    Orphan,
}

pub struct Workload {
    /// What starts the name of its job.
    pub title: String,
    pub shape: Shape,
    pub fate: Fate,
    /// Whose own account it runs under.
    pub owner: Option<String>,
    /// With the number of GPUs that each asks for.
    pub pods: Vec<(PodSpec, u32)>,
}

fn shapes() -> Vec<Shape> {
    use Shape::*;
    let gangs = [Gang, GangWithLightHead, GangOnOneNode, GangOfTwoEachNode];
    [&[PlacedByKubernetes; 12][..], &[PlacedBySlurm; 7], &gangs].concat()
}

fn fates(depth: Depth) -> Vec<Fate> {
    use Fate::*;
    let stops = [DeleteEarly, Delete, ForceDelete, Cancel, Cancel, KillSandbox];
    let slow: &[_] = if depth == Depth::Full {
        &[FinishLate, CancelInHook]
    } else {
        &[]
    };
    [&[Finish; 4][..], &[KillShim, EditGrant], &stops, slow].concat()
}

pub fn workload(run: &Run<'_>, number: usize, rng: &mut Rng) -> Workload {
    let (seed, depth, title) = (run.plan.seed, run.plan.depth, format!("life-{number}"));
    let fate = deal(&fates(depth), seed + 1, number);
    let shape = match deal(&shapes(), seed + 2, number) {
        // The hook is promised only beside the agent, and a gang has members elsewhere.
        Shape::Gang | Shape::GangWithLightHead | Shape::GangOfTwoEachNode if fate == Fate::CancelInHook => {
            Shape::GangOnOneNode
        }
        shape => shape,
    };
    let seconds = match (fate, depth) {
        (Fate::Finish | Fate::EditGrant | Fate::KillShim, _) => rng.u64(1..5),
        (Fate::FinishLate, _) => KILL_WAIT + 20,
        // Within `KillWait`, so that a starved machine which is slow to stop it makes no overlap.
        (_, Depth::Light) => 12,
        (_, Depth::Full) => 180,
    };
    let gpus = match fate {
        Fate::Cancel | Fate::CancelInHook => rng.choice([0, 1, 1, 1, 2]),
        Fate::FinishLate => rng.choice([0, 0, 0, 1]),
        _ => rng.choice([0, 0, 0, 0, 0, 1, 1, 1, 2]),
    }
    .unwrap();
    let (members, per_node) = match shape {
        Shape::PlacedByKubernetes | Shape::PlacedBySlurm => (vec![gpus], 1),
        Shape::Gang => (vec![gpus; 2], 1),
        Shape::GangWithLightHead => (vec![0, 1, 1], 1),
        Shape::GangOnOneNode => (vec![gpus.min(1); 2], 2),
        Shape::GangOfTwoEachNode => (vec![gpus.min(1); 4], 2),
    };
    let (stubborn, slow_to_stop) = (rng.bool(), rng.u32(..6) == 0);
    let hook = |name: &str| json!({ "lifecycle": { name: { "exec": { "command": ["sleep", (KILL_WAIT + 15).to_string()] } } } });
    let member = |(rank, gpus): (usize, &u32)| {
        let mut spec = app(run, &format!("{title}-{rank}"), seconds, stubborn).gpus(*gpus);
        if shape == Shape::PlacedBySlurm {
            spec = spec.by_slurm();
        } else if members.len() > 1 {
            spec = spec.key("gang", &title).key("gang-size", &members.len().to_string());
            spec = spec.key("gang-pods-per-node", &per_node.to_string());
        }
        if fate == Fate::CancelInHook {
            spec = spec.container(hook("postStart")).on(AGENT_NODE);
        } else if slow_to_stop {
            spec = spec.container(hook("preStop"));
        }
        (spec, *gpus)
    };
    Workload {
        pods: members.iter().enumerate().map(member).collect(),
        owner: deal(&[true, false, false], seed + 3, number).then(|| rng.choice(&run.owners).unwrap().clone()),
        title: if members.len() > 1 { title } else { format!("{title}-0") },
        shape,
        fate,
    }
}

pub fn orphan(run: &Run<'_>, title: String, node: &str) -> Workload {
    Workload {
        pods: vec![(app(run, &title, 600, true).on(node), 0)],
        owner: None,
        title,
        shape: Shape::PlacedByKubernetes,
        fate: Fate::Orphan,
    }
}

/// It outlasts a suspension that begins with it.
pub fn witness(run: &Run<'_>, title: String, node: &str) -> Workload {
    Workload {
        pods: vec![(app(run, &title, 28, true).on(node), 0)],
        fate: Fate::Finish,
        ..orphan(run, title, node)
    }
}

fn app(run: &Run<'_>, name: &str, seconds: u64, stubborn: bool) -> PodSpec {
    let field = |name, path| json!({ "name": name, "valueFrom": { "fieldRef": { "fieldPath": path } } });
    let host = |name, path: &str| json!({ "name": name, "hostPath": { "path": path } });
    pod(name)
        .spec(json!({ "terminationGracePeriodSeconds": 3, "volumes": [host("soak", &run.dir), host("usr", "/usr")] }))
        .container(json!({
            "command": ["sh", "/soak/app.sh", seconds.to_string(), if stubborn { "stubborn" } else { "polite" }],
            "env": [field("POD", "metadata.uid"), field("NODE", "spec.nodeName"), { "name": "NVIDIA_VISIBLE_DEVICES", "value": "all" }],
            "volumeMounts": [{ "name": "soak", "mountPath": "/soak" }, { "name": "usr", "mountPath": "/host", "readOnly": true }],
        }))
}
