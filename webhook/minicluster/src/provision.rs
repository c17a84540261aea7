//! Creates a MiniCluster's objects. Any step can be repeated, and none touches an object that is someone else's.

use admission::podspec::json::text;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Pod, Secret, Service};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::Value;

use super::checks;
use super::files::files;
use super::layout::{HEADLESS_LABEL, Layout};
use super::objects::{self, Installation};
use super::template::InvalidSpec;

/// An object of someone else's has a name that we need.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NameTaken(String);

pub fn is_owned_by(object: &impl ResourceExt, uid: &str) -> bool {
    object.owner_references().iter().any(|owner| owner.uid == uid)
}

/// Fails with [`InvalidSpec`] where no retry can help.
pub async fn provision(client: &Client, layout: &Layout<'_>, installation: &Installation) -> anyhow::Result<()> {
    let problems = checks::problems(layout);
    anyhow::ensure!(problems.is_empty(), InvalidSpec(problems.join("; ")));
    let (secrets, services) = (Kind::of::<Secret>(client, layout), Kind::of::<Service>(client, layout));
    // Dry runs first: pods whose Secret is refused would hold their nodes and never start.
    let mut workloads = Vec::new();
    for part in layout.parts() {
        let kind = if layout.is_bare_pod(part) {
            Kind::of::<Pod>
        } else {
            Kind::of::<Job>
        }(client, layout);
        let (workload, files) = (objects::job(layout, part, installation)?, files(layout, part)?);
        if let Some(trial) = kind.create(workload.clone(), true).await? {
            secrets
                .create(objects::secret(layout, part, Some(&trial), &files), true)
                .await?;
        }
        workloads.push((part, kind, workload, files));
    }
    join_service(client, layout).await?;
    for service in objects::port_services(layout) {
        let name = text(&service["metadata"]["name"]).to_owned();
        if services.create(service, false).await?.is_none() {
            services.existing(&name, &layout.uid).await?;
        }
    }
    for (part, kind, workload, files) in workloads {
        let owner = match kind.create(workload, false).await? {
            Some(created) => Some(created),
            None => kind.existing(&layout.job_name(part), &layout.uid).await?,
        };
        secrets
            .create(objects::secret(layout, part, owner.as_ref(), &files), false)
            .await?;
    }
    Ok(())
}

/// The objects of one kind in the MiniCluster's namespace.
struct Kind {
    resource: ApiResource,
    api: Api<DynamicObject>,
}

impl Kind {
    fn of<K: Resource<DynamicType = ()>>(client: &Client, layout: &Layout<'_>) -> Self {
        let resource = ApiResource::erase::<K>(&());
        Self {
            api: Api::namespaced_with(client.clone(), layout.namespace, &resource),
            resource,
        }
    }

    /// `None` if the name is in use.
    async fn create(&self, object: Value, dry_run: bool) -> anyhow::Result<Option<OwnerReference>> {
        let parameters = PostParams {
            dry_run,
            ..PostParams::default()
        };
        match self.api.create(&parameters, &serde_json::from_value(object)?).await {
            Ok(created) => Ok(created.owner_ref(&self.resource)),
            Err(kube::Error::Api(refusal)) if refusal.code == 409 => Ok(None),
            Err(kube::Error::Api(refusal)) if matches!(refusal.code, 400 | 422) => {
                Err(InvalidSpec(refusal.message).into())
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn existing(&self, name: &str, owner_uid: &str) -> anyhow::Result<Option<OwnerReference>> {
        let (found, kind) = (self.api.get(name).await?, &self.resource.kind);
        let taken = format!("another {kind} is named {name}: delete it, or use another name");
        anyhow::ensure!(is_owned_by(&found, owner_uid), NameTaken(taken));
        Ok(found.owner_ref(&self.resource))
    }
}

async fn join_service(client: &Client, layout: &Layout<'_>) -> anyhow::Result<()> {
    let services = Api::<Service>::namespaced(client.clone(), layout.namespace);
    let name = &layout.spec.network.headless_name;
    let is_foreign = |service: Service| service.labels().get(HEADLESS_LABEL) != Some(name);
    if services.get_opt(name).await?.is_some_and(is_foreign) {
        return Err(NameTaken(format!("another Service is named {name}: set network.headlessName")).into());
    }
    // Each MiniCluster is a manager of its own, so that it adds its owner reference and leaves the others'.
    let manager = PatchParams::apply(&format!("minicluster-{}", layout.uid));
    services
        .patch(name, &manager, &Patch::Apply(objects::service(layout)))
        .await?;
    Ok(())
}
