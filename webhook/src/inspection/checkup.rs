//! The facts that `kubectl slurm doctor` judges. Each is found anew, over new connections, and nothing is changed.

use std::time::Duration;

use common::slurm::reply::Answers;
use common::slurm::script::READ_FROM_STDIN;
use common::slurm::{Config, Picture};
use common::ssh::{self, CertificateTerms, Connection, Endpoint, Identity};
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::slurm::Account;

pub const SLURM_PROGRAMS: [&str; 5] = ["sbatch", "scancel", "scontrol", "squeue", "srun"];
/// Those that our scripts need and a lean host may lack.
const OTHER_PROGRAMS: [&str; 3] = ["base64", "od", "timeout"];
/// Slurm's commands try a silent controller for a long time.
const PATIENCE: Duration = Duration::from_secs(15);

/// The plugin may be of another release, so a field may be added with a default, and never renamed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Checkup {
    pub version: String,
    pub shim_image: String,
    pub ssh_secret: String,
    pub user: String,
    /// Why the site's key cannot be used. No host is tried then.
    pub key_trouble: Option<String>,
    pub public_key: String,
    pub known_hosts_given: bool,
    pub certificates_on: bool,
    pub grace_capped: bool,
    pub hosts: Vec<Host>,
    /// Absent if no host could run Slurm's commands.
    pub slurm: Option<Result<SlurmFacts, String>>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Host {
    pub name: String,
    /// The first step that failed.
    pub trouble: Option<Trouble>,
    /// The programs that are not on its PATH, if it could be asked.
    pub missing: Option<Vec<String>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Trouble {
    Unreachable(String),
    /// With its line for `known_hosts`.
    UnknownHost(String),
    /// With the fingerprint that it showed.
    HostKeyChanged(String),
    KeyRefused,
    /// The login worked, and a command did not.
    NoShell(String),
    CertificateRefused,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SlurmFacts {
    pub cluster: String,
    pub version: String,
    pub kill_wait_seconds: i64,
    pub nodes: Vec<String>,
    /// One for each of Kubernetes' nodes.
    pub twins: Vec<Twin>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Twin {
    pub kubernetes: String,
    pub annotation: Option<String>,
    pub slurm: Option<String>,
    pub control_plane: bool,
}

impl From<ssh::Error> for Trouble {
    fn from(error: ssh::Error) -> Self {
        match error {
            ssh::Error::Unreachable { cause, .. } => Self::Unreachable(cause),
            ssh::Error::UnknownHost { line, .. } => Self::UnknownHost(line),
            ssh::Error::HostKeyChanged { fingerprint, .. } => Self::HostKeyChanged(fingerprint),
            ssh::Error::KeyRefused { .. } | ssh::Error::EncryptedKey | ssh::Error::BadKey(_) => Self::KeyRefused,
            ssh::Error::CertificateRefused { .. } => Self::CertificateRefused,
            ssh::Error::Lost(cause) => Self::NoShell(cause),
        }
    }
}

pub async fn examine(context: &Context) -> Checkup {
    let Context { settings, slurm, .. } = context;
    let mut checkup = Checkup {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        shim_image: settings.shim_image.clone(),
        ssh_secret: settings.ssh_secret.clone(),
        user: slurm.accounts.site_user().to_owned(),
        known_hosts_given: slurm.accounts.given_known_hosts().is_some(),
        certificates_on: settings.ssh_certificates,
        grace_capped: settings.cap_grace_period,
        ..Checkup::default()
    };
    let account = match slurm.accounts.site() {
        Ok(account) => account,
        Err(why) => return Checkup { key_trouble: Some(format!("{why:#}")), ..checkup },
    };
    let public_key = account.key.public_key().to_openssh().unwrap_or_default();
    checkup.public_key = public_key.split(' ').take(2).collect::<Vec<_>>().join(" ");
    let endpoints = settings.endpoints();
    let visits = futures::future::join_all(endpoints.iter().map(|endpoint| visit(context, &account, endpoint))).await;
    let has_scontrol = |host: &Host| host.missing.as_ref().is_some_and(|all| !all.iter().any(|one| one == "scontrol"));
    if let Some((_, Some(connection))) = visits.iter().find(|(host, _)| has_scontrol(host)) {
        checkup.slurm = Some(ask_slurm(context, connection).await);
    }
    Checkup { hosts: visits.into_iter().map(|(host, _)| host).collect(), ..checkup }
}

async fn visit(context: &Context, account: &Account, endpoint: &Endpoint) -> (Host, Option<Connection>) {
    let (slurm, mut host, mut kept) = (&context.slurm, Host { name: endpoint.to_string(), ..Host::default() }, None);
    let steps = async {
        let plain = Identity { key: account.key.clone(), certificate: None };
        let connection = kept.insert(slurm.hosts.login(&account.user, &plain).connect(endpoint).await?);
        let script = slurm.script().list_missing(&[&SLURM_PROGRAMS[..], &OTHER_PROGRAMS].concat());
        let answers = Answers::parse(&connection.run(READ_FROM_STDIN, &script.for_stdin(), PATIENCE).await?);
        let missing = answers.get("missing").map_err(Trouble::NoShell)?;
        host.missing = Some(missing.split_whitespace().map(str::to_owned).collect());
        if context.settings.ssh_certificates {
            let key = ssh::generate_key()?;
            let terms =
                CertificateTerms { id: "doctor", user: &account.user, command: "true", until: common::now() + 600 };
            let certificate = Some(ssh::certify(&account.key, key.public_key(), &terms)?);
            slurm.hosts.login(&account.user, &Identity { key: key.into(), certificate }).connect(endpoint).await?;
        }
        Ok::<_, Trouble>(())
    };
    host.trouble = steps.await.err();
    (host, kept)
}

async fn ask_slurm(context: &Context, connection: &Connection) -> Result<SlurmFacts, String> {
    let script = context.slurm.script().ask("config", ["scontrol", "show", "config"]);
    let script = script.ask("nodes", ["scontrol", "--all", "--oneliner", "show", "node"]);
    let answers = match connection.run(READ_FROM_STDIN, &script.for_stdin(), PATIENCE).await {
        Ok(output) => Answers::parse(&output),
        Err(ssh::Error::Lost(cause)) => return Err(format!("scontrol: {cause}")),
        Err(error) => return Err(error.to_string()),
    };
    let config = Config::parse(answers.get("config")?).ok_or("cannot read the output of `scontrol show config`")?;
    let picture = Picture::parse(answers.get("nodes")?, "");
    let nodes = context.nodes.now().ok_or("the webhook has not been able to list Kubernetes' nodes")?;
    let twins = nodes.values().map(|node| Twin {
        kubernetes: node.name.clone(),
        annotation: node.slurm_name.clone(),
        slurm: node.in_slurm(&picture).map(|twin| twin.name.clone()),
        control_plane: node.labels.contains_key("node-role.kubernetes.io/control-plane"),
    });
    Ok(SlurmFacts {
        twins: twins.collect(),
        nodes: picture.nodes.into_keys().collect(),
        cluster: config.cluster,
        version: config.version,
        kill_wait_seconds: config.kill_wait_seconds,
    })
}
