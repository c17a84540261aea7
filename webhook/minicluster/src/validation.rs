//! What the API server refuses at apply, in CEL. No field is taken that would then have no effect.

use common::api::keys::Key;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool, ValidationRule,
};

use super::flux::{CONNECT_TIMEOUT, LOG_LEVEL};

const HAS_FLUX: &str = "self.containers.exists(c, c.runFlux)";
const HOOKS: [&str; 7] = ["init", "pre", "brokerPre", "workerPre", "servicePre", "post", "prefix"];

fn fixed(root: &mut JSONSchemaProps) -> Vec<ValidationRule> {
    let fields = at(root, &["spec"]).and_then(|spec| spec.properties.as_ref());
    let names = fields.into_iter().flat_map(|fields| fields.keys());
    names
        .filter(|name| *name != "size")
        .map(|name| unchanged(name))
        .collect()
}

pub fn add_to(root: &mut JSONSchemaProps) {
    let places: [(&[&str], Vec<ValidationRule>); _] = [
        (&[], whole("false")),
        (
            &["spec"],
            [sizes(), ways(), without_flux(), vec![affinity()], fixed(root)].concat(),
        ),
        (&["spec", "pod"], keys(&["labels", "annotations"], Key::qualified)),
        (
            &["spec", "containers", "*"],
            [container(), keys(&["environment"], Key::env_name)].concat(),
        ),
        (&["spec", "services", "*"], [container(), service()].concat()),
        (&["spec", "containers", "*", "volumes", "*"], volume()),
        (&["spec", "services", "*", "volumes", "*"], volume()),
    ];
    set(root, places);
}

/// There any field may be empty, so `checks` has the rest.
pub fn add_operators_to(root: &mut JSONSchemaProps) {
    let places: [(&[&str], Vec<ValidationRule>); _] = [
        // As under the operator. The Slurm job keeps its nodes, and one that is still queued would never be whole.
        (
            &[],
            whole("self.status.phase == 'Running' || self.spec.size >= oldSelf.spec.size"),
        ),
        (&["spec"], [sizes(), fixed(root)].concat()),
        (&["spec", "pod"], keys(&["labels", "annotations"], Key::qualified)),
        (&["spec", "containers", "*"], keys(&["environment"], Key::env_name)),
    ];
    set(root, places);
}

fn set<const N: usize>(root: &mut JSONSchemaProps, places: [(&[&str], Vec<ValidationRule>); N]) {
    for (path, rules) in places {
        if let Some(schema) = at(root, path) {
            schema.x_kubernetes_validations = Some(rules);
        }
    }
}

/// `*` stands for the items of a list or the values of a map.
pub fn at<'a>(root: &'a mut JSONSchemaProps, path: &[&str]) -> Option<&'a mut JSONSchemaProps> {
    path.iter().try_fold(root, |schema, step| {
        match (*step, &mut schema.items, &mut schema.additional_properties) {
            ("*", Some(JSONSchemaPropsOrArray::Schema(inner)), _)
            | ("*", _, Some(JSONSchemaPropsOrBool::Schema(inner))) => Some(&mut **inner),
            _ => schema.properties.as_mut()?.get_mut(*step),
        }
    })
}

fn rule(holds: impl Into<String>, otherwise: impl Into<String>) -> ValidationRule {
    ValidationRule {
        rule: holds.into(),
        message: Some(otherwise.into()),
        ..ValidationRule::default()
    }
}

fn whole(may_be_below_the_gang: &str) -> Vec<ValidationRule> {
    let of_size = |holds: &str, otherwise| ValidationRule {
        field_path: Some(".spec.size".into()),
        ..rule(holds, otherwise)
    };
    vec![
        rule(
            "self.metadata.name.size() <= 54 && !self.metadata.name.contains('.')",
            "the name starts each pod's host name: use at most 54 characters, and no dot",
        ),
        // The first size is on record only in the status.
        of_size(
            "!has(self.status) || self.spec.size <= self.status.maximumSize",
            "size is above the greatest size, which is maxSize or else the first size. \
             To grow further, create the MiniCluster with a higher maxSize",
        ),
        of_size(
            &format!("!has(self.status) || self.spec.size >= self.status.minimumSize || {may_be_below_the_gang}"),
            "size is below the least size, which is minSize or else the first size: those pods share one Slurm job. \
             To shrink further, create the MiniCluster with a lower minSize",
        ),
        of_size(
            "!has(self.status) || !(self.status.phase in ['Succeeded', 'Failed']) || self.spec.size == oldSelf.spec.size",
            "the MiniCluster has finished, so its size cannot change: create a new one",
        ),
    ]
}

