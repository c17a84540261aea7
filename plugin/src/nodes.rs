//! `nodes`: a row for each holder of a node's GPUs.

use anyhow::ensure;
use common::Epoch;
use common::api::inspection::{GpuView, HolderView, NodeView, Question};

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

fn rows(node: &NodeView, now: Epoch) -> Vec<Cells> {
    let mut groups: Vec<Vec<&GpuView>> = Vec::new();
    for gpu in &node.gpus {
        let alike =
            |other: &&GpuView| (&other.kind, other.in_use, &other.holder) == (&gpu.kind, gpu.in_use, &gpu.holder);
        match groups.iter_mut().find(|group| group.iter().all(alike)) {
            Some(group) => group.push(gpu),
            None => groups.push(vec![gpu]),
        }
    }
    if groups.is_empty() {
        groups.push(Vec::new());
    }
    let row = |group: &Vec<&GpuView>| {
        let holder = group.first().and_then(|gpu| gpu.holder.as_ref());
        let who = match (group.first(), holder) {
            (None, _) => String::new(),
            (_, Some(HolderView { pod: Some(pod), .. })) => format!("pod:{pod}"),
            (_, Some(job)) => format!("batch:{}", job.name),
            (Some(gpu), None) if gpu.in_use => "unknown".to_owned(),
            _ if node.available => "free".to_owned(),
            _ => "unavailable".to_owned(),
        };
        let end = holder.and_then(|job| output::epoch(job.end.as_deref()?));
        let indexes = Vec::from_iter(group.iter().map(|gpu| gpu.index.to_string()));
        let kind = group.first().and_then(|gpu| gpu.kind.clone());
        vec![
            ("NODE", node.name.clone()),
            ("STATE", node.state.clone()),
            ("GPUS", indexes.join(",")),
            ("TYPE", kind.unwrap_or_default()),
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
    groups.iter().map(row).collect()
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
    fn a_node_without_gpus_is_still_listed() {
        assert_eq!(holders(&NodeView::default()), [" "]);
    }
}
