//! Finds which of `sbatch`'s options for GPUs the site takes. `--test-only` passes its filters, and makes no job.

use std::time::Duration;

use common::api::inspection::GpuOptionTrial;
use common::api::request::{GpuOption, Request};
use common::slurm::reply::Answers;
use common::slurm::sbatch;
use common::slurm::script::READ_FROM_STDIN;
use common::ssh::Connection;
use common::units::Gres;

use crate::context::Context;

const TIMEOUT: Duration = Duration::from_secs(5);

/// The option in use comes first, and the others follow if it fails.
pub async fn try_each(context: &Context, connection: &Connection) -> Vec<GpuOptionTrial> {
    let (settings, mut trials) = (&context.settings, Vec::new());
    let others = GpuOption::ALL.into_iter().filter(|it| *it != settings.gpu_option);
    for option in [settings.gpu_option].into_iter().chain(others) {
        let Some(line) = test_line(context, option) else { break };
        let script = context.slurm.script().ask("test", line).for_stdin();
        // Silence says nothing of an option.
        let Ok(output) = connection.run(READ_FROM_STDIN, &script, TIMEOUT).await else {
            break;
        };
        let failure = Answers::parse(&output).get("test").err();
        let is_settled = failure.is_none() && trials.is_empty();
        trials.push(GpuOptionTrial { option, failure });
        if is_settled {
            break;
        }
    }
    trials
}

/// Nothing if Slurm has no GPU to ask for.
fn test_line(context: &Context, gpu_option: GpuOption) -> Option<Vec<String>> {
    let (snapshot, gpu) = (context.slurm.cache.last()?, context.settings.gpu_resources.first()?);
    let request = Request {
        tasks: 1,
        cpus_per_task: 1,
        gres: vec![Gres {
            count: 1,
            ..gpu.gres.clone()
        }],
        gpu_option,
        ..Request::default()
    };
    let able = Vec::from_iter(snapshot.info.nodes.values().filter(|node| node.could_serve(&request)));
    let partition = snapshot.info.partition_for_request(&request, &able)?;
    let fixed = "sbatch --test-only --job-name=slurm-doctor --nodes=1 --time=5 --chdir=/tmp --wrap=true".split(' ');
    let mut line = Vec::from_iter(fixed.map(str::to_owned));
    line.push(format!("--partition={}", partition.name));
    line.extend(sbatch::device_arguments(&request));
    Some(line)
}
