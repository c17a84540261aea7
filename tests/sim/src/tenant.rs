//! A tenant who tries, with its own pod's token, all that a shim can say. Promise 6 is that only its own pod suffers.

use std::time::Duration;

use common::api::protocol::{CREDENTIALS_PATH, CredentialsRequest, CredentialsResponse, Proof, REPORT_PATH, Report};
use common::slurm::script::{READ_FROM_STDIN, Script, Site};
use common::ssh::{self, Certificate, Identity, KnownHosts, Login, Transport};
use serde_json::json;
use shim::Webhook;
use tokio::time::sleep;

use crate::replica::Service;
use crate::{Pod, up_to};

pub(crate) async fn misuse_token(pod: Pod) {
    pod.give_up();
    let jobs = pod.cluster.slurm().jobs_of_pods();
    let job = fastrand::choice(jobs).unwrap_or_default();
    tracing::info!("The tenant aims at job {job}");
    log_in(&pod, job).await;
    let mut reports = [
        Report::Ending { job, reason: None },
        Report::Stopping { job },
        Report::AgentLost { job, seconds: u32::MAX },
        Report::Unseen { job },
        Report::WrongGpus { job },
        Report::Deferred("later".into()),
    ];
    fastrand::shuffle(&mut reports);
    for report in reports {
        Service::of(&pod)
            .post(REPORT_PATH, json!(report).to_string().into())
            .await
            .ok();
        sleep(up_to(Duration::from_secs(3))).await;
    }
}

async fn log_in(pod: &Pod, job: u32) -> Option<()> {
    let key = ssh::generate_key().unwrap();
    let public_key = key.public_key().to_openssh().unwrap();
    let call = json!(CredentialsRequest { public_key }).to_string().into();
    let (_, answer) = Service::of(pod).post(CREDENTIALS_PATH, call).await.ok()?;
    let CredentialsResponse::Credentials(credentials) = serde_json::from_slice(&answer).ok()? else {
        return None;
    };
    let certificate = match &credentials.proof {
        Proof::Certificate(text) => Some(Certificate::from_openssh(text).unwrap()),
        Proof::OwnKey { .. } => None,
    };
    let login = Login {
        user: credentials.user,
        identity: Identity {
            key: key.into(),
            certificate,
        },
        known_hosts: KnownHosts::parse(""),
    };
    let host = pod.cluster.login_host(Some(pod));
    let connection = host.connect(&login, &credentials.endpoints[0]).await.ok()?;
    let session = connection.start(READ_FROM_STDIN).await.ok()?;
    let site = Site {
        bin_dir: None,
        lease_seconds: 1,
        linger: true,
    };
    let script = Script::new(&site).ask("own", ["scancel", &job.to_string()]).for_stdin();
    let mut lines = ["submit", "query", "attach", "outcome 0 0 Exited", "release"];
    fastrand::shuffle(&mut lines);
    for line in [script.as_str()].into_iter().chain(lines) {
        session.send_line(line).await.ok()?;
        sleep(up_to(Duration::from_secs(3))).await;
    }
    Some(())
}
