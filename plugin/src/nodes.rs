//! `nodes`: a row for each holder of a node's GPUs.

use anyhow::ensure;
use common::Epoch;
use common::api::inspection::{GpuView, HolderView, NodeView, Question, ShardsView};

use crate::cluster::Cluster;
use crate::output::{self, Cells, Listing, Table, span};
use crate::webhook::{self, Replica};

/// The columns after these are for `-o wide`.
const NARROW: usize = 9;

#[derive(Debug, clap::Args)]
pub struct NodesArgs {
    /// Only these nodes, by either system's name.
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// The output's format.
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Listing>,
    /// Leaves out the table's head.
    #[arg(long)]
    no_headers: bool,
}

pub async fn run(cluster: &Cluster, args: &NodesArgs) -> anyhow::Result<()> {
    let mut nodes: Vec<NodeView> = webhook::ask(cluster, Replica::Any, Question::Nodes).await?;
    let is_called = |node: &NodeView, name: &String| node.name == *name || node.kubernetes_name.as_ref() == Some(name);
    for name in &args.nodes {
        ensure!(
            nodes.iter().any(|node| is_called(node, name)),
            "Slurm has no node {name:?}"
        );
    }
    nodes.retain(|node| args.nodes.is_empty() || args.nodes.iter().any(|name| is_called(node, name)));
    if let Some(data) = args.output.and_then(Listing::data) {
        return data.print_items(&nodes);
    }
    let has_agents = nodes.iter().any(|node| node.agent);
    let shown = |node: &NodeView| {
        let mut rows = rows(node, common::now());
        for row in &mut rows {
            row.truncate(args.output.map_or(NARROW, |_| row.len()));
            row.retain(|(head, _)| has_agents || *head != "AGENT");
        }
        rows
    };
    // The head is printed even where Slurm shows no node.
    let model = shown(&NodeView::default()).pop().filter(|_| !args.no_headers);
    Table::default().print(model.as_ref(), &Vec::from_iter(nodes.iter().flat_map(shown)))
}

/// What one row shows: GPUs that are alike, or some of one GPU's shards.
struct Part<'a> {
    gpus: String,
    kind: Option<&'a String>,
    in_use: bool,
    holder: Option<&'a HolderView>,
}

fn parts(node: &NodeView) -> Vec<Part<'_>> {
    let (mut parts, mut shared) = (Vec::<Part<'_>>::new(), Vec::new());
    for GpuView {
        index,
        kind,
        in_use,
        holder,
        shards,
    } in &node.gpus
    {
        let (kind, in_use, holder) = (kind.as_ref(), *in_use, holder.as_ref());
        let is_alike = |it: &&mut Part<'_>| (it.kind, it.in_use, it.holder) == (kind, in_use, holder);
        if let Some(ShardsView { all, used, holders }) = shards {
            let known = holders.iter().map(|it| (it.shards, true, Some(&it.holder)));
            let hidden = holders.iter().map(|it| it.shards).fold(*used, u64::saturating_sub);
            let counts = known.chain([(hidden, true, None), (all.saturating_sub(*used), false, None)]);
            shared.extend(
                counts
                    .filter(|(count, ..)| *count > 0)
                    .map(|(count, in_use, holder)| Part {
                        gpus: format!("{index}({count}/{all})"),
                        kind,
                        in_use,
                        holder,
                    }),
            );
        } else if let Some(part) = parts.iter_mut().find(is_alike) {
            part.gpus += &format!(",{index}");
        } else {
            parts.push(Part {
                gpus: index.to_string(),
                kind,
                in_use,
                holder,
            });
        }
    }
    parts.into_iter().chain(shared).collect()
}

fn rows(node: &NodeView, now: Epoch) -> Vec<Cells> {
    let row = |part: Option<&Part<'_>>| {
        let holder = part.and_then(|part| part.holder);
        let who = match (part, holder) {
            (None, _) => String::new(),
            (_, Some(HolderView { pod: Some(pod), .. })) => format!("pod:{pod}"),
            (_, Some(job)) => format!("batch:{}", job.name),
            (Some(part), None) if part.in_use => "unknown".to_owned(),
            _ if node.available => "free".to_owned(),
            _ => "unavailable".to_owned(),
        };
        let end = holder.and_then(|job| output::epoch(job.end.as_deref()?));
        vec![
            ("NODE", node.name.clone()),
            ("STATE", node.state.clone()),
            ("GPUS", part.map(|part| part.gpus.clone()).unwrap_or_default()),
            ("TYPE", part.and_then(|part| part.kind.cloned()).unwrap_or_default()),
            ("HOLDER", who),
            ("JOB", holder.map(|job| job.job.to_string()).unwrap_or_default()),
            ("USER", holder.map(|job| job.user.clone()).unwrap_or_default()),
            ("LEFT", end.map(|end| span(end - now)).unwrap_or_default()),
            ("AGENT", if node.agent { "yes" } else { "no" }.to_owned()),
            ("CPUS", format!("{}/{}", node.used_cpus, node.cpus)),
            ("MEMORY", format!("{}/{}Mi", node.used_memory_mib, node.memory_mib)),
            ("PARTITIONS", node.partitions.join(",")),
            ("KUBERNETES", node.kubernetes_name.clone().unwrap_or_default()),
            ("REASON", node.reason.clone().unwrap_or_default()),
        ]
    };
    match &parts(node)[..] {
        [] => vec![row(None)],
        parts => parts.iter().map(Some).map(row).collect(),
    }
}

#[cfg(test)]
mod tests {
    use common::api::inspection::HolderView;

    use super::*;

    fn holders(node: &NodeView) -> Vec<String> {
        rows(node, 0)
            .iter()
            .map(|row| format!("{} {}", row[2].1, row[4].1))
            .collect()
    }

    #[test]
    fn each_holder_has_one_row_and_a_closed_node_has_nothing_free() {
        let batch = Some(HolderView {
            job: 1,
            name: "sim".into(),
            ..HolderView::default()
        });
        let pod = Some(HolderView {
            job: 2,
            pod: Some("ml/train".into()),
            ..HolderView::default()
        });
        let gpus = (0..).zip([
            (true, batch.clone()),
            (true, pod),
            (true, batch),
            (true, None),
            (false, None),
        ]);
        let gpus = gpus
            .map(|(index, (in_use, holder))| GpuView {
                index,
                kind: None,
                in_use,
                holder,
                shards: None,
            })
            .collect();
        let node = NodeView {
            gpus,
            available: true,
            ..NodeView::default()
        };
        assert_eq!(
            holders(&node),
            ["0,2 batch:sim", "1 pod:ml/train", "3 unknown", "4 free"]
        );
        assert_eq!(
            holders(&NodeView {
                available: false,
                ..node
            })[3],
            "4 unavailable"
        );
    }

    #[test]
    fn a_shared_gpu_has_a_row_for_each_holder_and_for_the_rest() {
        let known = serde_json::json!([{ "shards": 2, "pod": "ml/a" }, { "shards": 1, "name": "sim" }]);
        let gpu = serde_json::json!({ "index": 3, "inUse": true, "shards": { "all": 8, "used": 4, "holders": known } });
        let node = serde_json::from_value(serde_json::json!({ "available": true, "gpus": [gpu] })).unwrap();
        assert_eq!(
            holders(&node),
            ["3(2/8) pod:ml/a", "3(1/8) batch:sim", "3(1/8) unknown", "3(4/8) free"]
        );
    }

    #[test]
    fn a_node_without_gpus_is_still_listed() {
        assert_eq!(holders(&NodeView::default()), [" "]);
    }
}
