//! The command line. A flag that kubectl has keeps its name and meaning.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use crate::{doctor, enroll, history, nodes, queue, render, why};

/// Shows Slurm's side of pods, and checks an installation of k8s-slurm-injector.
#[derive(Debug, Parser)]
#[command(
    name = "kubectl-slurm",
    bin_name = "kubectl slurm",
    version,
    args_override_self = true
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Lists pods with their Slurm jobs.
    Queue(queue::QueueArgs),
    /// Shows each node's GPUs, and the pod or batch job that holds each.
    Nodes(nodes::NodesArgs),
    /// Says what a pod waits for, or why it ended.
    Why(why::WhyArgs),
    /// Lists a namespace's past pods, with their results and what they used.
    History(history::HistoryArgs),
    /// Prints the line of authorized_keys by which a user lets pods run as them.
    Enroll(enroll::EnrollArgs),
    /// Prints the injected pod and its sbatch line, and creates nothing.
    Render(render::RenderArgs),
    /// Checks the installation, and gives the fix for each failure.
    Doctor(doctor::DoctorArgs),
}

#[derive(Debug, Default, Args)]
#[command(next_help_heading = "Cluster")]
pub struct Target {
    /// The namespace, if not the context's.
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// The kubeconfig file, if not $KUBECONFIG or ~/.kube/config.
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context.
    #[arg(long, global = true)]
    pub context: Option<String>,
    /// The kubeconfig's cluster.
    #[arg(long, global = true)]
    pub cluster: Option<String>,
    /// The kubeconfig's user.
    #[arg(long, global = true)]
    pub user: Option<String>,
    /// A user to impersonate.
    #[arg(long = "as", global = true, value_name = "USER")]
    pub as_user: Option<String>,
    /// A group to impersonate. It may be repeated.
    #[arg(long, global = true, value_name = "GROUP")]
    pub as_group: Vec<String>,
    /// The namespace that the webhook runs in.
    #[arg(long, global = true, value_name = "NAMESPACE", env = "SLURM_INJECTOR_NAMESPACE", default_value = common::api::NAME)]
    pub injector_namespace: String,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_manual_names_every_command_and_flag() {
        Cli::command().debug_assert();
        let (manual, all) = (include_str!("../../docs/plugin.md"), Cli::command());
        for command in all.get_subcommands() {
            assert!(
                manual.contains(&format!("## {}\n", command.get_name())),
                "{}",
                command.get_name()
            );
            for flag in command
                .get_arguments()
                .chain(all.get_arguments())
                .filter_map(clap::Arg::get_long)
            {
                assert!(manual.contains(&format!("`--{flag}")), "--{flag}");
            }
        }
    }
}
