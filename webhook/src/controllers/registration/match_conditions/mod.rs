//! Works out which requests the API server must send us for the rules and the guard.

mod clause;
mod entry;
mod gpus;

use std::collections::{BTreeMap, BTreeSet};

use admission::rules::selector::Selector;
use admission::rules::spec::Requirement;
use admission::rules::{Rule, RuleSet};
use admission::{STAMP, Settings};
use common::api::VENDORS_GPUS;
use common::api::keys::annotation;
use common::k8s::bypass::DEVICE_ANNOTATIONS;
use serde_json::json;

use self::clause::{Clause, any};
pub use self::entry::Entry;
use self::entry::{Trigger, not_exempt, our_requests};

/// CEL cannot see a namespace's labels, so each selector takes entries of its own. Beyond this many they are pooled.
const MOST_SELECTORS: usize = 8;
/// A template lacks these, and its pods have them.
const CONTROLLERS_LABELS: [&str; 8] = [
    "batch.kubernetes.io/",
    "statefulset.kubernetes.io/",
    "apps.kubernetes.io/",
    "job-name",
    "controller-uid",
    "controller-revision-hash",
    "pod-template-hash",
    "pod-template-generation",
];

pub fn entries(rule_set: &RuleSet, guarded_nodes: &BTreeSet<String>, settings: &Settings) -> Vec<Entry> {
    let mut entries = constant(settings);
    for (number, (namespaces, rules)) in by_namespace_selector(rule_set).iter().enumerate() {
        let wanted = expressions(rules).into_iter().flatten();
        let name = format!("rules-{number}");
        entries.extend(wanted.map(|(trigger, expression)| trigger.entry(&name, namespaces, &expression, settings)));
    }
    if !rule_set.rules.is_empty() {
        let annotation = |name| format!("metadata.?annotations[?{}]", json!(name));
        let (record, stamp) = (annotation(annotation::RULES), annotation(STAMP));
        let is_held = if rule_set.rules.iter().any(|rule| rule.limits.is_some()) {
            "respecified"
        } else {
            "false"
        };
        let changed = format!("pod.?{record} != old.?{record} || pod.?{stamp} != old.?{stamp}");
        for (trigger, expression) in [
            (Trigger::NewPod, format!("pod.?{record}.hasValue()")),
            (
                Trigger::PodChange,
                format!("{changed} || {is_held} && old.?{record}.hasValue()"),
            ),
        ] {
            entries.push(trigger.entry("record", &Selector::default(), &expression, settings));
        }
    }
    entries.extend(gpus::entries(settings));
    entries.extend(for_the_guard(guarded_nodes, settings));
    entries
}

/// These are there with no rules too: a stamp that was copied today must not be believed by tomorrow's rule.
fn constant(settings: &Settings) -> Vec<Entry> {
    let is_stamped = format!(
        "[pod, old].exists(side, side.?metadata.?annotations[?{}].hasValue())",
        json!(STAMP)
    );
    let stamp = format!("spec.?pod.?annotations[?{}]", json!(STAMP));
    let is_restamped = format!("object.?{stamp} != (oldObject == null ? optional.none() : oldObject.?{stamp})");
    let conditions = vec!["request.operation == 'CREATE' || object.?spec != oldObject.?spec".into()];
    vec![
        Entry {
            name: "podrules".into(),
            requests: our_requests("podrules"),
            conditions,
            ..Entry::default()
        },
        Trigger::Template.entry("stamped", &Selector::default(), &is_stamped, settings),
        Trigger::MiniCluster.entry("stamped", &Selector::default(), &is_restamped, settings),
    ]
}

/// The Flux Operator's MiniClusters are reviewed whenever ours are, and always when they are made.
pub fn add_flux_group(entries: &mut Vec<Entry>) {
    let request = |operations: &[&str]| json!({ "apiGroups": ["flux-framework.org"], "apiVersions": ["v1alpha2"], "resources": ["miniclusters"], "operations": operations });
    for entry in entries
        .iter_mut()
        .filter(|entry| entry.requests == our_requests("miniclusters"))
    {
        entry.requests = json!([entry.requests[0], request(&["UPDATE"])]);
    }
    entries.push(Entry {
        name: "flux-miniclusters".into(),
        requests: json!([request(&["CREATE"])]),
        ..Entry::default()
    });
}

