//! The facts that `kubectl slurm doctor` judges. Each is found anew, over new connections.
//!
//! Nothing is changed, except that the webhook takes in what a host was seen to do with a certificate.

use std::time::Duration;

use common::api::inspection::{Checkup, Host, LoginFailure, NodeMapping, SLURM_PROGRAMS, SlurmFacts};
use common::slurm::reply::Answers;
use common::slurm::script::READ_FROM_STDIN;
use common::slurm::{ClusterInfo, Config};
use common::ssh::{self, Connection, Endpoint};
use futures::future::{OptionFuture, join_all};
use runtime::slurm::forced_command::{self, CheckResult};
use runtime::slurm::{Slurm, SshLogin};

use crate::context::Context;
use crate::controllers::node_labels::agent_block;

/// Those that our scripts need and a lean host may lack.
const OTHER_PROGRAMS: [&str; 3] = ["base64", "od", "timeout"];
/// Slurm's commands try a silent controller for a long time.
const TIMEOUT: Duration = Duration::from_secs(15);

pub async fn examine(context: &Context) -> Checkup {
    let Context { settings, slurm, .. } = context;
    let has_certificates = context.flags.slurm.ssh_certificates;
    let exempt = &settings.rules.guard_exempt_namespaces;
    let mut checkup = Checkup {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        shim_image: settings.shim_image.clone(),
        ssh_secret: context.flags.slurm.ssh_secret.clone(),
        user: slurm.logins.site_user().to_owned(),
        known_hosts_given: slurm.logins.given_known_hosts().is_some(),
        certificates_on: has_certificates,
        grace_capped: settings.cap_grace_period,
        guard_taint: settings.rules.guard_taint.clone(),
        guard_exempt_namespaces: exempt.sources().map(str::to_owned).collect(),
        guards_gpus: !settings.rules.allow_uninjected_gpus,
        device_variables: settings.device_variables().into_iter().map(str::to_owned).collect(),
        gpu_variable: settings
            .gpu_resources
            .first()
            .map(|gpu| gpu.variable.clone())
            .unwrap_or_default(),
        gpu_resources: settings.gpu_resources.iter().map(|gpu| gpu.resource.clone()).collect(),
        gpu_device_prefix: settings.gpu_device_prefix.clone(),
        runtime_class: settings.runtime_class.clone(),
        agent_refusal: agent_block::refusal(&context.client).await.ok().flatten(),
        ..Checkup::default()
    };
    let ssh_login = match slurm.logins.site() {
        Ok(ssh_login) => ssh_login,
        Err(why) => {
            checkup.key_trouble = Some(format!("{why:#}"));
            return checkup;
        }
    };
    checkup.public_key = ssh_login.public_key();
    let endpoints = context.flags.slurm.endpoints();
    let check = |endpoint| check_host(slurm, has_certificates, &ssh_login, endpoint);
    let checked_hosts = join_all(endpoints.iter().map(check)).await;
    if has_certificates {
        let checks = endpoints
            .iter()
            .zip(&checked_hosts)
            .filter_map(|(endpoint, check)| Some((endpoint, check.checked?)));
        slurm.hosts.checks.record(&ssh_login.user, checks).await;
    }
    let has_scontrol = |missing: &Vec<String>| !missing.iter().any(|program| program == "scontrol");
    let with_scontrol = checked_hosts.iter().find(|it| it.host.missing.iter().any(has_scontrol));
    let connection = with_scontrol.and_then(|check| check.connection.as_ref());
    // A second refused login would tell nothing new, and sshd counts each against our address.
    let has_login = checked_hosts.iter().any(|check| check.host.missing.is_some());
    (checkup.slurm, checkup.accounting) = tokio::join!(
        OptionFuture::from(connection.map(|connection| ask_slurm(context, connection))),
        OptionFuture::from(has_login.then(|| accounting::examine(&context.accounting))),
    );
    for (HostCheck { mut host, .. }, endpoint) in checked_hosts.into_iter().zip(&endpoints) {
        if has_certificates && let Some(checked) = slurm.hosts.checks.on(&ssh_login.user, endpoint) {
            host.danger = checked.danger(&ssh_login.user, endpoint);
        }
        checkup.hosts.push(host);
    }
    checkup
}

