//! `queue`: pods and their jobs, from the pods' annotations alone.

use std::collections::BTreeMap;
use std::time::Duration;

use common::Epoch;
use common::api::keys::annotation;
use common::backoff::Backoff;
use common::clock::timestamp;
use common::k8s::{Pod, PodState};
use futures::StreamExt;
use k8s_openapi::api::core::v1 as core;
use kube::runtime::watcher::{self, Event};
use serde::Serialize;

use crate::cluster::Cluster;
use crate::output::{self, Cells, Listing, Table, span};
use crate::pods;

/// Of a reason, outside `-o wide`.
const LONGEST: usize = 60;

#[derive(Debug, clap::Args)]
pub struct QueueArgs {
    /// Lists the pods of every namespace.
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// A label selector, such as `app=train`.
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// After the list, prints a row for each change.
    #[arg(short, long)]
    watch: bool,
    /// The output's format.
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Listing>,
    /// Leaves out the table's head.
    #[arg(long)]
    no_headers: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    namespace: String,
    name: String,
    job: Option<u32>,
    /// Slurm's word while the pod has a job. Our own are not in capitals.
    state: String,
    reason: Option<String>,
    node: Option<String>,
    gpus: u64,
    shards: u64,
    gpu_indexes: Vec<u32>,
    user: Option<String>,
    partition: Option<String>,
    seconds_used: Option<Epoch>,
    start: Option<String>,
    estimated_start: Option<String>,
    /// When the time limit runs out.
    end: Option<String>,
}

impl Row {
    fn key(&self) -> (String, String) {
        (self.namespace.clone(), self.name.clone())
    }

    fn deleted(self) -> Self {
        Self {
            state: "Deleted".into(),
            estimated_start: None,
            end: None,
            ..self
        }
    }

    fn of(whole: &core::Pod, now: Epoch) -> Option<Self> {
        let pod = Pod::read(whole.clone())?;
        let (annotations, finished) = (&pod.annotations, pod.life == PodState::Finished);
        // The shim ends a job by cancelling it, so Slurm's word would mislead about a pod that has done its work.
        let state = match (&annotations.stopped, pods::phase(whole), &annotations.state) {
            (Some(word), ..) => word,
            _ if whole.metadata.deletion_timestamp.is_some() => "Ending",
            (_, "Succeeded", _) => "Completed",
            (_, "Failed", _) => "Failed",
            _ if pod.life == PodState::Ending => "Ending",
            (.., Some(state)) => state.as_ref(),
            (_, "Running", None) => "NoJob",
            _ => "Unqueued",
        };
        let by_kubernetes = || {
            let of_pod = whole.status.as_ref().and_then(|status| status.reason.as_deref());
            let of_container = || pods::containers(whole).find_map(pods::stuck).map(|(word, _)| word);
            of_pod
                .or(pods::unschedulable(whole).map(|_| "Unschedulable"))
                .or_else(of_container)
                .map(str::to_owned)
        };
        let start = annotations.start.filter(|_| annotations.granted);
        let until = if finished { pods::finished_at(whole) } else { Some(now) };
        let indexes = pods::annotation(whole, &format!("{}SLURM_JOB_GPUS", annotation::ENV));
        Some(Self {
            reason: annotations
                .reason
                .clone()
                .map(|it| it.message)
                .filter(|_| !finished || annotations.stopped.is_some())
                .or_else(by_kubernetes),
            gpus: pod.request.gpu_count(),
            shards: pod.request.shard_count(),
            gpu_indexes: indexes.and_then(common::units::hostlist::indexes).unwrap_or_default(),
            user: annotations.user.clone(),
            partition: annotations.partition.clone().or(pod.request.partition.clone()),
            seconds_used: start.zip(until).map(|(start, until)| (until - start).max(0)),
            start: start.and_then(timestamp),
            estimated_start: annotations.start.filter(|_| state == "PENDING").and_then(timestamp),
            end: annotations.end.filter(|_| pod.is_active()).and_then(timestamp),
            job: annotations.job,
            state: state.to_owned(),
            namespace: pod.namespace,
            name: pod.name,
            node: pod.node,
        })
    }

