//! Past pods, from what `sacct` has of their jobs.

use std::collections::HashSet;

use super::{JobName, field, list, number};
use crate::Epoch;
use crate::api::history::{History, PastPod};
use crate::clock::timestamp;
use crate::text::one_line;
use crate::units::quantity::Quantity;
use crate::units::{Gres, duration};

/// The newest are kept. It bounds the webhook's memory.
pub const MOST_ROWS: usize = 10_000;
/// What backfill gives a job that has no time limit.
const NO_LIMIT_SECONDS: u64 = 365 * 86_400;
/// The comment is last, since its owner can put a newline in it.
pub const FIELDS: [&str; 15] = [
    "JobIDRaw",
    "User",
    "Account",
    "Partition",
    "NodeList",
    "State",
    "ExitCode",
    "Submit",
    "Start",
    "End",
    "ElapsedRaw",
    "TimelimitRaw",
    "AllocTRES",
    "SubmitLine",
    "Comment",
];

/// Whose jobs to keep, and which GRES are GPUs.
#[derive(Debug, Clone, Copy)]
pub struct Scope<'a> {
    pub installation: &'a str,
    pub namespace: &'a str,
    pub gpu_names: &'a [&'a str],
}

/// Reads the answer of `list_history`. The pods are in the order of their ends.
pub fn parse(answer: &str, scope: Scope<'_>) -> Result<History, String> {
    let mut lines = answer.lines();
    let nonce = lines.next().unwrap_or_default();
    let delimiter = format!("{nonce}|");
    let status = lines
        .next_back()
        .and_then(|line| line.strip_prefix(&format!("sacct-exit-{nonce} ")));
    let (rows, complaints): (Vec<_>, Vec<_>) = lines.partition(|line| line.contains(&delimiter));
    // Any other line may be part of another namespace's row.
    let complaint = complaints
        .iter()
        .rfind(|line| line.starts_with("sacct: ") || line.contains("sacct': "));
    let is_disabled = |line: &&str| line.contains("accounting storage is disabled");
    match (status, complaint) {
        _ if rows.is_empty() && complaints.iter().any(is_disabled) => {
            return Err("this site keeps no accounting, so Slurm has no history of jobs".into());
        }
        (Some("0"), _) => {}
        (_, Some(complaint)) if rows.is_empty() => return Err(one_line(complaint)),
        _ => return Err("sacct failed or timed out: is slurmdbd up?".into()),
    }
    let is_truncated = rows.len() + complaints.len() >= MOST_ROWS;
    let mut found: Vec<_> = rows
        .iter()
        .filter_map(|row| parse_row(row, &delimiter, scope))
        .collect();
    // A retry can make a second job for one pod. It has the higher id, and never starts.
    found.sort_by_key(|(_, pod)| pod.job);
    let mut owners = HashSet::new();
    found.retain(|(owner, pod)| owners.insert(owner.clone()) && !pod.end.is_empty());
    let mut pods: Vec<_> = found.into_iter().map(|(_, pod)| pod).collect();
    pods.sort_by(|a, b| a.end.cmp(&b.end));
    Ok(History { pods, is_truncated })
}

