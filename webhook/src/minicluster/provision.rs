//! Creates a MiniCluster's objects. Any step can be repeated, and none touches an object that is someone else's.

use std::fmt::Debug;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Secret, Service};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::files::files;
use super::objects::{self, Site};
use super::plan::{HEADLESS_LABEL, Part, Plan};
use super::template::Unfit;

/// An object of someone else's has a name that we need.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NameTaken(String);

pub fn api<K>(client: &Client, plan: &Plan<'_>) -> Api<K>
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
{
    Api::namespaced(client.clone(), plan.cluster.metadata.namespace.as_deref().unwrap_or_default())
}

pub fn is_owned_by(object: &impl ResourceExt, uid: &str) -> bool {
    object.owner_references().iter().any(|owner| owner.uid == uid)
}

/// Fails with [`Unfit`] where no retry can help.
pub async fn provision(client: &Client, plan: &Plan<'_>, site: &Site) -> anyhow::Result<()> {
    // Dry runs first: pods whose Secret is refused would hold their nodes and never start.
    let mut jobs = Vec::new();
    for part in plan.parts() {
        let (job, files) = (objects::job(plan, part, site)?, files(plan, part)?);
        if let Some(trial) = create::<Job>(client, plan, job.clone(), true).await? {
            create::<Secret>(client, plan, objects::secret(plan, part, &trial, &files), true).await?;
        }
        jobs.push((part, job, files));
    }
    join_service(client, plan).await?;
    for (part, job, files) in jobs {
        let job = match create::<Job>(client, plan, job, false).await? {
            Some(job) => job,
            None => existing_job(client, plan, part).await?,
        };
        create::<Secret>(client, plan, objects::secret(plan, part, &job, &files), false).await?;
    }
    Ok(())
}

/// `None` if the name is in use.
async fn create<K>(client: &Client, plan: &Plan<'_>, object: Value, dry_run: bool) -> anyhow::Result<Option<K>>
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
{
    let parameters = PostParams { dry_run, ..PostParams::default() };
    match api::<K>(client, plan).create(&parameters, &serde_json::from_value(object)?).await {
        Ok(created) => Ok(Some(created)),
        Err(kube::Error::Api(refusal)) if refusal.code == 409 => Ok(None),
        Err(kube::Error::Api(refusal)) if matches!(refusal.code, 400 | 422) => Err(Unfit(refusal.message).into()),
        Err(error) => Err(error.into()),
    }
}

async fn existing_job(client: &Client, plan: &Plan<'_>, part: Part) -> anyhow::Result<Job> {
    let name = plan.job_name(part);
    let job = api::<Job>(client, plan).get(&name).await?;
    if is_owned_by(&job, &plan.uid) {
        return Ok(job);
    }
    Err(NameTaken(format!("another Job is named {name}: delete it, or give the MiniCluster another name")).into())
}

async fn join_service(client: &Client, plan: &Plan<'_>) -> anyhow::Result<()> {
    let (services, name) = (api::<Service>(client, plan), &plan.spec.network.headless_name);
    let is_foreign = |service: Service| service.labels().get(HEADLESS_LABEL) != Some(name);
    if services.get_opt(name).await?.is_some_and(is_foreign) {
        return Err(NameTaken(format!("another Service is named {name}: set network.headlessName")).into());
    }
    // Each MiniCluster is a manager of its own, so that it adds its owner reference and leaves the others'.
    let manager = PatchParams::apply(&format!("minicluster-{}", plan.uid));
    services.patch(name, &manager, &Patch::Apply(objects::service(plan))).await?;
    Ok(())
}