    fn cells(&self, args: &QueueArgs, now: Epoch) -> Cells {
        let wide = args.output == Some(Listing::Wide);
        let text = |value: &Option<String>| value.clone().unwrap_or_default();
        let from_now = |time: &Option<String>| time.as_deref().and_then(output::epoch).map(|time| span(time - now));
        let mut reason = text(&self.reason);
        if !wide && reason.chars().count() > LONGEST {
            reason = reason.chars().take(LONGEST - 3).chain("...".chars()).collect();
        }
        let indexes: Vec<_> = self.gpu_indexes.iter().map(u32::to_string).collect();
        let gpus = match self.shards {
            0 => self.gpus.to_string(),
            shards => format!("shard:{shards}"),
        };
        let cells = [
            (args.all_namespaces, "NAMESPACE", self.namespace.clone()),
            (true, "NAME", self.name.clone()),
            (true, "JOB", self.job.map(|id| id.to_string()).unwrap_or_default()),
            (true, "STATE", self.state.clone()),
            (true, "NODE", text(&self.node)),
            (true, "GPUS", gpus),
            (true, "TIME", self.seconds_used.map(span).unwrap_or_default()),
            (true, "STARTS-IN", text(&from_now(&self.estimated_start))),
            (wide, "LEFT", text(&from_now(&self.end))),
            (wide, "GPU-INDEXES", indexes.join(",")),
            (wide, "PARTITION", text(&self.partition)),
            (wide, "USER", text(&self.user)),
            (true, "REASON", reason),
        ];
        cells
            .into_iter()
            .filter(|(shown, ..)| *shown)
            .map(|(_, head, cell)| (head, cell))
            .collect()
    }
}

type Rows = BTreeMap<(String, String), Row>;

/// What has been printed, so that a watch prints only news.
#[derive(Default)]
struct Shown(Rows);

impl Shown {
    fn put(&mut self, row: Row) -> Option<Row> {
        let timeless = |row: &Row| Row {
            seconds_used: None,
            ..row.clone()
        };
        let before = self.0.insert(row.key(), row.clone());
        (before.as_ref().map(timeless) != Some(timeless(&row))).then_some(row)
    }

    fn delete(&mut self, row: Row) -> Row {
        self.0.remove(&row.key());
        row.deleted()
    }

    /// After a break in the watch, pods may have gone unseen.
    fn replace(&mut self, listed: Rows) -> Vec<Row> {
        let gone = self.0.extract_if(.., |key, _| !listed.contains_key(key));
        let mut news: Vec<_> = gone.map(|(_, row)| row.deleted()).collect();
        news.extend(listed.into_values().filter_map(|row| self.put(row)));
        news
    }
}

pub async fn run(cluster: &Cluster, args: &QueueArgs) -> anyhow::Result<()> {
    let api = match args.all_namespaces {
        true => cluster.all(),
        false => cluster.namespaced(),
    };
    let theirs = args.selector.as_deref().filter(|selector| !selector.is_empty());
    let selector = [Pod::SELECTOR].into_iter().chain(theirs).collect::<Vec<_>>().join(",");
    let mut events = watcher::watcher(api, watcher::Config::default().labels(&selector)).boxed();
    let mut printer = Printer {
        args,
        table: Table::default(),
        needs_head: !args.no_headers,
    };
    let (mut shown, mut listed, mut backoff) = (Shown::default(), Rows::new(), Backoff::up_to(Duration::from_secs(5)));
    let (mut has_listed, mut failing) = (false, false);
    while let Some(event) = events.next().await {
        let row = |pod: core::Pod| Row::of(&pod, common::now());
        let was_failing = std::mem::replace(&mut failing, event.is_err());
        match event {
            Ok(Event::Init) => (listed, failing) = (Rows::new(), was_failing),
            Ok(Event::InitApply(pod)) => listed.extend(row(pod).map(|row| (row.key(), row))),
            Ok(Event::InitDone) if !args.watch => return printer.list(cluster, &shown.replace(listed)),
            Ok(Event::InitDone) => {
                has_listed = true;
                printer.rows(&shown.replace(std::mem::take(&mut listed)))?;
            }
            Ok(Event::Apply(pod)) => printer.rows(row(pod).and_then(|row| shown.put(row)).as_slice())?,
            Ok(Event::Delete(pod)) => printer.rows(row(pod).map(|row| shown.delete(row)).as_slice())?,
            Err(watcher::Error::InitialListFailed(error)) if !has_listed => return Err(error.into()),
            Err(watcher::Error::WatchStartFailed(kube::Error::Api(status)) | watcher::Error::WatchError(status))
                if [401, 403].contains(&status.code) =>
            {
                return Err(kube::Error::Api(status).into());
            }
            Err(error) => {
                if !was_failing {
                    let cause = anyhow::Error::from(error).root_cause().to_string();
                    output::note(&format!("Warning: lost the watch: {cause}. Trying again."));
                }
                backoff.wait().await;
            }
        }
    }
    Ok(())
}

