//! Keeps a replica's rule set current.

use std::sync::Arc;
use std::time::Duration;

use admission::Settings;
use admission::rules::spec::PodRule;
use admission::rules::{Labels, Members, Rule, RuleSet, Rules, Secret};
use common::k8s::Items;
use k8s_openapi::api::core::v1::Namespace;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, Client, Resource, ResourceExt};
use runtime::k8s::{Entries, EventType, Events, Mirror};
use runtime::readiness::Readiness;
use runtime::tls::issue::AUTHORITY_KEY;
use tokio::sync::watch;

pub const READINESS: &str = "rules";

pub struct RuleWatch {
    /// None until the rules, and all that they refer to, have been listed.
    pub rule_set: watch::Sender<Option<Arc<RuleSet>>>,
    of_environment: Option<Arc<Rule>>,
    rules: Mirror<Rule>,
    groups: Mirror<Members>,
    namespaces: Mirror<Labels>,
}

impl RuleWatch {
    pub fn new(settings: &Settings) -> anyhow::Result<Self> {
        Ok(Self {
            rule_set: watch::Sender::new(None),
            of_environment: Rule::of_environment(settings)?.map(Arc::new),
            rules: Mirror::default(),
            groups: Mirror::default(),
            namespaces: Mirror::default(),
        })
    }

    /// The rules for a request in this namespace, which may be so new that the watch has yet to bring it.
    pub async fn for_namespace(&self, name: &str, state: &Entries) -> Option<Rules> {
        let rule_set = self.rule_set.borrow().clone()?;
        if rule_set.reads_namespace_labels() && !name.is_empty() {
            let mut changes = self.namespaces.changes();
            let known = changes.wait_for(|all| all.as_ref().is_some_and(|all| all.contains_key(name)));
            tokio::time::timeout(Duration::from_secs(3), known).await.ok()?.ok()?;
        }
        // The authority's key is the one secret that the replicas share and that is never renewed.
        Some(Rules {
            set: rule_set,
            namespaces: self.namespaces.now()?,
            secret: Secret(state.get(AUTHORITY_KEY)?.clone()),
        })
    }

    /// Never returns.
    pub(crate) async fn follow(&self, client: &Client, settings: &Settings, events: &Events, readiness: &Readiness) {
        let api = |resource| Api::<DynamicObject>::all_with(client.clone(), &resource);
        let follow_groups = async {
            // Where the API is missing, looking for it costs a request every few seconds.
            self.rules
                .changes()
                .wait_for(|rules| rules.as_deref().is_some_and(name_groups))
                .await
                .ok();
            let groups = ApiResource::from_gvk(&GroupVersionKind::gvk("user.openshift.io", "v1", "Group"));
            let members = |mut group: DynamicObject| serde_json::from_value(group.data.get_mut("users")?.take()).ok();
            self.groups.follow_if_served(api(groups), members).await;
        };
        let labels = |namespace: Namespace| Some(namespace.metadata.labels.unwrap_or_default());
        let (pod_rules, read) = (ApiResource::erase::<PodRule>(&()), |rule| read(&rule, settings, events));
        tokio::join!(
            self.rules.follow_if_served(api(pod_rules), read),
            self.namespaces.follow_all(client, labels),
            follow_groups,
            self.publish(readiness),
        );
    }

    async fn publish(&self, readiness: &Readiness) {
        let (mut rule_changes, mut group_changes) = (self.rules.changes(), self.groups.changes());
        self.namespaces.filled().await;
        loop {
            let rules = self.rules.filled().await;
            let groups = if name_groups(&rules) {
                self.groups.filled().await
            } else {
                Arc::default()
            };
            let all = rules.values().chain(&self.of_environment).cloned();
            self.rule_set.send_replace(Some(Arc::new(RuleSet::new(all, &groups))));
            readiness.set(READINESS, Ok(()));
            // Many rules that are applied together make one new rule set, and one change to the selectors.
            tokio::time::sleep(Duration::from_millis(100)).await;
            tokio::select! {
                _ = rule_changes.changed() => {}
                _ = group_changes.changed() => {}
            }
        }
    }
}

fn name_groups(rules: &Items<Rule>) -> bool {
    rules
        .values()
        .flat_map(|rule| &rule.who)
        .any(|who| !who.groups.is_empty())
}

/// A bad rule can be stored only while admission is not registered.
fn read(object: &DynamicObject, settings: &Settings, events: &Events) -> Option<Rule> {
    let complain = |problems: &String| {
        let message = format!("PodRule {} is ignored: {problems}", object.name_any());
        tracing::warn!("{message}");
        let reference = object.object_ref(&ApiResource::erase::<PodRule>(&()));
        events.publish(reference, EventType::Warning, "BadRule", &message);
    };
    Rule::read(&object.name_any(), &object.data["spec"], settings)
        .inspect_err(complain)
        .ok()
}