fn sizes() -> Vec<ValidationRule> {
    vec![
        rule(
            "!has(self.minSize) || self.size >= self.minSize",
            "size must be at least minSize",
        ),
        rule(
            "!has(self.maxSize) || self.maxSize == 0 || self.size <= self.maxSize",
            "size must be at most maxSize",
        ),
    ]
}

fn affinity() -> ValidationRule {
    rule(
        "!self.network.disableAffinity || has(self.minSize) || has(self.maxSize)",
        "network.disableAffinity is for the pods beyond minSize, as Slurm gives each of the others a node: \
             set minSize, or remove it",
    )
}

fn unchanged(field: &str) -> ValidationRule {
    rule(
        format!("has(self.{field}) ? has(oldSelf.{field}) && self.{field} == oldSelf.{field} : !has(oldSelf.{field})"),
        format!("{field} cannot change, only size can: delete the MiniCluster and create it again"),
    )
}

fn has_command(container: &str) -> String {
    format!(
        "(has({container}.command) && {container}.command != '' || has({container}.commands.script) && {container}.commands.script != '')"
    )
}

fn ways() -> Vec<ValidationRule> {
    let first_is_main = "!self.containers.exists(c, c.runFlux || c.launcher)";
    let (runs, first_runs) = (has_command("c"), has_command("self.containers[0]"));
    let needs_shell = HOOKS.map(|hook| format!("has(c.commands.{hook})")).join(" || ") + " || has(c.logs)";
    let first_needs_shell = needs_shell.replace("(c.", "(self.containers[0].");
    let bare = format!("self.containers.filter(c, !{runs} && !c.runFlux && !c.launcher && ({needs_shell})).size()");
    let submitted = format!(
        "{runs} && !c.launcher && !c.batchRaw && (c.batch || !has(c.command) || !c.command.startsWith('flux '))"
    );
    vec![
        rule(
            "self.containers.filter(c, c.runFlux || c.launcher).size() <= 1",
            "only one container can have runFlux or launcher",
        ),
        rule(
            format!("self.interactive || self.containers.all(c, !c.launcher || c.runFlux || {runs})"),
            "a launcher needs a command, unless the MiniCluster is interactive",
        ),
        rule(
            format!("!(self.interactive && {first_is_main} && self.containers[0].noWrapEntrypoint)"),
            "interactive needs the entry script in the main container: remove noWrapEntrypoint",
        ),
        rule(
            format!(
                "{bare} == (self.interactive && {first_is_main} && !{first_runs} && ({first_needs_shell}) ? 1 : 0)"
            ),
            "commands and logs cannot wrap an image's own entrypoint: give the container a command",
        ),
        rule(
            format!(
                "{first_is_main} ? !has(self.containers[0].commands.servicePre) \
                 : self.containers.all(c, !(c.runFlux || c.launcher) || !has(c.commands.servicePre))"
            ),
            "commands.servicePre is not for the main container: use commands.pre",
        ),
        rule(
            format!("!has(self.flux.submitCommand) || self.containers.all(c, !c.runFlux || {submitted} && !c.batch)"),
            "flux.submitCommand is for one command that we submit, so not for a launcher or a batch: remove it",
        ),
        rule(
            format!("!has(self.flux.optionFlags) || self.containers.all(c, !c.runFlux || {submitted})"),
            "flux.optionFlags is for the commands that we submit: put the options in your own call of flux",
        ),
        rule(
            format!(
                "!(self.logging.debug || self.logging.quiet || self.logging.strict || self.logging.timed) \
                 || self.interactive || has(self.services) \
                 || self.containers.exists(c, c.runFlux || {runs} && !c.noWrapEntrypoint)"
            ),
            "logging is for the entry script, and no container has it: give a command, without noWrapEntrypoint",
        ),
        rule(
            "!has(self.flux.brokerConfig) || !has(self.flux.scheduler.queuePolicy)",
            "flux.brokerConfig replaces the whole configuration: move flux.scheduler.queuePolicy into it",
        ),
    ]
}

