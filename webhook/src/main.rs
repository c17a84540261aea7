use std::process::ExitCode;

use k8s_slurm_injector::app;
use k8s_slurm_injector::cli::{Cli, Command, generate, uninstall};

/// glibc's allocator took a quarter of a review's time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let cli = Cli::from_arguments();
    let logs_json = cli.command.is_none() && cli.flags.logs_json();
    let result = match cli.command {
        Some(Command::Generate { what }) => generate::text(what, &Cli::definition()).map(|text| {
            print!("{text}");
            ExitCode::SUCCESS
        }),
        Some(Command::Uninstall) => uninstall::run(&cli.flags.admission()),
        None => app::run(cli.flags).map(|()| ExitCode::SUCCESS),
    };
    result.unwrap_or_else(|error| {
        if logs_json {
            tracing::error!("{error:#}");
        } else {
            eprintln!("error: {error:#}");
        }
        ExitCode::FAILURE
    })
}
