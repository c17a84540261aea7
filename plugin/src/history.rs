//! `history`: a namespace's past pods, from Slurm's accounting.

use common::Epoch;
use common::api::history::{History, LONGEST_SECONDS, PATH, PastPod};
use common::text::count;
use common::units::duration;
use serde::Serialize;

use crate::cluster::Cluster;
use crate::output::{self, Cells, Listing, Table, span};
use crate::webhook;

/// The columns after these are for `-o wide`.
const NARROW: usize = 10;

#[derive(Debug, clap::Args)]
pub struct HistoryArgs {
    /// Only pods that have ended since then: a length of time such as `12h` or `30d`, a date, or an RFC 3339 time.
    #[arg(long, value_name = "WHEN", default_value = "7d", value_parser = since)]
    since: Epoch,
    /// The output's format.
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Listing>,
    /// Leaves out the table's head, and the totals.
    #[arg(long)]
    no_headers: bool,
}

fn since(text: &str) -> Result<Epoch, &'static str> {
    let has_unit = text.ends_with(|c: char| c.is_ascii_alphabetic());
    let ago = duration::parse(text).filter(|_| has_unit);
    let ago = ago.map(|ago| common::now().saturating_sub_unsigned(ago.as_secs()));
    ago.or_else(|| output::epoch(text))
        .or_else(|| output::epoch(&format!("{text}T00:00:00Z")))
        .ok_or("use a form such as 90m, 12h, 30d, 2026-01-31 or 2026-01-31T08:00:00Z")
}

#[derive(Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Totals {
    pods: u64,
    completed: u64,
    failed: u64,
    wait_seconds: u64,
    run_seconds: u64,
    gpu_hours: f64,
    shard_hours: f64,
    /// This and the next are of the pods whose use is known.
    cpu_seconds: f64,
    granted_cpu_seconds: u64,
}

impl Totals {
    fn of(pods: &[PastPod]) -> Self {
        let sum = |of: fn(&PastPod) -> u64| pods.iter().map(of).fold(0, u64::saturating_add);
        Self {
            pods: sum(|_| 1),
            completed: sum(|pod| (pod.state == "COMPLETED").into()),
            failed: sum(|pod| (pod.state == "FAILED").into()),
            wait_seconds: sum(|pod| pod.wait_seconds),
            run_seconds: sum(|pod| pod.run_seconds),
            gpu_hours: pods.iter().fold(0.0, |hours, pod| hours + pod.gpu_hours),
            shard_hours: sum(|pod| pod.shards.saturating_mul(pod.run_seconds)) as f64 / 3600.0,
            cpu_seconds: pods.iter().fold(0.0, |sum, pod| sum + pod.cpu_seconds.unwrap_or(0.0)),
            granted_cpu_seconds: sum(|pod| {
                pod.cpu_seconds
                    .and(pod.cpus)
                    .unwrap_or(0)
                    .saturating_mul(pod.run_seconds)
            }),
        }
    }

    fn line(&self) -> String {
        let used = (self.granted_cpu_seconds > 0).then(|| {
            format!(
                ", and {:.0}% of the granted CPU time used",
                100.0 * self.cpu_seconds / self.granted_cpu_seconds as f64
            )
        });
        let shards = (self.shard_hours > 0.0).then(|| format!(", {:.2} shard hours", self.shard_hours));
        format!(
            "Total: {}, {} completed and {} failed. {} of waiting, {} of running, {:.2} GPU hours{}{}.\n",
            count(self.pods, "pod"),
            self.completed,
            self.failed,
            length(self.wait_seconds),
            length(self.run_seconds),
            self.gpu_hours,
            shards.unwrap_or_default(),
            used.unwrap_or_default()
        )
    }
}

pub async fn run(cluster: &Cluster, args: &HistoryArgs) -> anyhow::Result<()> {
    let History { pods, is_truncated } =
        webhook::ask_as_tenant(cluster, &format!("{PATH}?since={}", args.since)).await?;
    if is_truncated {
        output::note("Only the newest pods are listed and counted: give a later --since.");
    } else if args.since < common::now() - LONGEST_SECONDS - 86_400 {
        output::note("The history goes back a year.");
    }
    let totals = Totals::of(&pods);
    if let Some(data) = args.output.and_then(Listing::data) {
        return data.print(&serde_json::json!({ "items": pods, "totals": totals, "truncated": is_truncated }));
    }
    if pods.is_empty() {
        output::note(&format!(
            "No pod of namespace {} has ended since {}.",
            cluster.namespace(),
            common::clock::timestamp(args.since).unwrap_or_default()
        ));
        return Ok(());
    }
    let mut rows = Vec::from_iter(pods.iter().map(|pod| row(pod, common::now())));
    let has_shards = pods.iter().any(|pod| pod.shards > 0);
    for row in &mut rows {
        row.truncate(args.output.map_or(NARROW, |_| row.len()));
        row.retain(|(head, _)| has_shards || *head != "SHARDS");
    }
    Table::default().print(rows.first().filter(|_| !args.no_headers), &rows)?;
    if args.no_headers {
        Ok(())
    } else {
        output::print(&format!("\n{}", totals.line()))
    }
}

