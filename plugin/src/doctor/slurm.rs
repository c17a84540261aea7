//! The checks of what `scontrol` shows.

use std::collections::BTreeSet;

use common::api::inspection::{Checkup, NodeMapping, SlurmFacts};
use common::api::keys::node::SLURM_NAME;
use common::budget::Budget;
use common::text::count;

use super::finding::{Finding, release, some_of};

/// The first with `srun --overlap`.
const OLDEST: (u32, u32) = (20, 11);
const OLDEST_TESTED: (u32, u32) = (22, 5);
/// A grace period below this is too short for most programs to save their state.
const SHORT_GRACE_SECONDS: i64 = 10;

fn with_facts(checkup: &Checkup, judge: impl Fn(&SlurmFacts) -> Finding) -> Finding {
    checkup.facts().map_or(Finding::skip("Slurm cannot be asked"), judge)
}

pub fn version(checkup: &Checkup) -> Finding {
    if let Some(Err(why)) = &checkup.slurm {
        let fix =
            "Run `scontrol ping` on the login host, and start slurmctld if it is down. Running pods are not harmed.";
        return Finding::fail(format!("Slurm does not answer: {why}"), fix);
    }
    with_facts(checkup, |SlurmFacts { version, cluster, .. }| match release(version) {
        Some(found) if found < OLDEST => Finding::fail(
            format!("Slurm {version} has no `srun --overlap`"),
            "Upgrade Slurm to 22.05 or later.",
        ),
        Some(found) if found >= OLDEST_TESTED => Finding::pass(format!("Slurm {version}, cluster {cluster}")),
        _ => Finding::warn(
            format!("Slurm {version} is untested"),
            "Go by the trial pod, or upgrade to 22.05 or later.",
        ),
    })
}

pub fn node_names(checkup: &Checkup) -> Finding {
    with_facts(checkup, |SlurmFacts { nodes, twins, .. }| {
        let fix = format!("Give a node Slurm's name for it: kubectl annotate node NODE --overwrite {SLURM_NAME}=NAME");
        let names = |keep: &dyn Fn(&NodeMapping) -> bool| {
            some_of(twins.iter().filter(|t| keep(t)).map(|t| t.kubernetes.as_str()))
        };
        let mut shared = BTreeSet::new();
        let twice: BTreeSet<_> = twins
            .iter()
            .flat_map(|mapping| &mapping.slurm)
            .filter(|name| !shared.insert(*name))
            .collect();
        let misnamed = names(&|mapping| mapping.annotation.is_some() && mapping.slurm.is_none());
        let strangers = names(&|mapping| mapping.slurm.is_none() && !mapping.control_plane);
        let unclaimed = some_of(nodes.iter().filter(|name| !shared.contains(name)));
        let tally = format!(
            "Slurm knows {} of Kubernetes' {}",
            shared.len(),
            count(twins.len() as u64, "node")
        );
        if nodes.is_empty() {
            Finding::fail(
                "scontrol shows no node",
                "Have the site take `nodes` out of PrivateData, or make the account an operator.",
            )
        } else if !misnamed.is_empty() {
            Finding::fail(
                format!("the annotation of {misnamed} names no node of Slurm's. Unclaimed: {unclaimed}"),
                fix,
            )
        } else if let Some(name) = twice.first() {
            let both = names(&|mapping| mapping.slurm.as_ref() == Some(name));
            Finding::fail(
                format!("{both} all stand for Slurm's {name}, so a pod could get another node's GPUs"),
                fix,
            )
        } else if shared.is_empty() {
            Finding::fail(
                format!("{tally}. Kubernetes has {}, and Slurm {unclaimed}", names(&|_| true)),
                fix,
            )
        } else if !strangers.is_empty() && !unclaimed.is_empty() {
            let message = format!("{tally}. Only Kubernetes has {strangers}, and only Slurm {unclaimed}");
            Finding::warn(message, format!("Nothing, if those are different machines. {fix}"))
        } else {
            Finding::pass(tally)
        }
    })
}

pub fn kill_wait(checkup: &Checkup) -> Finding {
    const RAISE: &str = "Have the site set KillWait=30 or more in slurm.conf.";
    with_facts(checkup, |facts| {
        let wait = facts.kill_wait_seconds;
        let has_agents = checkup.shared_nodes().iter().all(|node| checkup.has_agent_on(node));
        match (Budget { kill_wait: wait }).longest_grace() {
            ..=0 => Finding::fail(
                format!("KillWait is {wait} s, so the next job may get a pod's GPUs before it has stopped"),
                RAISE,
            ),
            _ if !checkup.grace_capped && !facts.agent_nodes.is_empty() && has_agents => Finding::pass(format!(
                "KillWait is {wait} s, and the agent on every shared node holds pods to that"
            )),
            _ if !checkup.grace_capped => Finding::warn(
                format!(
                    "grace periods are not capped, so a pod that takes over {wait} s to stop overlaps the next job"
                ),
                "Run the node agent on every shared node. Or leave --cap-grace-period at true, and have the site raise KillWait.",
            ),
            grace @ ..SHORT_GRACE_SECONDS => Finding::warn(
                format!("KillWait is {wait} s, so pods get only {grace} s to stop"),
                RAISE,
            ),
            grace => Finding::pass(format!("KillWait is {wait} s, so pods get up to {grace} s to stop")),
        }
    })
}

