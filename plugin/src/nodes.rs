//! `nodes`: a row for each holder of a node's GPUs.

use anyhow::bail;
use common::Epoch;
use common::api::inspection::{GpuView, NodeView, Question};

use crate::cluster::Cluster;
use crate::output::{self, Listing, Table, span};
use crate::webhook::{self, Replica};

const HEADS: [&str; 14] = [
    "NODE",
    "STATE",
    "GPUS",
    "TYPE",
    "HOLDER",
    "JOB",
    "USER",
    "LEFT",
    "AGENT",
    "CPUS",
    "MEMORY",
    "PARTITIONS",
    "KUBERNETES",
    "REASON",
];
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
    if let Some(name) = args
        .nodes
        .iter()
        .find(|name| !nodes.iter().any(|node| is_called(node, name)))
    {
        bail!("Slurm has no node {name:?}");
    }
    nodes.retain(|node| args.nodes.is_empty() || args.nodes.iter().any(|name| is_called(node, name)));
    if let Some(data) = args.output.and_then(Listing::data) {
        return data.print_items(&nodes);
    }
    let columns = if args.output.is_some() { HEADS.len() } else { NARROW };
    let head = (!args.no_headers).then(|| HEADS.map(String::from));
    let rows = head
        .into_iter()
        .chain(nodes.iter().flat_map(|node| rows(node, common::now())));
    let has_agents = nodes.iter().any(|node| node.agent);
    let shown = |row: [String; HEADS.len()]| {
        let cells = HEADS.into_iter().zip(row).take(columns);
        cells
            .filter(|(head, _)| has_agents || *head != "AGENT")
            .map(|(_, cell)| cell)
            .collect()
    };
    output::print(&Table::default().lay_out(rows.map(shown)))
}

fn rows(node: &NodeView, now: Epoch) -> Vec<[String; HEADS.len()]> {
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
            (_, Some(job)) => job
                .pod
                .as_ref()
                .map_or_else(|| format!("batch:{}", job.name), |pod| format!("pod:{pod}")),
            (Some(gpu), None) if gpu.in_use => "unknown".to_owned(),
            _ if node.available => "free".to_owned(),
            _ => "unavailable".to_owned(),
        };
        let end = holder.and_then(|job| output::epoch(job.end.as_deref()?));
        [
            node.name.clone(),
            node.state.clone(),
            group
                .iter()
                .map(|gpu| gpu.index.to_string())
                .collect::<Vec<_>>()
                .join(","),
            group.first().and_then(|gpu| gpu.kind.clone()).unwrap_or_default(),
            who,
            holder.map(|job| job.job.to_string()).unwrap_or_default(),
            holder.map(|job| job.user.clone()).unwrap_or_default(),
            end.map(|end| span(end - now)).unwrap_or_default(),
            if node.agent { "yes" } else { "no" }.to_owned(),
            format!("{}/{}", node.used_cpus, node.cpus),
            format!("{}/{}Mi", node.used_memory_mib, node.memory_mib),
            node.partitions.join(","),
            node.kubernetes_name.clone().unwrap_or_default(),
            node.reason.clone().unwrap_or_default(),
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
            .map(|row| format!("{} {}", row[2], row[4]))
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
