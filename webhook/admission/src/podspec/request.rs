//! Parses the keys' values and the pod's resources into a request. Every wrong value is named in one refusal.

use std::collections::BTreeMap;

use common::api::keys::Key;
use common::api::request::{ExitCodes, Gang, Membership, Mode, Request, SlurmOption};
use common::k8s::bypass;
use common::units::quantity::Quantity;
use common::units::signal::WarningSignal;
use common::units::{is_name, is_record_name};
use serde::Deserialize;
use serde_json::Value;

use super::claims::Claimed;
use super::json::{containers, list, text};
use super::keys::{Keys, complaint, parse_switch};
use super::operators::{Teller, Told};
use super::{gpu_amounts, operators, resources};
use crate::settings::Settings;

pub(crate) fn build(
    pod: &Value,
    tell: Teller<'_>,
    keys: &Keys,
    claimed: Option<Claimed<'_>>,
    settings: &Settings,
    warnings: &mut Vec<String>,
) -> Result<Request, String> {
    let mut reader = Reader {
        keys,
        problems: keys.problems.clone(),
        warnings,
    };
    let spec = &pod["spec"];
    let tasks = reader.read(Key::Ntasks, number).unwrap_or(1).max(1);
    let cpus = u32::try_from(resources::effective(spec, "cpu").whole()).unwrap_or(u32::MAX);
    let memory =
        resources::effective(spec, "memory").max(reader.read(Key::Mem, Quantity::parse_memory).unwrap_or_default());
    let memory_mib = Some(memory.mebibytes())
        .filter(|mib| *mib > 0)
        .or(settings.default_memory_mib);
    let seconds = reader
        .read(Key::Time, seconds)
        .filter(|seconds| *seconds > 0)
        .or(spec["activeDeadlineSeconds"].as_u64());
    let known = settings.gpu_resources_with(bypass::resource_names(pod));
    reader.problems.extend(gpu_amounts::problem(pod, &known));
    let (gpus, gres) = reader.devices(pod, claimed, &known);
    let (gang, membership) = reader.gang(pod, tell).unzip();
    let mut request = Request {
        mode: reader
            .read(Key::Mode, |mode| mode.parse().ok())
            .unwrap_or(settings.default_mode),
        tasks,
        cpus_per_task: reader
            .read(Key::Ncpus, number)
            .unwrap_or(1)
            .max(cpus.div_ceil(tasks))
            .max(1),
        memory_mib: memory_mib.filter(|_| !settings.omit_memory),
        minutes: seconds.map(|seconds| {
            u32::try_from(seconds.div_ceil(60))
                .unwrap_or(u32::MAX)
                .min(LONGEST_MINUTES)
        }),
        gpu_option: settings.gpu_option,
        gpus,
        gres,
        partition: reader.read(Key::Partition, |names| comma_list(names, is_record_name)),
        node: reader.read(Key::Node, name),
        name: keys.get(Key::Name).map(|name| name.chars().take(64).collect()),
        exclusive: reader.read(Key::Exclusive, parse_switch).unwrap_or(false),
        options: reader.options(),
        gang,
        membership: membership.unwrap_or_default(),
        signal: reader.read(Key::Signal, WarningSignal::parse),
        restart_rules: restart_rules(pod),
        ..Request::default()
    };
    reader.settle_mode(&mut request, text(&spec["nodeName"]));
    if reader.problems.is_empty() {
        Ok(request)
    } else {
        Err(reader.problems.join("; "))
    }
}

/// Whether a key can have this value, whatever the other keys are.
pub(crate) fn accepts(key: Key, value: &str, settings: &Settings) -> bool {
    let mut keys = Keys::default();
    keys.set(key, value);
    let wrong = complaint(key, value, key.allowed());
    let built = build(
        &Value::Null,
        &|_| Told::default(),
        &keys,
        None,
        settings,
        &mut Vec::new(),
    );
    !value.is_empty() && !built.is_err_and(|problems| problems.contains(&wrong))
}

/// In bytes, of a key that holds a list or an expression.
pub(crate) const LONGEST_LIST: usize = 512;
/// More than a kubelet runs.
const MOST_PODS_PER_NODE: u32 = 256;
/// Ten years. Slurm counts seconds in 32 bits.
const LONGEST_MINUTES: u32 = 10 * 365 * 24 * 60;

pub(super) struct Reader<'a> {
    pub keys: &'a Keys,
    pub problems: Vec<String>,
    pub warnings: &'a mut Vec<String>,
}

