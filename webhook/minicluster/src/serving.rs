//! Installs the CRD of the Flux Operator's group, and leaves it alone if it is someone else's. Nothing ever removes it.

use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{Patch, PatchParams};
use kube::{Api, Resource};
use runtime::k8s::EventType;
use tokio::time::sleep;

use super::definitions::{self, OPERATORS_NAME};
use crate::context::Context;

const RETRY: Duration = Duration::from_secs(2);
const RECHECK: Duration = Duration::from_secs(15);

#[derive(Debug, PartialEq)]
enum Found {
    Nothing,
    Ours,
    Theirs(Box<ObjectReference>),
    Forbidden,
}

/// Runs the controller for as long as the flag is set and the CRD is ours.
pub async fn while_ours<F: Future<Output = ()>>(context: &Context, controller: impl Fn() -> F) {
    let is_wanted = context.flux_operator_api;
    loop {
        let mut found = look(context).await;
        if is_wanted && found == Found::Nothing {
            // So that admission is called before anyone can make an object.
            context.owns_flux_crd.send_replace(Some(true));
            sleep(RETRY).await;
        }
        if is_wanted && matches!(found, Found::Nothing | Found::Ours) {
            if let Err(error) = install(context, found == Found::Ours).await {
                tracing::warn!("Cannot install {OPERATORS_NAME}: {error}");
                context.owns_flux_crd.send_replace(Some(found == Found::Ours));
                sleep(RETRY).await;
                continue;
            }
            found = Found::Ours;
        }
        context.owns_flux_crd.send_replace(Some(found == Found::Ours));
        let changed = async {
            while look(context).await == found {
                sleep(RECHECK).await;
            }
        };
        match &found {
            Found::Ours if !is_wanted => changed.await,
            _ if !is_wanted => return,
            Found::Ours => tokio::select! {
                () = controller() => {}
                () = changed => {}
            },
            Found::Theirs(crd) => {
                let why = format!(
                    "--flux-operator-api is refused: {OPERATORS_NAME} is the Flux Operator's own, and we do not take it over. \
                     Turn the flag off, or uninstall that operator and its CRD"
                );
                tracing::error!("{why}");
                context
                    .events
                    .publish(*crd.clone(), EventType::Warning, "FluxOperatorInstalled", &why);
                changed.await;
            }
            Found::Nothing | Found::Forbidden => {
                tracing::error!("--flux-operator-api needs the rights in deploy/flux-operator-api: apply that folder");
                changed.await;
            }
        }
    }
}

async fn look(context: &Context) -> Found {
    let api = Api::<CustomResourceDefinition>::all(context.client.clone());
    loop {
        match api.get_metadata(OPERATORS_NAME).await {
            Ok(crd) if definitions::is_ours(&crd) => return Found::Ours,
            Ok(crd) => {
                let reference = ObjectReference {
                    resource_version: None,
                    ..crd.object_ref(&())
                };
                return Found::Theirs(reference.into());
            }
            Err(kube::Error::Api(status)) if status.code == 404 => return Found::Nothing,
            Err(kube::Error::Api(status)) if status.code == 403 => return Found::Forbidden,
            Err(error) => tracing::debug!("Cannot read {OPERATORS_NAME}: {error}"),
        }
        sleep(RETRY).await;
    }
}

/// Without force it fails on one that someone else has just made.
async fn install(context: &Context, is_ours: bool) -> kube::Result<()> {
    let mut manager = PatchParams::apply(common::api::NAME);
    manager.force = is_ours;
    Api::<CustomResourceDefinition>::all(context.client.clone())
        .patch_metadata(OPERATORS_NAME, &manager, &Patch::Apply(definitions::operators()))
        .await
        .map(drop)
}
