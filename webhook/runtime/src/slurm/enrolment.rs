//! Checks that sshd takes the certificates that the site's key signs. Readiness waits for that.
//!
//! A host that would run another command than theirs does not make a replica unready: running pods still need it.

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::anyhow;
use common::backoff::Backoff;
use common::ssh;
use futures::future::join_all;

use super::SshLogin;
use super::forced_command::{self, CheckResult};
use super::pools::Pools;
use crate::flags::SlurmFlags;
use crate::k8s::Entries;
use crate::readiness::Readiness;

pub const READINESS: &str = "ssh";
/// The entry of the state that names the last user and key that passed.
const PASSED: &str = "ssh-checked";
const RECHECK: Duration = Duration::from_secs(60);

pub(crate) async fn run(pools: &Pools, flags: &SlurmFlags, readiness: &Readiness) {
    let logins = &pools.logins;
    let mut changes = logins.site_secret_data.changes();
    tokio::join!(logins.filled(), pools.hosts.state.mirror.filled());
    let mut backoff = Backoff::up_to(Duration::from_secs(10));
    loop {
        changes.mark_unchanged();
        let result = async { verify(pools, flags, &logins.site()?).await }.await;
        let can_issue = pools.hosts.for_certificates(logins.site_user()).is_ok();
        let is_settled = matches!(result, Ok(true)) && (can_issue || !flags.ssh_certificates);
        let pause = if is_settled { RECHECK } else { backoff.next_delay() };
        readiness.set(READINESS, result.map(drop).map_err(|error| format!("{error:#}")));
        tokio::time::timeout(pause, changes.changed()).await.ok();
    }
}

/// Tells whether the next check can wait. An outage leaves standing what was proved before, so that admission goes on.
async fn verify(pools: &Pools, flags: &SlurmFlags, ssh_login: &SshLogin) -> anyhow::Result<bool> {
    let public = ssh_login.public_key();
    let subject = format!("{} {public}", ssh_login.user);
    let passed_before = pools.hosts.state.now().get(PASSED) == Some(&subject);
    let mut result = check(pools, flags, ssh_login).await;
    if flags.enroll && matches!(result, Err(ssh::Error::CertificateRefused { .. })) {
        let script = pools.script().enroll(public.split(' ').nth(1).unwrap_or_default());
        let answers = pools.of(ssh_login, true).run(script).await?;
        answers
            .get("enroll")
            .map_err(|why| anyhow!("cannot enroll: {why}. The line is: cert-authority,restrict {public}"))?;
        tracing::info!(
            "Made sure of the cert-authority line in the authorized_keys of {}",
            ssh_login.user
        );
        result = check(pools, flags, ssh_login).await;
    }
    match result {
        Ok(()) if passed_before => Ok(true),
        Ok(()) => {
            let record = |entries: &mut Entries| {
                entries.insert(PASSED.to_owned(), subject.clone());
                Ok(())
            };
            Ok(pools.hosts.state.update(record).await.is_ok())
        }
        Err(error) if passed_before && is_outage(&error) => Ok(false),
        // sshd also refuses a good key while it cannot read the account's home. Trying sooner would get us blocked.
        Err(error @ ssh::Error::KeyRefused { .. }) if passed_before => {
            tracing::warn!("{error}. It worked before, so this is taken for an outage");
            Ok(true)
        }
        Err(ssh::Error::CertificateRefused { endpoint, user }) => Err(anyhow!(
            "{endpoint} does not take our certificates yet. Start with --enroll, or add this line to \
             ~{user}/.ssh/authorized_keys: cert-authority,restrict {public}"
        )),
        Err(error) => Err(error.into()),
    }
}

async fn check(pools: &Pools, flags: &SlurmFlags, ssh_login: &SshLogin) -> Result<(), ssh::Error> {
    if let Err(error) = pools.of(ssh_login, true).run(pools.script()).await {
        pools.hosts.checks.record(&ssh_login.user, std::iter::empty()).await;
        return Err(error);
    }
    pools.hosts.pin_new_hosts(ssh_login).await;
    if !flags.ssh_certificates {
        return Ok(());
    }
    let (login, hosts) = (pools.hosts.login(ssh_login), pools.hosts.endpoints());
    let results = join_all(
        hosts
            .iter()
            .map(|host| forced_command::prove(&*pools.hosts.transport, &login, host, "readiness")),
    )
    .await;
    let checks = hosts
        .iter()
        .zip(&results)
        .filter_map(|(host, result)| Some((host, result.as_ref().ok()?.result)));
    let proofs = results
        .iter()
        .flatten()
        .filter(|proof| proof.result != CheckResult::Refuses);
    if let Some(needs_ecdsa) = proofs.map(|proof| proof.needs_ecdsa).max() {
        pools.hosts.checks.needs_ecdsa.store(needs_ecdsa, Ordering::Relaxed);
    }
    pools.hosts.checks.record(&ssh_login.user, checks).await;
    let taken = hosts
        .into_iter()
        .zip(results)
        .map(|(endpoint, result)| match result?.result {
            CheckResult::Refuses => Err(ssh::Error::CertificateRefused {
                endpoint,
                user: ssh_login.user.clone(),
            }),
            _ => Ok(()),
        });
    // One host is enough, and a refusal says more than another host's silence.
    taken
        .min_by_key(|result| (result.is_err(), result.as_ref().is_err_and(is_outage)))
        .unwrap_or(Ok(()))
}

fn is_outage(error: &ssh::Error) -> bool {
    matches!(error, ssh::Error::Unreachable { .. } | ssh::Error::Lost(_))
}
