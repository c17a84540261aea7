//! Issues the credentials with which a shim can hold its own pod's job, and do nothing else.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context as _;
use common::Epoch;
use common::api::agent::SignedGrant;
use common::api::keys::annotation;
use common::api::protocol::{Credentials, CredentialsRequest, CredentialsResponse, Proof};
use common::api::request::Mode;
use common::api::{Reason, ReasonCode};
use common::k8s::{Pod, PodState, Progress, submission};
use common::slurm::sbatch::Submission;
use common::slurm::script::{Script, SessionTerms};
use common::ssh::{self, CertificateTerms, Endpoint, PublicKey};
use hyper::StatusCode;
use serde_json::json;

use super::unavailable;
use crate::context::Context;
use crate::flags::OnSuspend;
use crate::stop::{self, Action, Stop};
use admission::GpuQuota;
use runtime::http::Rejection;
use runtime::k8s::NodeMap;
use runtime::slurm::SshLogin;
use runtime::slurm::owners::RECHECK;

const CERTIFICATE_LIFE: Epoch = 3600;
/// Slurm remembers an ended job for this long by default, and the session script submits only if it finds none.
const SUBMIT_WINDOW: Epoch = 300;

pub async fn issue(context: &Context, pod: &Pod, call: CredentialsRequest) -> Result<CredentialsResponse, Rejection> {
    let key = PublicKey::from_openssh(&call.public_key)
        .map_err(|cause| Rejection(StatusCode::BAD_REQUEST, format!("cannot read the public key: {cause}")))?;
    if pod.life == PodState::Finished {
        return Err(Rejection(StatusCode::FORBIDDEN, "the pod has finished".into()));
    }
    let Some((node, submission)) = locate(context, pod).await? else {
        return without_slurm(context, pod).await;
    };
    let may_submit = pod.request.mode != Mode::Slurm && pod.annotations.job.is_none() && pod.is_active();
    // Only the leader tries a user's login first, so that one who has not enrolled costs few failed logins.
    if (pod.request.user.is_some() && !pod.annotations.granted)
        || (may_submit && hand_over_for_quota(context, pod).await?)
    {
        return Err(Rejection(
            StatusCode::CONFLICT,
            "the job is the webhook's to submit".into(),
        ));
    }
    let access = access(context, pod).await.map_err(unavailable)?;
    let to_submit = may_submit.then_some(&submission);
    let mut credentials = assemble(context, pod, &node, to_submit, access, &key).map_err(unavailable)?;
    if let Some(snapshot) = context.slurm.cache.last() {
        let asked = submission.request.partition.as_deref();
        let partition = pod.annotations.partition.as_deref().or(asked);
        credentials.over_time_seconds = snapshot.config.over_time_seconds(&snapshot.info, partition);
    }
    Ok(CredentialsResponse::Credentials(credentials))
}

/// Tells whether a quota limits the pod's GPUs, which only the leader can count. The leader submits for each pod that has
/// a reason and no job, so it will for this one even if the quota is deleted.
async fn hand_over_for_quota(context: &Context, pod: &Pod) -> Result<bool, Rejection> {
    let Some(gpus) = &pod.request.gpus else {
        return Ok(false);
    };
    let quotas = GpuQuota::of_namespace(&*context.quotas.filled().await, &pod.namespace);
    let applies = |quota: &&Arc<GpuQuota>| quota.limits_on(&pod.quota_scopes, gpus).next().is_some();
    let Some(quota) = quotas.iter().find(applies) else {
        return Ok(false);
    };
    if pod.annotations.reason.is_none() {
        let why = format!("its GPUs are being counted against the ResourceQuota {}", quota.name);
        let annotations = Reason::patch(Some(&Reason::new(ReasonCode::QuotaCheck, why)));
        let marked = pod.patch(&context.client, annotations.into(), json!({}));
        marked.await.map_err(unavailable)?;
    }
    Ok(true)
}

/// Slurm's name for the pod's node, and the job that the pod would submit there. Nothing if Slurm has no such node.
pub async fn locate(context: &Context, pod: &Pod) -> Result<Option<(String, Submission)>, Rejection> {
    let nodes = context.nodes.filled().await;
    let node = pod
        .node
        .as_deref()
        .and_then(|name| nodes.get(name))
        .ok_or_else(|| unavailable("the pod has no node yet"))?;
    let cache = &context.slurm.cache;
    // An old snapshot can say where a node is. Only a new one can say that Slurm has no such node.
    let usable = cache
        .last()
        .filter(|snapshot| node.in_slurm(&snapshot.info).is_some() || snapshot.at.elapsed() < Duration::from_secs(3));
    let snapshot = match usable {
        Some(snapshot) => snapshot,
        None => cache.fresh().await.map_err(unavailable)?,
    };
    let Some(slurm_node) = node.in_slurm(&snapshot.info) else {
        return Ok(None);
    };
    // A pod that has its job keeps it.
    if pod.annotations.job.is_none()
        && let Some(conflict) = NodeMap::new(&nodes, &snapshot.info).conflict(&node.name)
    {
        return Err(refuse(context, pod, conflict.to_owned()).await);
    }
    let submission = submission::on_node(pod, slurm_node, &snapshot.info, &context.installation);
    Ok(Some((
        slurm_node.name.clone(),
        submission.ok_or_else(|| unavailable("the pod's gang is not whole yet"))?,
    )))
}

