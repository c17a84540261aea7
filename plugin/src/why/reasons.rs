//! Explains Slurm's reasons, and ours, in plain words.

use common::api::StopReason;
/// What a pending job waits for, in words that follow "It waits because", and what the user can do.
pub fn of_waiting(reason: &str) -> (String, Option<&'static str>) {
    const LOOK: &str = "`kubectl slurm nodes` shows who holds the GPUs. A shorter k8s-slurm-injector/time can let \
        the job start in a gap.";
    const ASK: &str = "This may last until Slurm's administrator acts.";
    const LESS: &str = "It cannot start as it is: make a new pod that asks for less.";
    let word = reason.split([',', ' ']).next().unwrap_or_default();
    let (because, advice) = match word {
        "Resources" => ("other jobs hold what it needs", Some(LOOK)),
        "Priority" => ("jobs of higher priority are ahead of it", Some(LOOK)),
        "Nodes" if reason.starts_with("Nodes required") => (
            "its nodes are down, drained, or kept for a partition of higher priority",
            Some(LOOK),
        ),
        "ReqNodeNotAvail" if reason.contains("maintenance") => (
            "it would not end before its node's maintenance begins",
            Some("With a shorter k8s-slurm-injector/time it may start before that."),
        ),
        "ReqNodeNotAvail" | "NodeDown" => (
            "a node that it needs is down, drained or reserved",
            Some("With k8s-slurm-injector/node-specification-mode: slurm, Slurm may pick another node."),
        ),
        "PartitionDown" | "PartitionInactive" => ("its partition starts no jobs for now", Some(ASK)),
        "PartitionTimeLimit" => (
            "its time limit is above its partition's",
            Some("Lower it, with `kubectl annotate --overwrite` of k8s-slurm-injector/time."),
        ),
        "PartitionNodeLimit" | "PartitionConfig" | "BadConstraints" | "MaxMemPerLimit" => {
            ("its partition has no nodes that can serve the request", Some(LESS))
        }
        "Reservation" => ("its reservation has not begun, or is full", None),
        "Licenses" => ("the licences that it needs are in use", None),
        "JobHeldAdmin" => ("an administrator has put it on hold", Some(ASK)),
        "JobHeldUser" => (
            "it is on hold",
            Some("`scontrol release JOB`, as the job's user, lets it go on."),
        ),
        "BeginTime" => (
            "its earliest start has not come, as for two minutes after a requeue",
            None,
        ),
        _ if word.starts_with("launch") => (
            "it could not be launched, as when a node's Prolog fails, and Slurm has requeued and held it",
            Some("Once the cause is mended, `scontrol release JOB` lets it go on."),
        ),
        _ if reason.contains("requeued") => (
            "it was put back in the queue, on hold",
            Some("`scontrol release JOB` lets it go on."),
        ),
        "Dependency" => ("an earlier job of the same pod has not left the queue", None),
        "Prolog" | "Cleaning" => ("its node is being made ready", None),
        "InvalidAccount" | "InvalidQOS" | "AccountNotAllowed" | "QOSNotAllowed" => (
            "it may not use its account or QOS",
            Some("Make a new pod with another k8s-slurm-injector/account, qos or partition."),
        ),
        _ => return of_limit(word).unwrap_or_else(|| (format!("Slurm says \"{reason}\""), None)),
    };
    (format!("{because} ({reason})"), advice)
}

