use std::process::ExitCode;

use k8s_slurm_injector::settings::{Cli, Command};
use k8s_slurm_injector::{app, generate};

fn main() -> ExitCode {
    let cli = Cli::from_arguments();
    let result = match cli.command {
        Some(Command::Generate { what }) => generate::text(what).map(|text| print!("{text}")),
        None => app::run(cli.settings),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