async fn without_slurm(context: &Context, pod: &Pod) -> Result<CredentialsResponse, Rejection> {
    let unknown = format!("Slurm does not know node {}", pod.node.as_deref().unwrap_or_default());
    if pod.annotations.job.is_some() {
        return Err(unavailable(unknown));
    }
    if !pod.request.can_do_without_slurm() {
        let why = format!(
            "{unknown}. If it does by another name, annotate the node with {}",
            common::api::keys::node::SLURM_NAME
        );
        return Err(refuse(context, pod, why).await);
    }
    let why = format!("{unknown} and the pod needs no GPU, so it runs without a job");
    let grant = SignedGrant {
        pod_uid: pod.uid.clone(),
        ..SignedGrant::default()
    };
    let signed = runtime::tls::grant_signer(&context.state).map(|signer| signer.sign(&grant));
    let mut annotations = Reason::patch(Some(&Reason::new(ReasonCode::NoJobNeeded, &why)));
    annotations.insert(annotation::SIGNED_GRANT.into(), json!(signed));
    pod.patch(&context.client, annotations.into(), json!({}))
        .await
        .map_err(unavailable)?;
    Ok(CredentialsResponse::NoJob(why))
}

async fn refuse(context: &Context, pod: &Pod, why: String) -> Rejection {
    match stop::apply(context, pod, &Action::usual(pod, Stop::refused(&why))).await {
        Ok(_) => Rejection(StatusCode::FORBIDDEN, why),
        Err(error) => unavailable(error),
    }
}

/// How a shim gets to log in.
enum Access {
    OwnKey(SshLogin),
    /// By a certificate that the login's key signs, on these hosts.
    Certified(SshLogin, Vec<Endpoint>),
}

async fn access(context: &Context, pod: &Pod) -> anyhow::Result<Access> {
    let slurm = &context.slurm;
    if let Some(user) = pod.request.user.clone() {
        let hosts = slurm.verify_owner(&pod.namespace, &user, RECHECK).await?;
        let key = slurm.owners.authority().await?.into();
        return Ok(Access::Certified(SshLogin { user, key }, hosts));
    }
    // Under another account the shim would not find its job, and would take it for gone.
    let is_owner = |login: &SshLogin| pod.annotations.user.as_ref().is_none_or(|user| *user == login.user);
    if let Some(own) = slurm.logins.own(&pod.namespace)?.filter(is_owner) {
        return Ok(Access::OwnKey(own));
    }
    let site = Some(slurm.logins.shared()?).filter(is_owner);
    let site = site.context("the namespace's Secret no longer has the key of the user who owns the job")?;
    let hosts = slurm.hosts.for_certificates(&site.user)?;
    Ok(Access::Certified(site, hosts))
}

fn assemble(
    context: &Context,
    pod: &Pod,
    node: &str,
    submission: Option<&Submission>,
    access: Access,
    key: &PublicKey,
) -> anyhow::Result<Credentials> {
    let (slurm, now) = (&context.slurm, common::now());
    let submit_until = submission.map_or(0, |_| now + SUBMIT_WINDOW);
    let session = SessionTerms {
        name: &pod
            .job_name(&context.installation)
            .context("the pod's gang is not whole yet")?,
        pod_uid: &pod.uid,
        node,
        submission: submission.map(|submission| (submission, submit_until)),
        may_cancel: pod.request.gang.is_none(),
    };
    let command = match pod.progress {
        Progress::Waiting => Script::first_session(&slurm.site, &session),
        _ => Script::session(&slurm.site, &session),
    }
    .with_comments(slurm.stores_comments())
    .as_command();
    let (user, proof, endpoints) = match access {
        Access::OwnKey(SshLogin { user, key }) => (
            user,
            Proof::OwnKey {
                key: key.to_openssh(Default::default())?.to_string(),
                command,
            },
            slurm.hosts.endpoints(),
        ),
        Access::Certified(signer, endpoints) => {
            let id = format!("{}/{}", pod.namespace, pod.name);
            let terms = CertificateTerms {
                id: &id,
                user: &signer.user,
                command: &command,
                until: now + CERTIFICATE_LIFE,
            };
            let certificate = ssh::certify(&signer.key, key, &terms)?.to_openssh()?;
            (signer.user, Proof::Certificate(certificate), endpoints)
        }
    };
    Ok(Credentials {
        over_time_seconds: 0,
        needs_ecdsa: matches!(proof, Proof::Certificate(_)) && slurm.hosts.checks.needs_ecdsa.load(Ordering::Relaxed),
        endpoints,
        known_hosts: slurm.hosts.known_hosts(),
        user,
        proof,
        renew_at: now + CERTIFICATE_LIFE / 2,
        submit_until,
        heartbeat_seconds: slurm.site.heartbeat_seconds(),
        stop_on_suspend: context.flags.on_suspend != OnSuspend::Keep,
    })
}