/// Slurm has some 150 of these, named by one scheme: `QOSMaxGRESPerUser`, `AssocGrpCPUMinutesLimit`.
fn of_limit(word: &str) -> Option<(String, Option<&'static str>)> {
    let has = |parts: &[&str]| parts.iter().any(|part| word.to_ascii_lowercase().contains(part));
    let whose = match word {
        _ if word.starts_with("Assoc") => "its user or account",
        _ if word.starts_with("QOS") || (word.starts_with("Max") && has(&["peraccount"])) => "its QOS",
        _ => return None,
    };
    let kinds: [(&[&str], &str); 7] = [
        (&["gres"], "GPUs or other generic resources"),
        (&["cpu"], "CPUs"),
        (&["mem"], "memory"),
        (&["wall", "timelimit"], "time"),
        (&["billing"], "billing units"),
        (&["jobs", "joblimit"], "jobs"),
        (&["node"], "nodes"),
    ];
    let what = kinds
        .iter()
        .find(|(parts, _)| has(parts))
        .map_or("resources", |(_, what)| what);
    let (because, advice) = if word.starts_with("QOSMin") {
        (
            format!("it asks for fewer {what} than {whose} requires"),
            "Make a new pod that asks for more.",
        )
    } else if has(&["perjob", "pernode"]) {
        (
            format!("it asks for more {what} than {whose} allows one job"),
            "Make a new pod that asks for less.",
        )
    } else if has(&["minutes"]) && !has(&["runminutes"]) {
        (
            format!("{whose} has used up its budget for {what}"),
            "Slurm's administrator can raise the budget.",
        )
    } else {
        (
            format!("it would take {whose} over a limit on {what}"),
            "It can start when jobs under the same limit end.",
        )
    };
    Some((format!("{because} ({word})"), Some(advice)))
}

/// What to do about a pod that was stopped.
pub fn after_stop(reason: StopReason) -> &'static str {
    use StopReason::*;
    match reason {
        TimeLimit => "Ask for longer with k8s-slurm-injector/time.",
        Preempted => "A job of higher priority took its place. A Job or Deployment queues a new pod.",
        Suspended => {
            "A pod is frozen instead under --on-suspend freeze, if the node agent holds it and all of its gang, and for as \
             long as no liveness probe by the network would fail. Probe by a command, or raise failureThreshold."
        }
        Cancelled | Ended => "Someone probably ran scancel. `sacct -j JOB` on the login host says who.",
        Requeued => "An administrator or Slurm requeued it, and a pod cannot start twice. A new pod gets a new job.",
        NodeFailure | Gone => "The cause is on Slurm's side. A new pod gets a new job.",
        Refused => {
            "Mend that, and make a new pod. If it is the request, `kubectl slurm render -f FILE` shows its sbatch line."
        }
        StartTimeout => "See what kept it from starting with `kubectl describe` and its slurm-shim's log.",
        IdleTimeout => "Its app kept crashing while it held the job. See `kubectl logs --previous`.",
        Unplaceable => "Check the pod's affinity, tolerations and volumes, and the node's room in Kubernetes.",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_that_will_lift_is_told_from_one_that_will_not() {
        for (reason, expected) in [
            ("QOSMaxGRESPerUser", "it would take its QOS over a limit on GPUs"),
            (
                "AssocMaxJobsLimit",
                "it would take its user or account over a limit on jobs",
            ),
            ("MaxCpuPerAccount", "it would take its QOS over a limit on CPUs"),
            (
                "QOSMaxWallDurationPerJobLimit",
                "it asks for more time than its QOS allows one job",
            ),
            ("AssocMaxMemPerNode", "it asks for more memory than its user or account"),
            (
                "AssocGrpBillingMinutes",
                "its user or account has used up its budget for billing",
            ),
            (
                "AssocGrpCPURunMinutesLimit",
                "it would take its user or account over a limit on CPUs",
            ),
            ("QOSMinGRES", "it asks for fewer GPUs"),
            ("ReqNodeNotAvail, UnavailableNodes:n1", "a node that it needs is down"),
            ("ReqNodeNotAvail, Reserved for maintenance", "it would not end before"),
            ("launch failed requeued held", "it could not be launched"),
            ("Levitating", "Slurm says"),
        ] {
            let (because, _) = of_waiting(reason);
            assert!(because.starts_with(expected) && because.contains(reason), "{because}");
        }
    }
}