fn length(seconds: u64) -> String {
    span(seconds.try_into().unwrap_or(Epoch::MAX))
}

/// `USED/ASKED`, where a dash is what is not known.
fn of_asked(used: Option<String>, asked: Option<String>) -> String {
    asked.map_or_else(String::new, |asked| {
        format!("{}/{asked}", used.as_deref().unwrap_or("-"))
    })
}

fn row(pod: &PastPod, now: Epoch) -> Cells {
    let detail = pod
        .cause
        .clone()
        .filter(|cause| !cause.eq_ignore_ascii_case(&pod.state))
        .or(pod.exit_code.filter(|code| *code != 0).map(|code| code.to_string()));
    let mean_cpus = pod
        .cpu_seconds
        .map(|used| format!("{:.2}", used / pod.run_seconds.max(1) as f64));
    let ended = output::epoch(&pod.end).map(|end| span(now - end));
    let limit = pod.time_limit_seconds.map(|limit| format!("/{}", length(limit)));
    let detail = detail.map(|detail| format!("({detail})"));
    let peak = pod.peak_memory_mib.map(|mib| mib.to_string());
    vec![
        ("NAME", pod.name.clone()),
        ("JOB", pod.job.to_string()),
        ("ENDED", ended.unwrap_or_default()),
        ("WAIT", length(pod.wait_seconds)),
        ("TIME", length(pod.run_seconds) + &limit.unwrap_or_default()),
        ("RESULT", pod.state.clone() + &detail.unwrap_or_default()),
        ("GPU-HOURS", format!("{:.2}", pod.gpu_hours)),
        ("SHARDS", pod.shards.to_string()),
        ("CPUS", of_asked(mean_cpus, pod.cpus.map(|cpus| cpus.to_string()))),
        ("MEMORY", of_asked(peak, pod.memory_mib.map(|mib| format!("{mib}Mi")))),
        ("GPUS", pod.gpus.to_string()),
        ("USER", pod.user.clone()),
        ("ACCOUNT", pod.account.clone()),
        ("PARTITION", pod.partition.clone()),
        ("NODES", pod.nodes.clone().unwrap_or_default()),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(state: &str, cpu_seconds: Option<f64>) -> PastPod {
        PastPod {
            name: "train".into(),
            state: state.into(),
            exit_code: Some(7).filter(|_| state == "FAILED"),
            end: "1970-01-01T00:00:00Z".into(),
            run_seconds: 1800,
            time_limit_seconds: Some(7200),
            gpu_hours: 1.0,
            cpus: Some(4),
            cpu_seconds,
            memory_mib: Some(512),
            ..PastPod::default()
        }
    }

    #[test]
    fn a_row_sets_what_was_used_beside_what_was_asked_for() {
        let row = row(&pod("FAILED", Some(1800.0)), 60);
        assert_eq!(
            Vec::from_iter(row[..NARROW].iter().map(|(_, cell)| cell.as_str())).join(" "),
            "train 0 1m 0s 30m/2h FAILED(7) 1.00 0 1.00/4 -/512Mi"
        );
    }

    #[test]
    fn a_pod_whose_use_is_not_known_does_not_count_as_idle() {
        let line = Totals::of(&[pod("FAILED", Some(1800.0)), pod("COMPLETED", None)]).line();
        let expected = "2 pods, 1 completed and 1 failed. 0s of waiting, 1h of running, 2.00 GPU hours, and 25% of";
        assert!(line.contains(expected), "{line}");
    }

    #[test]
    fn since_is_a_length_a_date_or_a_time() {
        assert_eq!(
            [since("1970-01-02"), since("1970-01-01T01:00:00+01:00")],
            [Ok(86_400), Ok(0)]
        );
        assert!((common::now() - since("2d").unwrap() - 172_800).abs() < 100);
        assert!(["", "7", "-1d", "2026-13-01"].iter().all(|text| since(text).is_err()));
    }
}
