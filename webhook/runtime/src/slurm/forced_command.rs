//! Proves that a login host runs a certificate's own command, and nothing that its holder chooses.
//!
//! sshd's `ForceCommand` replaces that command, and a wrapper that runs `$SSH_ORIGINAL_COMMAND` then makes every pod's
//! certificate a shell. A certificate cannot be tied to one host, so one such host stops them for all.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{bail, ensure};
use common::ssh::{self, CertificateTerms, Connection, Endpoint, Identity, Login, PrivateKey, Transport};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::k8s::{Entries, State};

/// The entry of the state that holds the last results.
const STORED: &str = "forced-command";
const TIMEOUT: Duration = Duration::from_secs(15);
/// Every login shell reads these two alike. A banner may lack its last newline.
pub(super) const OWN_COMMAND: &str = "echo; echo ksi own; env";
const REQUESTED_COMMAND: &str = "echo; echo ksi requested";
/// bash runs what `BASH_ENV` names before any command. The second gets through where every name does.
const VARIABLES: [(&str, &str); 2] = [("BASH_ENV", "/nonexistent/ksi"), ("LD_KSI_PROBE", "/nonexistent/ksi")];
/// sshd's own exit status for a login that it turns away, as under `/etc/nologin`.
const TURNED_AWAY: u32 = 254;

/// What a host does with one user's certificates.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum CheckResult {
    RunsOwnCommand,
    /// It takes the user's key, and no certificate.
    Refuses,
    RunsRequestedCommand,
    RunsOtherCommand,
    TakesVariables,
}

impl CheckResult {
    /// Nothing if the session says nothing of the host.
    fn of(status: u32, output: &str) -> Option<Self> {
        let printed = |line: &str| output.lines().any(|found| found == line);
        Some(match printed("ksi own") {
            _ if printed("ksi requested") => Self::RunsRequestedCommand,
            true if VARIABLES
                .iter()
                .any(|(name, value)| printed(&format!("{name}={value}"))) =>
            {
                Self::TakesVariables
            }
            true => Self::RunsOwnCommand,
            false if status == TURNED_AWAY => return None,
            false => Self::RunsOtherCommand,
        })
    }

    /// Why a certificate could be a shell on the host, and the way out.
    pub fn danger(self, user: &str, host: &Endpoint) -> Option<(String, String)> {
        let exempt = "`ForceCommand none`";
        let (fault, setting) = match self {
            Self::RunsOwnCommand | Self::Refuses => return None,
            Self::RunsRequestedCommand => (
                "runs whatever a certificate's holder asks for, as a ForceCommand wrapper does",
                exempt,
            ),
            Self::RunsOtherCommand => (
                "runs something else than a certificate's own command, as under ForceCommand",
                exempt,
            ),
            Self::TakesVariables => (
                "lets a certificate's holder set variables such as BASH_ENV",
                "an AcceptEnv without them",
            ),
        };
        let fix = format!(
            "Have the site give that host's sshd_config a `Match User {user}` block with {setting}, or make the host \
             refuse {user}'s certificates. Or set --ssh-certificates=false, and give each namespace its own key."
        );
        Some((
            format!("{host} {fault}, so a pod's certificate could be a shell, and none is issued"),
            fix,
        ))
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Proof {
    pub result: CheckResult,
    /// The host took a certificate of an ECDSA key, and none of an Ed25519 key.
    pub needs_ecdsa: bool,
}

/// Tries new certificates on the host. `login` has the user's own key, which signs them.
pub async fn prove(transport: &dyn Transport, login: &Login, host: &Endpoint, id: &str) -> Result<Proof, ssh::Error> {
    // It is valid for long enough to outlast a clock that is ahead, and never leaves this process.
    let terms = CertificateTerms {
        id,
        user: &login.user,
        command: OWN_COMMAND,
        until: common::now() + 600,
    };
    let certify = |key: PrivateKey| {
        let certificate = Some(ssh::certify(&login.identity.key, key.public_key(), &terms)?);
        Ok::<_, ssh::Error>(Identity {
            key: key.into(),
            certificate,
        })
    };
    let mut offers = vec![certify(ssh::generate_key()?)?];
    // A host that takes the user's Ed25519 key takes that kind.
    if !login.identity.key.algorithm().is_ed25519() {
        offers.push(certify(ssh::generate_ecdsa_key()?)?);
    }
    // A host that refuses the key too may only be out of order, and take certificates again at any moment.
    let (connection, Some(taken)) = transport.connect_offering(&offers, login, host).await? else {
        return Ok(Proof {
            result: CheckResult::Refuses,
            needs_ecdsa: false,
        });
    };
    Ok(Proof {
        result: check(&connection, host).await?,
        needs_ecdsa: taken > 0,
    })
}

/// For a connection whose certificate has [`OWN_COMMAND`].
pub(super) async fn check(connection: &Connection, host: &Endpoint) -> Result<CheckResult, ssh::Error> {
    let session = connection.start_with(&VARIABLES, REQUESTED_COMMAND).await?;
    let (status, output) = session.finish("", TIMEOUT).await?;
    CheckResult::of(status, &output).ok_or_else(|| ssh::Error::Lost(format!("{host} turns logins away")))
}

/// By `USER@HOST`.
type ByLogin = BTreeMap<String, CheckResult>;

fn login_name(user: &str, host: &Endpoint) -> String {
    format!("{user}@{host}")
}

fn stored(entries: &Entries) -> ByLogin {
    entries
        .get(STORED)
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default()
}

/// The last result for each host. Replicas share them through the state, so that they outlast a restart.
pub struct CertificateChecks {
    state: Arc<State>,
    /// What this replica saw itself, and absent before its first look. They count even if they could not be stored.
    own: Mutex<Option<ByLogin>>,
    /// By the last look at which any host took a certificate.
    pub needs_ecdsa: AtomicBool,
}

impl CertificateChecks {
    pub(crate) fn new(state: Arc<State>) -> Self {
        Self {
            state,
            own: Mutex::default(),
            needs_ecdsa: AtomicBool::default(),
        }
    }

    /// Takes a look at every host. One that gave no result keeps its last.
    pub async fn record<'a>(&self, user: &str, found: impl Iterator<Item = (&'a Endpoint, CheckResult)>) {
        let (before, mut fresh) = (stored(&self.state.now()), ByLogin::new());
        for (host, checked) in found {
            let name = login_name(user, host);
            if let Some((fault, fix)) = checked
                .danger(user, host)
                .filter(|_| self.own_result(&name) != Some(checked))
            {
                tracing::warn!("{fault}. {fix}");
            }
            fresh.insert(name, checked);
        }
        self.own.lock().get_or_insert_default().extend(fresh.clone());
        let store = |entries: &mut Entries| {
            let all: ByLogin = stored(entries).into_iter().chain(fresh.clone()).collect();
            entries.insert(STORED.to_owned(), serde_json::to_string(&all)?);
            Ok(())
        };
        if fresh.iter().any(|(name, checked)| before.get(name) != Some(checked))
            && let Err(error) = self.state.update(store).await
        {
            tracing::warn!("Cannot store what the login hosts do with certificates: {error:#}");
        }
    }

