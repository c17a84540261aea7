//! The command line, and the subcommands that run once.

pub mod generate;
pub mod uninstall;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::generate::Generated;
use crate::flags::Flags;

/// Puts Kubernetes pods under Slurm.
#[derive(Debug, Parser)]
#[command(name = common::api::NAME, version, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Prints a file that is generated from the code.
    Generate { what: Generated },
    /// Stops admission and the webhook, deletes the pods that wait for a grant, and removes our finalizers, taint and
    /// node labels. It changes nothing while a workload's next pod would run outside Slurm.
    Uninstall,
}

impl Cli {
    pub fn definition() -> clap::Command {
        Self::command().mut_args(|flag| match flag.get_long().filter(|_| flag.get_env().is_none()) {
            Some(long) => {
                let variable = format!("SLURM_INJECTOR_{}", long.to_ascii_uppercase().replace('-', "_"));
                flag.env(&*variable.leak())
            }
            None => flag,
        })
    }

    pub fn from_arguments() -> Self {
        Self::from_arg_matches(&Self::definition().get_matches()).unwrap_or_else(|error| error.exit())
    }
}