/// With the end of the job's name, which is the same for all jobs of one pod.
fn parse_row(row: &str, delimiter: &str, scope: Scope<'_>) -> Option<(String, PastPod)> {
    let fields: [&str; FIELDS.len()] = Vec::from_iter(row.split(delimiter)).try_into().ok()?;
    let [
        job,
        user,
        account,
        partition,
        nodes,
        state,
        exit,
        submit,
        start,
        end,
        elapsed,
        limit,
        tres,
        line,
        comment,
    ] = fields;
    // The first of each counts, and a tenant's own values come after these two.
    let name = JobName::parse(field(line, "--job-name")?).filter(|name| name.installation == scope.installation)?;
    let (namespace, pod) = field(line, "--comment")?.split_once('/')?;
    if namespace != scope.namespace {
        return None;
    }
    let [submit, start, end] = [submit, start, end].map(|time| time.parse::<Epoch>().ok());
    let tres = tres.replace(',', " ");
    let node_count = number(&tres, "node").or(number(line, "--nodes")).unwrap_or(1u64).max(1);
    let count_of = |names: &[&str]| {
        // A site need not count GPUs in its accounting.
        let asked = list(line, "--gres").into_iter().filter_map(|gres| Gres::parse(&gres));
        let asked = asked.filter_map(|gres| names.contains(&gres.name.as_str()).then_some(gres.count));
        let counted = names.iter().find_map(|name| number(&tres, &format!("gres/{name}")));
        counted.unwrap_or(asked.max().unwrap_or(0).saturating_mul(node_count))
    };
    let gpus = count_of(scope.gpu_names);
    let mebibytes = |text: &str| Quantity::parse_memory(text).map(Quantity::mebibytes);
    let run_seconds = elapsed.parse().unwrap_or(0u64);
    let state = state.split(' ').next().unwrap_or_default();
    let past = PastPod {
        name: pod.to_owned(),
        job: job.parse().ok()?,
        user: user.to_owned(),
        account: account.to_owned(),
        partition: partition.to_owned(),
        nodes: Some(nodes)
            .filter(|nodes| !nodes.starts_with("None"))
            .map(str::to_owned),
        node_count,
        state: state.to_owned(),
        exit_code: number(comment, "exit")
            .or_else(|| exit.split(':').next()?.parse().ok())
            .filter(|_| ["COMPLETED", "FAILED"].contains(&state)),
        cause: comment
            .split(' ')
            .find(|word| ["OOMKilled", "Preempted", "TimeLimit"].contains(word))
            .map(str::to_owned),
        submit: submit.and_then(timestamp).unwrap_or_default(),
        end: end.and_then(timestamp).unwrap_or_default(),
        wait_seconds: start.or(end).zip(submit).map_or(0, |(start, submit)| {
            start.saturating_sub(submit).try_into().unwrap_or(0)
        }),
        run_seconds,
        time_limit_seconds: duration::parse(limit)
            .map(|limit| limit.as_secs())
            .filter(|seconds| *seconds != NO_LIMIT_SECONDS),
        gpus,
        gpu_hours: gpus as f64 * run_seconds as f64 / 3600.0,
        shards: count_of(&[Gres::SHARD]),
        cpus: number(&tres, "cpu"),
        cpu_seconds: field(comment, "cpu")
            .and_then(|time| time.strip_suffix('s')?.parse().ok())
            .filter(|time: &f64| time.is_finite()),
        memory_mib: field(&tres, "mem").and_then(mebibytes).map(|mib| mib / node_count),
        peak_memory_mib: field(comment, "mem").and_then(mebibytes),
    };
    Some((name.owner, past))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCOPE: Scope<'_> = Scope {
        installation: "i",
        namespace: "ml",
        gpu_names: &["gpu"],
    };

    fn row(job: u32, end: &str, options: &str, comment: &str) -> String {
        let times = format!("100|160|{end}|1800|90");
        let fields =
            format!("{job}|bob|lab|main|node[1-2]|FAILED|9:0|{times}|cpu=4,mem=3G,node=2|sbatch {options}|{comment}");
        fields.replace('|', "x1|")
    }

    fn read(rows: &[String]) -> Vec<PastPod> {
        parse(&format!("x1\n{}\nsacct-exit-x1 0\n", rows.join("\n")), SCOPE)
            .unwrap()
            .pods
    }

    #[test]
    fn a_row_tells_what_was_asked_for_and_what_was_used() {
        let options = "--job-name=a.k8s-i.u --comment=ml/train --nodes=2 --gres=gpu:a100:3";
        let [pod] = &read(&[row(
            7,
            "1960",
            options,
            "ml/train cpu=12.5s mem=900M exit=137 OOMKilled (out of memory)",
        )])[..] else {
            panic!("not one pod")
        };
        assert_eq!(
            (&*pod.name, pod.wait_seconds, pod.gpus, pod.gpu_hours),
            ("train", 60, 6, 3.0)
        );
        assert_eq!(
            (pod.cpus, pod.cpu_seconds, pod.time_limit_seconds),
            (Some(4), Some(12.5), Some(5400))
        );
        assert_eq!((pod.memory_mib, pod.peak_memory_mib), (Some(1536), Some(900)));
        assert_eq!((pod.exit_code, pod.cause.as_deref()), (Some(137), Some("OOMKilled")));
    }

    #[test]
    fn only_the_ended_first_job_of_each_pod_of_the_namespace_is_listed() {
        let jobs = read(&[
            row(1, "200", "--job-name=a.k8s-i.u1 --comment=ml/a", ""),
            row(2, "150", "--job-name=a.k8s-i.u1 --comment=ml/a", ""),
            row(3, "200", "--job-name=a.k8s-other.u3 --comment=ml/a", ""),
            row(
                4,
                "200",
                "--job-name=a.k8s-i.u4 --comment=secret/a --wckey=x --comment=ml/a",
                "ml/a",
            ),
            row(5, "Unknown", "--job-name=a.k8s-i.u5 --comment=ml/a", ""),
            row(6, "150", "--job-name=a.k8s-i.u5 --comment=ml/a", ""),
            row(7, "190", "--job-name=a.k8s-i.u7 --comment=ml/a", "a\n8|forged"),
        ]);
        assert_eq!(Vec::from_iter(jobs.iter().map(|pod| pod.job)), [7, 1]);
    }

    #[test]
    fn a_failure_is_not_an_empty_history() {
        let failure = |lines: &str| parse(&format!("x1\n{lines}\n"), SCOPE).unwrap_err();
        assert!(failure("Slurm accounting storage is disabled\nsacct-exit-x1 1").contains("keeps no accounting"));
        assert_eq!(
            failure("sacct: error: no slurmdbd\nsacct-exit-x1 1"),
            "sacct: error: no slurmdbd"
        );
        assert!(failure("sacct-exit-x1 124").contains("timed out"));
    }
}