impl Reader<'_> {
    pub(super) fn read<T>(&mut self, key: Key, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        let value = self.keys.get(key)?;
        let parsed = parse(value);
        self.problems
            .extend(parsed.is_none().then(|| complaint(key, value, key.allowed())));
        parsed
    }

    fn options(&mut self) -> BTreeMap<SlurmOption, String> {
        let licences = |list: &str| comma_list(list, |entry| entry.split(':').all(is_record_name));
        let features = |text: &str| {
            let plain = text.len() <= LONGEST_LIST
                && text
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "._-+=:&|,*()[]".contains(c));
            plain.then(|| text.to_owned())
        };
        let mut options = BTreeMap::new();
        let mut read = |option, key, parse: &dyn Fn(&str) -> Option<String>| {
            options.extend(self.read(key, parse).map(|value| (option, value)));
        };
        read(SlurmOption::Account, Key::Account, &record_name);
        read(SlurmOption::Qos, Key::Qos, &record_name);
        read(SlurmOption::Reservation, Key::Reservation, &record_name);
        read(SlurmOption::Wckey, Key::Wckey, &record_name);
        read(SlurmOption::Constraint, Key::Constraint, &features);
        read(SlurmOption::Licenses, Key::Licenses, &licences);
        read(SlurmOption::Nice, Key::Nice, &|nice| Some(number(nice)?.to_string()));
        options
    }

    fn gang(&mut self, pod: &Value, tell: Teller<'_>) -> Option<(Gang, Membership)> {
        let name = self.read(Key::Gang, name);
        let size = self.read(Key::GangSize, |size| number(size).filter(|n| *n > 0));
        let per_node = |text: &str| number(text).filter(|n| (1..=MOST_PODS_PER_NODE).contains(n));
        let pods_per_node = self.read(Key::GangPodsPerNode, per_node);
        let gang = Key::Gang.qualified();
        if self.keys.get(Key::Gang).is_none() {
            let given = [Key::GangSize, Key::GangPodsPerNode]
                .into_iter()
                .filter(|key| self.keys.get(*key).is_some());
            self.problems
                .extend(given.map(|key| format!("{} needs {gang}, the gang's name", key.qualified())));
        }
        let name = name.filter(|_| !operators::is_outside_its_gang(pod))?;
        let told = tell(size);
        let size = size.or(told.size.map(|size| size.max(1)));
        if size.is_none() && self.keys.get(Key::GangSize).is_none() {
            self.problems.push(format!(
                "{gang} needs {}, unless the pod is of an Indexed Job, a LeaderWorkerSet, or a JobSet, RayCluster or \
                 Kubeflow job that exists",
                Key::GangSize.qualified()
            ));
        }
        let (size, index) = (
            size?,
            text(&pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]),
        );
        let membership = Membership {
            pods_per_node,
            ..told.membership
        };
        // Slurm cannot grow a job, so a pod that an Indexed Job has gained gets a job of its own.
        Some((Gang { name, size }, membership)).filter(|_| !index.parse().is_ok_and(|index: u32| index >= size))
    }

    fn settle_mode(&mut self, request: &mut Request, bound_to: &str) {
        let (mode, node) = (Key::Mode.qualified(), Key::Node.qualified());
        if self.keys.get(Key::Gang).is_some() {
            if request.mode == Mode::Manual || !bound_to.is_empty() {
                self.problems
                    .push("Slurm picks the nodes of a gang: use neither `manual` mode nor nodeName".into());
            }
            request.mode = Mode::Slurm;
        }
        match request.mode {
            Mode::Manual if self.keys.get(Key::Node).is_none() => {
                self.problems
                    .push(format!("{mode} is \"manual\": name the node with {node}"));
            }
            Mode::Manual => {}
            Mode::Slurm if !bound_to.is_empty() => {
                self.warnings.push(format!(
                    "the pod has a nodeName, so Slurm is asked for {bound_to} and no other"
                ));
                request.mode = Mode::Auto;
            }
            _ => {}
        }
        if request.mode != Mode::Manual && request.node.take().is_some() {
            self.warnings
                .push(format!("{node} does nothing unless {mode} is `manual`"));
        }
    }
}

fn restart_rules(pod: &Value) -> BTreeMap<String, Vec<ExitCodes>> {
    let codes = |rule: &Value| ExitCodes::deserialize(&rule["exitCodes"]).ok();
    containers(pod)
        .map(|container| (container, list(&container["restartPolicyRules"])))
        .filter(|(_, rules)| !rules.is_empty())
        .map(|(container, rules)| {
            (
                text(&container["name"]).to_owned(),
                rules.iter().filter_map(codes).collect(),
            )
        })
        .collect()
}

pub(super) fn number(text: &str) -> Option<u32> {
    text.parse::<i32>().ok().and_then(|number| u32::try_from(number).ok())
}

pub(super) fn name(text: &str) -> Option<String> {
    is_name(text).then(|| text.to_owned())
}

fn record_name(text: &str) -> Option<String> {
    is_record_name(text).then(|| text.to_owned())
}

pub(super) fn comma_list(text: &str, is_entry: impl Fn(&str) -> bool) -> Option<String> {
    let entries: Vec<_> = text.split(',').map(str::trim).collect();
    (text.len() <= LONGEST_LIST && entries.iter().all(|entry| is_entry(entry))).then(|| entries.join(","))
}

/// To Slurm, 0 is no limit.
fn seconds(text: &str) -> Option<u64> {
    let unlimited = ["unlimited", "infinite"]
        .iter()
        .any(|word| word.eq_ignore_ascii_case(text));
    if unlimited {
        Some(0)
    } else {
        common::units::duration::parse(text).map(|time| time.as_secs())
    }
}
