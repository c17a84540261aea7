//! Keeps our part of the MutatingWebhookConfiguration current: the `caBundle`, and the entries that follow the
//! settings and the rules.
//!
//! The manifest holds neither, so applying it again disturbs neither.

pub mod match_conditions;

use std::sync::Arc;
use std::time::Duration;

use admission::Patterns;
use admission::podspec::json::make_list;
use admission::policy::guard;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use common::api::CONFIGURATION;
use k8s_openapi::api::admissionregistration::v1::{MatchCondition, MutatingWebhook, MutatingWebhookConfiguration};
use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher;
use runtime::k8s::Mirror;
use serde_json::{Value, json};

use crate::context::Context;

const MAIN_ENTRY: &str = "inject-slurm-job.d-hayashi.dev";
/// Ends the names of the entries that we add.
const ADDED: &str = ".added.k8s-slurm-injector.io";

pub async fn run(context: Arc<Context>) {
    let api = Api::<MutatingWebhookConfiguration>::all(context.client.clone());
    let mirror = Mirror::default();
    let config = watcher::Config::default().fields(&format!("metadata.name={CONFIGURATION}"));
    let keep = async {
        let (mut edits, mut bundles) = (mirror.changes(), context.serving.ca_bundle.subscribe());
        let (mut rule_sets, mut nodes) = (context.rules.rule_set.subscribe(), context.nodes.changes());
        let mut flux_crd = context.miniclusters.owns_flux_crd.subscribe();
        loop {
            // Without the rules, we would take their entries out.
            rule_sets.wait_for(Option::is_some).await.ok();
            let rule_set = rule_sets.borrow_and_update().clone().unwrap_or_default();
            let guarded = guard::nodes(&*context.nodes.filled().await, &context.settings);
            let mut for_rules = match_conditions::entries(&rule_set, &guarded, &context.settings);
            if flux_crd
                .wait_for(Option::is_some)
                .await
                .is_ok_and(|is_ours| *is_ours == Some(true))
            {
                match_conditions::add_flux_group(&mut for_rules);
            }
            let bundle = bundles.borrow_and_update().clone();
            let found: Option<Arc<Vec<MutatingWebhook>>> = mirror.filled().await.values().next().cloned();
            let mut pause = Duration::MAX;
            let calls_us = |entry: &MutatingWebhook| {
                entry
                    .client_config
                    .service
                    .iter()
                    .all(|s| s.namespace == context.namespace())
            };
            if let Some(found) = found.filter(|found| found.iter().all(calls_us)) {
                let patch = Patch::Apply(json!({
                    "apiVersion": "admissionregistration.k8s.io/v1",
                    "kind": "MutatingWebhookConfiguration",
                    "webhooks": entries(&found, bundle.as_deref(), &context.settings.target_namespaces, for_rules),
                }));
                if let Err(error) = api
                    .patch(CONFIGURATION, &PatchParams::apply(common::api::NAME).force(), &patch)
                    .await
                {
                    tracing::warn!("Cannot update {CONFIGURATION}: {error}");
                    pause = Duration::from_secs(2);
                }
            }
            let differ = |nodes: &_| guard::nodes(nodes, &context.settings) != guarded;
            tokio::select! {
                _ = edits.changed() => {}
                _ = bundles.changed() => {}
                _ = rule_sets.changed() => {}
                _ = flux_crd.changed() => {}
                _ = nodes.wait_for(|nodes| nodes.as_deref().is_some_and(differ)) => {}
                () = tokio::time::sleep(pause) => {}
            }
        }
    };
    tokio::join!(mirror.follow(api.clone(), config, |found| found.webhooks), keep);
}

/// Our fields of the configuration's entries.
fn entries(
    found: &[MutatingWebhook],
    bundle: Option<&str>,
    targets: &Patterns,
    for_rules: Vec<match_conditions::Entry>,
) -> Vec<Value> {
    let from_manifest = found.iter().filter(|entry| !entry.name.ends_with(ADDED));
    let with_bundle = |entry: &MutatingWebhook| {
        Some(json!({ "name": entry.name, "clientConfig": { "caBundle": STANDARD.encode(bundle?) } }))
    };
    let mut entries: Vec<_> = from_manifest.filter_map(with_bundle).collect();
    if let Some(main) = found.iter().find(|entry| entry.name == MAIN_ENTRY) {
        let mut main = main.clone();
        main.client_config.ca_bundle = bundle
            .map(|pem| k8s_openapi::ByteString(pem.into()))
            .or(main.client_config.ca_bundle);
        entries.extend(for_rules.into_iter().map(|entry| for_rule(&main, entry)));
        entries.extend(for_targets(main, targets).map(|entry| json!(entry)));
    }
    entries
}

fn for_rule(main: &MutatingWebhook, entry: match_conditions::Entry) -> Value {
    let mut made = json!(main);
    let condition = |(place, expression)| json!({ "name": format!("condition-{place}"), "expression": expression });
    made["name"] = format!("{}{ADDED}", entry.name).into();
    made["rules"] = entry.requests;
    if entry.is_optional {
        (made["failurePolicy"], made["timeoutSeconds"]) = ("Ignore".into(), 3.into());
    }
    made["matchConditions"] = entry.conditions.iter().enumerate().map(condition).collect();
    let requirements = make_list(&mut made, &["namespaceSelector", "matchExpressions"]);
    requirements.extend(entry.namespaces.iter().map(|requirement| json!(requirement)));
    made
}

/// Like the main entry, but for the objects of target namespaces that say nothing of us.
fn for_targets(main: MutatingWebhook, targets: &Patterns) -> Option<MutatingWebhook> {
    let patterns = targets.sources().collect::<Vec<_>>();
    let condition = |name: &str, expression: String| MatchCondition {
        name: name.into(),
        expression,
    };
    let conditions = vec![
        condition(
            "target-namespace",
            format!(
                "{}.exists(pattern, request.namespace.matches(pattern))",
                json!(patterns)
            ),
        ),
        condition("swept-in", include_str!("target_namespaces.cel").trim().to_owned()),
    ];
    let name = format!("target-namespaces{ADDED}");
    (!patterns.is_empty()).then_some(MutatingWebhook {
        name,
        match_conditions: Some(conditions),
        ..main
    })
}
