//! `doctor`: gathers facts, and has each judged by a plain function.

mod accounting;
mod agent;
mod finding;
mod gpu;
mod gpu_setup;
mod guard;
mod kubernetes;
mod kueue;
mod login;
mod other_pods;
mod retry;
mod slurm;
mod trial;
mod volume_stats;

use std::process::ExitCode;

use anyhow::Context;
use common::api::inspection::{Checkup, Question};

use self::finding::{Check, Finding, Verdict};
use self::kubernetes::{Registration, Replica};
use self::retry::retry_while;
use crate::cluster::{Cluster, describe};
use crate::output::{self, Data};
use crate::webhook;

#[derive(Debug, clap::Args)]
pub struct DoctorArgs {
    /// Runs no trial pod, and so creates nothing.
    #[arg(long)]
    no_trial: bool,
    #[command(flatten)]
    trial: trial::TrialArgs,
    /// The output's format.
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Data>,
}

const UNASKED: &str = "the webhook cannot be asked";

type Judge = fn(&Checkup) -> Finding;

const OF_THE_CHECKUP: [(&str, Judge); 8] = [
    ("ssh", login::ssh),
    ("host-key", login::host_key),
    ("certificate", login::certificate),
    ("slurm-path", login::path),
    ("slurm-version", slurm::version),
    ("node-names", slurm::node_names),
    ("kill-wait", slurm::kill_wait),
    ("gpu-option", slurm::gpu_option),
];

/// Prints each finding as it comes, since the trial takes a while.
struct Report {
    checks: Vec<Check>,
    format: Option<Data>,
}

impl Report {
    fn add(&mut self, check: &'static str, finding: Finding) -> anyhow::Result<()> {
        let check = Check { check, finding };
        if self.format.is_none() {
            output::print(&check.to_string())?;
        }
        self.checks.push(check);
        Ok(())
    }

    fn has_failed(&self) -> bool {
        self.checks.iter().any(|check| check.finding.outcome == Verdict::Fail)
    }
}

pub async fn run(cluster: &Cluster, args: &DoctorArgs) -> anyhow::Result<ExitCode> {
    let mut report = Report {
        checks: Vec::new(),
        format: args.output,
    };
    let version = cluster.client.apiserver_version().await;
    let version = version.context("cannot ask Kubernetes for its version")?.git_version;
    let kubelets = kubernetes::kubelets(cluster).await;
    report.add("kubernetes", kubernetes::version(&version, &kubelets))?;

    let replicas = kubernetes::replicas(cluster).await;
    let checkup = ask_a_replica(cluster, replicas.as_deref().unwrap_or_default()).await;
    let answer = checkup
        .as_ref()
        .map(|checkup| checkup.version.as_str())
        .map_err(String::as_str);
    report.add(
        "webhook",
        kubernetes::webhook(&cluster.injector_namespace, &replicas, answer),
    )?;
    let lacks_bundle = |found: &Result<Registration, _>| {
        checkup.is_ok() && found.as_ref().is_ok_and(|found| found.has_bundle == Some(false))
    };
    let registration = retry_while(lacks_bundle, || kubernetes::registration(cluster)).await;
    report.add("admission", kubernetes::admission(&registration))?;
    for (check, judge) in OF_THE_CHECKUP {
        report.add(check, checkup.as_ref().map_or_else(|_| Finding::skip(UNASKED), judge))?;
    }
    let [volume_stats, guard] = match &checkup {
        Ok(checkup) => {
            let (periods, workloads) = tokio::join!(volume_stats::gather(cluster, checkup), guard::gather(cluster));
            [
                volume_stats::judge(&periods, checkup.shared_nodes().len()),
                guard::judge(&workloads, checkup),
            ]
        }
        Err(_) => skipped(UNASKED),
    };
    report.add("volume-stats", volume_stats)?;
    report.add("guard", guard)?;

    let [pod, keeper, gpu] = match &checkup {
        _ if args.no_trial => skipped("--no-trial"),
        Ok(checkup) if !report.has_failed() => trial::run(cluster, &args.trial, checkup).await?,
        _ => skipped("mend the failures above first"),
    };
    report.add("trial-pod", pod)?;
    report.add("keeper", keeper)?;
    report.add("gpu", gpu)?;
    // After the trial, which can show an agent that its runtime drops devices.
    let shared = checkup.as_ref().map(Checkup::shared_nodes).unwrap_or_default();
    let agents = agent::gather(cluster).await;
    let refusal = checkup.as_ref().ok().and_then(|checkup| checkup.agent_refusal.as_ref());
    let refused = refusal.map(|refusal| agent::refused(refusal, &cluster.injector_namespace));
    report.add("agent", refused.unwrap_or_else(|| agent::judge(&agents, &shared)))?;
    let setup = match &checkup {
        Ok(checkup) => gpu_setup::check(cluster, checkup, &agents).await,
        Err(_) => Finding::skip(UNASKED),
    };
    report.add("gpu-setup", setup)?;
    let others = match &checkup {
        Ok(checkup) if !shared.is_empty() => other_pods::check(cluster, checkup, &agents)
            .await
            .unwrap_or_else(Finding::skip),
        Ok(_) => Finding::skip("no node is known to be shared"),
        Err(_) => Finding::skip(UNASKED),
    };
    report.add("other-pods", others)?;
    if let Some(finding) = kueue::check(cluster).await {
        report.add("kueue", finding)?;
    }
    // After the trial, since pods run whether or not accounting works.
    let accounting = checkup.as_ref().map(accounting::judge);
    report.add("accounting", accounting.unwrap_or_else(|_| Finding::skip(UNASKED)))?;
    if let Some(format) = report.format {
        format.print_items(&report.checks)?;
    }
    Ok(if report.has_failed() {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

fn skipped<const N: usize>(why: &str) -> [Finding; N] {
    std::array::from_fn(|_| Finding::skip(why))
}

/// One that is not Ready if it answers: it has the trouble, and in a rollout the newest settings.
async fn ask_a_replica(cluster: &Cluster, replicas: &[Replica]) -> Result<Checkup, String> {
    let mut running: Vec<_> = replicas.iter().filter(|replica| replica.is_running).collect();
    running.sort_by_key(|replica| replica.problem.is_none());
    let mut failure = "no replica runs".to_owned();
    for replica in running {
        match webhook::ask(cluster, webhook::Replica::Named(&replica.name), Question::Checkup).await {
            Ok(checkup) => return Ok(checkup),
            Err(error) => failure = describe(error),
        }
    }
    Err(failure)
}