#[derive(Default)]
struct HostCheck {
    host: Host,
    connection: Option<Connection>,
    checked: Option<CheckResult>,
}

async fn check_host(slurm: &Slurm, has_certificates: bool, ssh_login: &SshLogin, endpoint: &Endpoint) -> HostCheck {
    let mut check = HostCheck::default();
    check.host.name = endpoint.to_string();
    let steps = async {
        let login = slurm.hosts.login(ssh_login);
        let connection = check
            .connection
            .insert(slurm.hosts.transport.connect(&login, endpoint).await?);
        // Before any command, since a host that runs none of ours may still run a tenant's.
        let prove = || forced_command::prove(&*slurm.hosts.transport, &login, endpoint, "doctor");
        let proof = OptionFuture::from(has_certificates.then(prove)).await.transpose();
        check.checked = proof.iter().flatten().next().map(|proof| proof.result);
        let script = slurm
            .script()
            .list_missing(&[&SLURM_PROGRAMS[..], &OTHER_PROGRAMS].concat());
        let answers = Answers::parse(&connection.run(READ_FROM_STDIN, &script.for_stdin(), TIMEOUT).await?);
        let missing = answers.get("missing").map_err(LoginFailure::NoShell)?;
        check.host.missing = Some(missing.split_whitespace().map(str::to_owned).collect());
        match proof?.map(|proof| proof.result) {
            Some(CheckResult::Refuses) => Err(LoginFailure::CertificateRefused),
            _ => Ok(()),
        }
    };
    check.host.trouble = steps.await.err();
    check
}

async fn ask_slurm(context: &Context, connection: &Connection) -> Result<SlurmFacts, String> {
    let script = context.slurm.script().ask("config", ["scontrol", "show", "config"]);
    let script = script.ask("nodes", ["scontrol", "--all", "--oneliner", "show", "node"]);
    let answers = match connection.run(READ_FROM_STDIN, &script.for_stdin(), TIMEOUT).await {
        Ok(output) => Answers::parse(&output),
        Err(ssh::Error::Lost(cause)) => return Err(format!("scontrol: {cause}")),
        Err(error) => return Err(error.to_string()),
    };
    let config = Config::parse(answers.get("config")?).ok_or("cannot read the output of `scontrol show config`")?;
    let info = ClusterInfo::parse(answers.get("nodes")?, "");
    let gpu_options = super::gpu_option::try_each(context, connection).await;
    let nodes = context
        .nodes
        .now()
        .ok_or("the webhook has not been able to list Kubernetes' nodes")?;
    let twins = nodes.values().map(|node| NodeMapping {
        kubernetes: node.name.clone(),
        annotation: node.slurm_name.clone(),
        slurm: node.in_slurm(&info).map(|slurm_node| slurm_node.name.clone()),
        control_plane: node.labels.contains_key("node-role.kubernetes.io/control-plane"),
    });
    let gpu = context.settings.gpu_resources.first().map(|gpu| &gpu.gres);
    let has_gpus = |slurm_node: &common::slurm::Node| gpu.is_some_and(|gpu| gpu.count_in(&slurm_node.gres) > 0);
    let gpu_nodes = nodes.values().filter(|node| node.in_slurm(&info).is_some_and(has_gpus));
    Ok(SlurmFacts {
        gpu_options,
        agent_nodes: nodes
            .values()
            .filter(|node| node.has_agent())
            .map(|node| node.name.clone())
            .collect(),
        gpu_nodes: gpu_nodes.map(|node| node.name.clone()).collect(),
        twins: twins.collect(),
        nodes: info.nodes.into_keys().collect(),
        cluster: config.cluster,
        version: config.version,
        kill_wait_seconds: config.kill_wait_seconds,
    })
}
