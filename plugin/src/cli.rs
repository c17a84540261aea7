//! The command line. A flag that kubectl has keeps its name and meaning.

use clap::{Parser, Subcommand};

use crate::cluster::Target;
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
