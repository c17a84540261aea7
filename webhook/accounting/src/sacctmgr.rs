//! Reads and writes Slurm's records over SSH.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use common::slurm::reply::Answers;
use common::slurm::script::Script;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use runtime::slurm::{ConnectionPool, SshLogin, key_in};
use tokio::time::Instant;

use super::attempts::Attempts;
use super::db::{AccountingDb, cluster_name};
use super::writes::{Write, command_for};
use crate::context::Context;

/// Holds a key for accounting alone, if the site wants one.
const OWN_KEY: &str = "k8s-slurm-injector-ssh-accounting";
/// After this long the remaining writes are planned afresh, so that drift is noticed during a large import too.
const WRITING_TIME: Duration = Duration::from_secs(10);
const COMMANDS_PER_SCRIPT: usize = 10;
const NAMES_PER_SCRIPT: usize = 50;
const NAMES_PER_COMMAND: usize = 25;

pub struct Sacctmgr<'a> {
    context: &'a Context,
    pool: Arc<ConnectionPool>,
}

impl<'a> Sacctmgr<'a> {
    pub async fn new(context: &'a Context) -> Result<Self, String> {
        let account = identity(context).await.map_err(|error| format!("{error:#}"))?;
        Ok(Self {
            context,
            pool: context.slurm.trusted_pool(&account),
        })
    }

    pub async fn read(&self) -> Result<AccountingDb, String> {
        AccountingDb::parse(&self.run(AccountingDb::ask(self.context.slurm.script())).await?)
    }

    /// Only slurmctld knows which of several clusters is the login host's.
    pub async fn home_cluster(&self) -> Result<String, String> {
        let script = self.context.slurm.script();
        let answers = self.run(script.ask("config", ["scontrol", "show", "config"])).await?;
        let name = answers
            .get("config")
            .and_then(|config| cluster_name(config).ok_or("scontrol names none".into()));
        name.map_err(|why| format!("cannot tell which of Slurm's clusters is meant, so set controllerRef.name: {why}"))
    }

    /// Neighbours that differ only in the name share a command: on Slurm 22.05 each takes over half a second.
    pub async fn write(&self, writes: &[&Write], attempts: &mut Attempts) {
        let alike = |a: &&Write, b: &&Write| attempts.is_new(a) && attempts.is_new(b) && a.shape() == b.shape();
        let mut queue: Vec<_> = writes
            .chunk_by(alike)
            .flat_map(|group| group.chunks(NAMES_PER_COMMAND))
            .collect();
        queue.reverse();
        let deadline = Instant::now() + WRITING_TIME;
        while !queue.is_empty() && Instant::now() < deadline {
            let batch = next_batch(&mut queue);
            let tag = |index| format!("sacctmgr {index}");
            let ask = |script: Script, (index, group): (usize, &&[&Write])| script.ask(&tag(index), command_for(group));
            let answers = self
                .run(batch.iter().enumerate().fold(self.context.slurm.script(), ask))
                .await;
            for (index, group) in batch.into_iter().enumerate() {
                let outcome = answers
                    .as_ref()
                    .map_err(String::clone)
                    .and_then(|answers| answers.get(&tag(index)));
                if outcome.is_err() && answers.is_ok() && group.len() > 1 {
                    // One bad name refuses them all.
                    queue.extend(group.chunks(1));
                    continue;
                }
                for write in group {
                    match &outcome {
                        Ok(_) => tracing::info!("Wrote to Slurm because {}", write.difference),
                        Err(words) => tracing::debug!("Slurm refused a write ({}): {words}", write.difference),
                    }
                    attempts.record(write, outcome.clone().err());
                }
            }
            if answers.is_err() {
                return;
            }
        }
    }

    async fn run(&self, script: Script) -> Result<Answers, String> {
        self.pool.run(script).await.map_err(|error| error.to_string())
    }
}

/// Few enough commands, on few enough names, that a script ends in seconds.
fn next_batch<'a, T>(queue: &mut Vec<&'a [T]>) -> Vec<&'a [T]> {
    let (mut batch, mut names) = (Vec::new(), 0);
    while batch.len() < COMMANDS_PER_SCRIPT
        && names < NAMES_PER_SCRIPT
        && let Some(group) = queue.pop()
    {
        names += group.len();
        batch.push(group);
    }
    batch
}

pub(super) async fn identity(context: &Context) -> anyhow::Result<SshLogin> {
    context.slurm.logins.filled().await;
    let secret = Api::<Secret>::default_namespaced(context.client.clone())
        .get_opt(OWN_KEY)
        .await;
    let key = match secret.with_context(|| format!("cannot read the Secret {OWN_KEY}"))? {
        Some(secret) => key_in(&secret).with_context(|| format!("cannot use the Secret {OWN_KEY}"))?,
        None => context.slurm.logins.site()?.key,
    };
    Ok(SshLogin {
        user: context.user().to_owned(),
        key,
    })
}