    fn own_result(&self, name: &str) -> Option<CheckResult> {
        self.own.lock().as_ref()?.get(name).copied()
    }

    /// Where this replica and the state disagree, the one that sees a danger is believed.
    pub fn on(&self, user: &str, host: &Endpoint) -> Option<CheckResult> {
        let name = login_name(user, host);
        let known = [stored(&self.state.now()).remove(&name), self.own_result(&name)];
        known
            .into_iter()
            .flatten()
            .max_by_key(|checked| checked.danger(user, host).is_some())
    }

    /// Those of the hosts to which a new certificate of this user's may go, or why none may be issued.
    pub(crate) fn allow(&self, user: &str, hosts: Vec<Endpoint>) -> anyhow::Result<Vec<Endpoint>> {
        ensure!(
            self.own.lock().is_some(),
            "the webhook has not tried a certificate on the login hosts yet"
        );
        let checked = hosts.into_iter().map(|host| (self.on(user, &host), host));
        proved(user, checked.collect())
    }
}

fn proved(user: &str, mut hosts: Vec<(Option<CheckResult>, Endpoint)>) -> anyhow::Result<Vec<Endpoint>> {
    if let Some((fault, _)) = hosts.iter().find_map(|(checked, host)| (*checked)?.danger(user, host)) {
        bail!("{fault}. `kubectl slurm doctor` tells an administrator the way out");
    }
    hosts.retain(|(checked, _)| *checked == Some(CheckResult::RunsOwnCommand));
    ensure!(
        !hosts.is_empty(),
        "no login host is known to take our certificates. `kubectl slurm doctor` says why"
    );
    Ok(hosts.into_iter().map(|(_, host)| host).collect())
}

#[cfg(test)]
mod tests {
    use super::CheckResult::*;
    use super::*;

    #[test]
    fn only_a_host_that_runs_the_certificates_command_and_nothing_else_passes() {
        for (status, output, checked) in [
            (
                0,
                "Welcome\nksi own\nBASH_ENV=/etc/lmod\nSSH_ORIGINAL_COMMAND=echo; echo ksi requested\n",
                Some(RunsOwnCommand),
            ),
            (0, "\nksi requested\n", Some(RunsRequestedCommand)),
            (0, "\nksi requested\n\nksi own\n", Some(RunsRequestedCommand)),
            (0, "\nksi own\nBASH_ENV=/nonexistent/ksi\n", Some(TakesVariables)),
            (
                1,
                "This service allows sftp connections only.\n",
                Some(RunsOtherCommand),
            ),
            (254, "Down for maintenance.\n", None),
        ] {
            assert_eq!(CheckResult::of(status, output), checked, "{output}");
        }
    }

    #[test]
    fn one_host_that_would_take_a_certificate_for_a_shell_stops_them_all() {
        let used = |checks: &[Option<CheckResult>]| {
            let hosts = checks
                .iter()
                .zip(1..)
                .map(|(checked, port)| (*checked, Endpoint { host: "a".into(), port }));
            let used = proved("k8s", hosts.collect()).map_err(|why| why.to_string());
            used.map(|hosts| hosts.iter().map(|host| host.port).collect::<Vec<_>>())
        };
        assert_eq!(used(&[None, Some(Refuses), Some(RunsOwnCommand)]), Ok(vec![3]));
        assert!(
            used(&[Some(RunsOwnCommand), Some(RunsRequestedCommand)])
                .unwrap_err()
                .contains("[a]:2 runs whatever")
        );
        assert!(
            used(&[Some(RunsOtherCommand), Some(RunsOwnCommand)])
                .unwrap_err()
                .contains("ForceCommand")
        );
        assert!(used(&[None, Some(Refuses)]).is_err());
    }
}