fn by_namespace_selector(rule_set: &RuleSet) -> BTreeMap<Selector, Vec<&Rule>> {
    let group = |selector_of: &dyn Fn(&Rule) -> Selector| {
        let mut groups: BTreeMap<_, Vec<&Rule>> = BTreeMap::new();
        for rule in &rule_set.rules {
            groups.entry(selector_of(rule)).or_default().push(rule);
        }
        groups
    };
    let exact = group(&|rule| rule.namespace_selector.clone());
    if exact.len() <= MOST_SELECTORS {
        return exact;
    }
    let firsts = rule_set
        .rules
        .iter()
        .filter_map(|rule| rule.namespace_selector.positive().next());
    let pooled: BTreeMap<_, _> = clause::pool(firsts).into_iter().take(MOST_SELECTORS).collect();
    group(&|rule| {
        let first = rule.namespace_selector.positive().next();
        let pooled = first.and_then(|first| pooled.get(first.key.as_str()));
        Selector(Vec::from_iter(pooled.cloned()))
    })
}

fn expressions(rules: &[&Rule]) -> [Option<(Trigger, String)>; 4] {
    let (mut pods, mut templates, mut deployments, mut owned, mut limited) = (vec![], vec![], vec![], vec![], vec![]);
    let mut personal = vec![];
    for rule in rules {
        let place = Clause {
            namespaces: rule.namespaces.iter().map(String::as_str).collect(),
            ..Clause::default()
        };
        let pod = Clause {
            labels: rule.pod_selector.clone(),
            who: rule.who.as_ref().filter(|who| !who.is_anyone()),
            ..place.clone()
        };
        // Whoever makes a workload is recorded, in case they join a group later.
        let mut template = Clause {
            who: None,
            ..pod.clone()
        };
        template
            .labels
            .0
            .retain(|label| !CONTROLLERS_LABELS.iter().any(|start| label.key.starts_with(start)));
        let has = |key: &String| Clause {
            labels: Selector(vec![Requirement::exists(key.clone())]),
            ..place.clone()
        };
        owned.extend(rule.labels.keys().map(has));
        limited.extend(rule.limits.is_some().then(|| pod.clone()));
        deployments.extend(rule.reads_deployment_labels.then(|| pod.clone()));
        personal.extend(rule.asks_who().then_some(place));
        pods.push(pod);
        templates.push(template);
    }

    let of = |object: &str, clauses: &[Clause<'_>]| {
        let names = include_str!("names.cel").trim().replace("STAMP", STAMP);
        let labels = format!("{object}.?metadata.?labels.orValue({{}})");
        format!("[{names}].exists(names, [{labels}].exists(labels, {}))", any(clauses))
    };
    let mut of_template = of("pod", &[templates, owned.clone()].concat());
    if !deployments.is_empty() {
        of_template += &format!(
            " || request.kind.kind == 'Deployment' && {}",
            of("object", &deployments)
        );
    }
    let of_change = format!(
        "[relabelled].exists(labels, {}) || respecified && {}",
        any(&owned),
        of("old", &limited)
    );
    [
        (!owned.is_empty() || !limited.is_empty()).then_some((Trigger::PodChange, of_change)),
        Some((Trigger::NewPod, of("pod", &[pods, owned].concat()))),
        Some((Trigger::Template, of_template)),
        (!personal.is_empty()).then(|| {
            (
                Trigger::MiniCluster,
                format!("oldObject == null && ({})", any(&personal)),
            )
        }),
    ]
}

fn for_the_guard(nodes: &BTreeSet<String>, settings: &Settings) -> Vec<Entry> {
    let Some(taint) = &settings.rules.guard_taint else {
        return Vec::new();
    };
    let gpus: Vec<_> = settings
        .gpu_resources
        .iter()
        .map(|gpu| gpu.resource.as_str())
        .chain(VENDORS_GPUS)
        .collect();
    let is_guarded = Some(format!("node in {}", json!(nodes))).filter(|listed| listed.len() <= clause::LONGEST);
    let needs_guarding = include_str!("guard.cel")
        .trim()
        .replace("GPUS", &json!(gpus).to_string())
        .replace("IS_GUARDED", is_guarded.as_deref().unwrap_or("node != ''"))
        .replace("TAINT", &json!(taint).to_string());
    let names_devices = format!(
        "pod.?metadata.?annotations.orValue({{}}).exists(name, name.matches({}))",
        json!(DEVICE_ANNOTATIONS)
    );
    let changed = format!(
        "request.operation == 'UPDATE' && (pod.spec.?tolerations != old.spec.?tolerations || \
         pod.metadata.?annotations != old.metadata.?annotations && {names_devices})"
    );
    let entry = |(trigger, expression): (Trigger, &String)| {
        let mut entry = trigger.entry("guard", &Selector::default(), expression, settings);
        entry.conditions.push(not_exempt(settings));
        entry
    };
    [
        (Trigger::NewPod, &needs_guarding),
        (Trigger::Template, &needs_guarding),
        (Trigger::PodChange, &changed),
    ]
    .map(entry)
    .into()
}