fn without_flux() -> Vec<ValidationRule> {
    let texts = [
        "optionFlags",
        "submitCommand",
        "wrap",
        "brokerConfig",
        "curveCert",
        "mungeSecret",
        "bursting",
        "topology",
        "environment",
    ];
    let texts = texts.map(|field| format!("flux.{field}")).into_iter();
    let texts = texts.chain(["flux.scheduler.queuePolicy".into(), "archive.path".into()]);
    let switches = [
        "flux.completeWorkers",
        "flux.noWaitSocket",
        "flux.minimalService",
        "logging.zeromq",
    ];
    let at_default = texts
        .map(|field| (format!("!has(self.{field})"), field))
        .chain(switches.map(|field| (format!("!self.{field}"), field.to_owned())))
        .chain(
            ["flux.disableSocket", "flux.scheduler.simple"]
                .map(|field| (format!("!has(self.{field}) || !self.{field}"), field.to_owned())),
        )
        .chain([
            (
                "!has(self.flux.container) || self.flux.container.disable".to_owned(),
                "flux.container".to_owned(),
            ),
            (
                format!("self.flux.connectTimeout == '{CONNECT_TIMEOUT}'"),
                "flux.connectTimeout".to_owned(),
            ),
            (format!("self.flux.logLevel == {LOG_LEVEL}"), "flux.logLevel".to_owned()),
        ]);
    let refuse = |(unset, field)| {
        rule(
            format!("{unset} || {HAS_FLUX}"),
            format!("{field} is for Flux: set runFlux on a container, or remove it"),
        )
    };
    at_default.map(refuse).collect()
}

/// The keys that make the pods a gang are ours to set, in whichever of these maps a user writes them.
fn keys(maps: &[&str], name: fn(Key) -> String) -> Vec<ValidationRule> {
    let ours = [
        (Key::Gang, None, "the pods are a gang already"),
        (Key::GangSize, None, "use size and minSize"),
        (
            Key::Node,
            None,
            "Slurm picks the nodes; narrow its choice with pod.nodeSelector",
        ),
        (Key::Injection, Some("enabled"), "a MiniCluster always runs under Slurm"),
        (Key::Mode, Some("slurm"), "Slurm picks the nodes"),
    ];
    let refuse = |(key, allowed, why): (Key, Option<&str>, &str)| {
        let key = name(key);
        let leaves_alone = maps.iter().map(|map| {
            let agrees = allowed
                .map(|value| format!(" || self.{map}['{key}'] == '{value}'"))
                .unwrap_or_default();
            format!("(!has(self.{map}) || !('{key}' in self.{map}){agrees})")
        });
        rule(
            leaves_alone.collect::<Vec<_>>().join(" && "),
            format!("remove {key}: {why}"),
        )
    };
    ours.into_iter().map(refuse).collect()
}

fn container() -> Vec<ValidationRule> {
    let no_hooks = HOOKS.map(|hook| format!("!has(self.commands.{hook})")).join(" && ");
    vec![
        rule(
            "!has(self.command) || !has(self.commands.script)",
            "give command or commands.script, not both",
        ),
        rule(
            format!(
                "!(self.batch || self.batchRaw) || self.runFlux && !self.launcher && {}",
                has_command("self")
            ),
            "batch and batchRaw submit the command to Flux: give a command, set runFlux, and remove launcher",
        ),
        rule(
            format!(
                "!self.noWrapEntrypoint || !self.runFlux && !self.launcher && !has(self.logs) \
                 && !has(self.commands.script) && {no_hooks}"
            ),
            "runFlux, launcher, logs and commands need the entry script: remove noWrapEntrypoint",
        ),
    ]
}

fn service() -> Vec<ValidationRule> {
    let no_hooks = HOOKS.map(|hook| format!("!has(self.commands.{hook})")).join(" && ");
    vec![
        rule(
            "!self.runFlux && !self.launcher",
            "runFlux and launcher are not for a service: move it to containers",
        ),
        rule(
            "!has(self.commands.brokerPre) && !has(self.commands.workerPre)",
            "a service has no rank, so commands.brokerPre and workerPre would never run: use commands.servicePre",
        ),
        rule(
            format!("{} || !has(self.logs) && {no_hooks}", has_command("self")),
            "commands and logs cannot wrap an image's own entrypoint: give the service a command",
        ),
    ]
}

fn volume() -> Vec<ValidationRule> {
    vec![
        rule(
            "[has(self.claimName), has(self.configMapName), has(self.secretName), has(self.hostPath)].filter(given, given).size() <= 1",
            "give only one of claimName, configMapName, secretName and hostPath",
        ),
        rule(
            "!has(self.items) || has(self.configMapName) || has(self.secretName)",
            "items needs configMapName or secretName",
        ),
    ]
}