pub fn gpu_option(checkup: &Checkup) -> Finding {
    with_facts(checkup, |facts| {
        let Some((in_use, others)) = facts.gpu_options.split_first() else {
            return Finding::skip("no job with a GPU could be tried");
        };
        let option = in_use.option;
        match (&in_use.failure, others.iter().find(|it| it.failure.is_none())) {
            (None, _) => Finding::pass(format!("Slurm takes --{option}")),
            (Some(why), Some(taken)) => Finding::fail(
                format!("Slurm takes --{} and refuses --{option}: {why}", taken.option),
                format!("Set --gpu-option={}.", taken.option),
            ),
            // The site may want an account or a QOS, which the trial pod can name.
            (Some(why), None) => Finding::skip(format!("Slurm takes a plain job with a GPU by no option: {why}")),
        }
    })
}

#[cfg(test)]
mod tests {
    use common::api::inspection::GpuOptionTrial;
    use common::api::request::GpuOption;

    use super::super::finding::Verdict::*;
    use super::*;

    fn checkup(facts: SlurmFacts) -> Checkup {
        Checkup {
            slurm: Some(Ok(facts)),
            grace_capped: true,
            ..Checkup::default()
        }
    }

    #[test]
    fn a_slurm_without_overlapping_steps_fails_and_an_untested_one_warns() {
        let judge = |text: &str| {
            version(&checkup(SlurmFacts {
                version: text.into(),
                ..SlurmFacts::default()
            }))
            .outcome
        };
        assert_eq!(
            ["20.02.7", "20.11.9", "21.08.5", "22.05.8", "25.05.0-0rc1"].map(judge),
            [Fail, Warn, Warn, Pass, Pass]
        );
    }

    #[test]
    fn the_gpu_option_is_blamed_only_if_another_works() {
        let judge = |taken: &[bool]| {
            let trial = |(option, is_taken): (_, &bool)| GpuOptionTrial {
                option,
                failure: (!is_taken).then(|| "no".into()),
            };
            gpu_option(&checkup(SlurmFacts {
                gpu_options: GpuOption::ALL.into_iter().zip(taken).map(trial).collect(),
                ..SlurmFacts::default()
            }))
        };
        assert_eq!(
            [&[true][..], &[false; 3], &[]].map(|it| judge(it).outcome),
            [Pass, Skip, Skip]
        );
        assert_eq!(
            judge(&[false, false, true]).fix.unwrap(),
            "Set --gpu-option=gpus-per-node."
        );
    }

    #[test]
    fn kill_wait_must_leave_pods_time_to_stop() {
        let with = |kill_wait_seconds| {
            checkup(SlurmFacts {
                kill_wait_seconds,
                ..SlurmFacts::default()
            })
        };
        assert_eq!(
            [0, 10, 11, 19, 20].map(|wait| kill_wait(&with(wait)).outcome),
            [Fail, Fail, Warn, Warn, Pass]
        );
        assert_eq!(
            kill_wait(&Checkup {
                grace_capped: false,
                ..with(30)
            })
            .outcome,
            Warn
        );
    }

    #[test]
    fn grace_periods_need_no_cap_where_every_shared_node_has_the_agent() {
        let shared = |name: &str| NodeMapping {
            kubernetes: name.into(),
            slurm: Some(name.into()),
            ..NodeMapping::default()
        };
        let with_agents = |names: &[&str]| {
            let facts = SlurmFacts {
                kill_wait_seconds: 30,
                twins: vec![shared("a"), shared("b")],
                agent_nodes: names.iter().map(|name| (*name).into()).collect(),
                ..SlurmFacts::default()
            };
            kill_wait(&Checkup {
                grace_capped: false,
                ..checkup(facts)
            })
            .outcome
        };
        assert_eq!([with_agents(&["a"]), with_agents(&["a", "b"])], [Warn, Pass]);
    }

    #[test]
    fn names_warn_only_where_both_systems_have_a_node_left_over() {
        let judge = |nodes: &[&str], twins: &[(&str, Option<&str>)]| {
            let mapping = |&(name, slurm): &(&str, Option<&str>)| NodeMapping {
                kubernetes: name.into(),
                slurm: slurm.map(Into::into),
                control_plane: name == "master",
                annotation: None,
            };
            let (nodes, twins) = (
                nodes.iter().map(|name| (*name).into()).collect(),
                twins.iter().map(mapping).collect(),
            );
            node_names(&checkup(SlurmFacts {
                nodes,
                twins,
                ..SlurmFacts::default()
            }))
            .outcome
        };
        assert_eq!(judge(&["a"], &[("a", Some("a")), ("web", None)]), Pass);
        assert_eq!(judge(&["a", "b"], &[("a", Some("a")), ("master", None)]), Pass);
        assert_eq!(judge(&["a", "b"], &[("a", Some("a")), ("gpu-b", None)]), Warn);
        assert_eq!(judge(&["a"], &[("x", None)]), Fail);
        assert_eq!(judge(&["a"], &[("a.east", Some("a")), ("a.west", Some("a"))]), Fail);
    }
}