struct Printer<'a> {
    args: &'a QueueArgs,
    table: Table,
    needs_head: bool,
}

impl Printer<'_> {
    fn list(&mut self, cluster: &Cluster, rows: &[Row]) -> anyhow::Result<()> {
        match self.args.output.and_then(Listing::data) {
            Some(data) => return data.print_items(rows),
            None if !rows.is_empty() => return self.rows(rows),
            None if self.args.all_namespaces => output::note("No pods under Slurm found."),
            None => output::note(&format!(
                "No pods under Slurm found in {} namespace.",
                cluster.namespace()
            )),
        }
        Ok(())
    }

    fn rows(&mut self, rows: &[Row]) -> anyhow::Result<()> {
        if let Some(data) = self.args.output.and_then(Listing::data) {
            let separator = if data == output::Data::Yaml { "---\n" } else { "" };
            return rows
                .iter()
                .try_for_each(|row| output::print(separator).and_then(|()| data.print(row)));
        }
        let rows: Vec<_> = rows.iter().map(|row| row.cells(self.args, common::now())).collect();
        let head = rows.first().filter(|_| std::mem::take(&mut self.needs_head));
        self.table.print(head, &rows)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pods::samples::{container, injected};

    const START: (&str, &str) = ("start", "1970-01-01T00:01:40Z");

    #[test]
    fn the_start_is_an_estimate_until_the_grant() {
        let waiting = Row::of(&injected(&[("state", "PENDING"), START], json!({})), 40).unwrap();
        assert_eq!(
            (waiting.estimated_start.as_deref(), waiting.seconds_used),
            (Some(START.1), None)
        );
        let running = Row::of(
            &injected(&[("state", "RUNNING"), ("granted", ""), START], json!({})),
            160,
        )
        .unwrap();
        assert_eq!((running.estimated_start, running.seconds_used), (None, Some(60)));
    }

    #[test]
    fn a_pod_that_did_its_work_is_not_shown_as_cancelled_and_its_clock_stops() {
        let main = container(
            "main",
            json!({ "terminated": { "exitCode": 0, "finishedAt": "1970-01-01T00:02:00Z" } }),
        );
        let status = json!({ "phase": "Succeeded", "containerStatuses": [main] });
        let row = Row::of(
            &injected(&[("state", "CANCELLED"), ("granted", ""), START], status),
            9999,
        )
        .unwrap();
        assert_eq!((row.state.as_str(), row.seconds_used), ("Completed", Some(20)));
    }

    #[test]
    fn a_pod_that_its_deletion_killed_has_not_failed() {
        let mut pod = injected(&[], json!({ "phase": "Failed" }));
        pod.metadata.deletion_timestamp = serde_json::from_value(json!(START.1)).unwrap();
        assert_eq!(Row::of(&pod, 0).unwrap().state, "Ending");
    }

    #[test]
    fn a_watch_prints_changes_and_deletions_but_not_the_passing_of_time() {
        let at = |state, now| Row::of(&injected(&[("state", state), ("granted", ""), START], json!({})), now).unwrap();
        let mut shown = Shown::default();
        let printed =
            [at("RUNNING", 100), at("RUNNING", 200), at("SUSPENDED", 200)].map(|row| shown.put(row).is_some());
        assert_eq!(printed, [true, false, true]);
        assert_eq!(shown.replace(Rows::new())[0].state, "Deleted");
        assert!(shown.replace(Rows::new()).is_empty());
    }
}
