//! Limits in one canonical form, so that what a spec wants and what Slurm prints can be compared.

use std::collections::{BTreeMap, BTreeSet};

use super::limits::{Limits, Scalar};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Limit {
    pub in_spec: &'static str,
    /// Both its column and its option in `sacctmgr`.
    pub in_slurm: &'static str,
    form: Form,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Form {
    Plain,
    Time,
    Tres,
    Shares,
    Names,
}

const fn limit(in_spec: &'static str, in_slurm: &'static str, form: Form) -> Limit {
    Limit {
        in_spec,
        in_slurm,
        form,
    }
}

const MAX_JOBS: Limit = limit("maxJobs", "MaxJobs", Form::Plain);
const MAX_SUBMIT: Limit = limit("maxSubmitJobs", "MaxSubmitJobs", Form::Plain);
const MAX_WALL: Limit = limit("maxWallPerJob", "MaxWall", Form::Time);
const MAX_TRES: Limit = limit("maxTRESPerJob", "MaxTRESPerJob", Form::Tres);
const GRP_JOBS: Limit = limit("grpJobs", "GrpJobs", Form::Plain);
const GRP_SUBMIT: Limit = limit("grpSubmitJobs", "GrpSubmitJobs", Form::Plain);
const GRP_WALL: Limit = limit("grpWall", "GrpWall", Form::Time);
const GRP_TRES: Limit = limit("grpTRES", "GrpTRES", Form::Tres);
const FAIRSHARE: Limit = limit("fairshare", "Fairshare", Form::Shares);
const PRIORITY: Limit = limit("priority", "Priority", Form::Plain);
const QOS: Limit = limit("qos", "QOS", Form::Names);
const DEFAULT_QOS: Limit = limit("defaultQos", "DefaultQOS", Form::Plain);

#[rustfmt::skip]
pub const LIMITS: [Limit; 12] = [
    MAX_JOBS, MAX_SUBMIT, MAX_WALL, MAX_TRES, GRP_JOBS, GRP_SUBMIT, GRP_WALL, GRP_TRES,
    FAIRSHARE, PRIORITY, QOS, DEFAULT_QOS,
];

/// Slurm counts a time in signed 32-bit seconds on its way in.
const LONGEST_SECONDS: u64 = i32::MAX as u64 - 60;

/// The limits that are set, each under its TRES if it has one. Times are minutes, and sizes MiB.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Values(BTreeMap<(Limit, String), String>);

/// The names that a limit may use on this site.
#[derive(Debug, Default)]
pub struct Known {
    pub tres: BTreeSet<String>,
    pub qos: BTreeSet<String>,
}

/// What Slurm can be given of a spec's limits.
#[derive(Debug, Default)]
pub struct Wanted {
    values: Values,
    /// Limits with a fault. Nothing of them is cleared, so that a typo lifts no limit.
    faulty: BTreeSet<Limit>,
    pub faults: Vec<String>,
    pub rewrites: Vec<String>,
}

/// Options for `sacctmgr`, and the differences that call for them.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Change {
    pub options: Vec<String>,
    pub differences: Vec<String>,
}

impl Values {
    /// Reads the columns of [`LIMITS`]. What cannot be read stays as it is, and so differs from every spec.
    pub fn parse(columns: &[&str]) -> Self {
        let mut values = Self::default();
        for (limit, text) in LIMITS.into_iter().zip(columns).filter(|(_, text)| !text.is_empty()) {
            match limit.form {
                Form::Plain | Form::Shares => values.set(limit, "", text),
                Form::Names => values.set(limit, "", sorted(text.split(','))),
                Form::Time => match common::units::duration::parse(text) {
                    Some(time) => values.set(limit, "", time.as_secs() / 60),
                    None => values.set(limit, "", text),
                },
                Form::Tres => {
                    for (tres, count) in text.split(',').filter_map(|entry| entry.split_once('=')) {
                        let tres = tres.to_ascii_lowercase();
                        let read = amount(&tres, count).map(|(amount, _)| amount.to_string());
                        values.set(limit, &tres, read.as_deref().unwrap_or(count));
                    }
                }
            }
        }
        values
    }

    /// Slurm lists `QOS+=x` as `x`, and `QOS-=x` as nothing, so they show only in the list that is in force.
    pub fn mind_relative_qos(&mut self, in_force: &str, inherited: &str) {
        let in_force = sorted(in_force.split(','));
        let key = (QOS, String::new());
        if *self.0.get(&key).unwrap_or(&sorted(inherited.split(','))) != in_force {
            self.0.insert(key, format!("`{in_force}` by += or -="));
        }
    }

    fn set(&mut self, limit: Limit, tres: &str, value: impl ToString) {
        let value = value.to_string();
        // One share is what Slurm shows for none.
        if !(limit.form == Form::Shares && value == "1") {
            self.0.insert((limit, tres.to_owned()), value);
        }
    }
}

impl Wanted {
    pub fn new(limits: Option<&Limits>, known: &Known) -> Self {
        let mut wanted = Self::default();
        let Some(limits) = limits else { return wanted };
        let counts = [
            (MAX_JOBS, limits.max_jobs),
            (MAX_SUBMIT, limits.max_submit_jobs),
            (GRP_JOBS, limits.grp_jobs),
            (GRP_SUBMIT, limits.grp_submit_jobs),
            (PRIORITY, limits.priority),
        ];
        for (limit, count) in counts.into_iter().filter_map(|(limit, count)| Some((limit, count?))) {
            wanted.values.set(limit, "", count);
        }
        if let Some(shares) = limits.fairshare.as_ref().map(Scalar::to_string) {
            wanted.values.set(
                FAIRSHARE,
                "",
                shares.parse::<u32>().map_or(shares, |count| count.to_string()),
            );
        }
        wanted.want_time(MAX_WALL, limits.max_wall_per_job.as_ref());
        wanted.want_time(GRP_WALL, limits.grp_wall.as_ref());
        wanted.want_tres(MAX_TRES, &limits.max_tres_per_job, known);
        wanted.want_tres(GRP_TRES, &limits.grp_tres, known);
        wanted.want_qos(QOS, &limits.qos, known);
        wanted.want_qos(DEFAULT_QOS, limits.default_qos.as_slice(), known);
        wanted
    }

    /// The options that give a new association these limits.
    pub fn options(&self) -> Vec<String> {
        self.changes(&Values::default())
            .into_iter()
            .flat_map(|change| change.options)
            .collect()
    }

    /// Slurm refuses a whole command over a QOS that others depend on, so the QOS have a command of their own.
    pub fn changes(&self, present: &Values) -> [Change; 2] {
        let (mut most, mut qos) = (Change::default(), Change::default());
        for limit in LIMITS {
            let change = if [QOS, DEFAULT_QOS].contains(&limit) {
                &mut qos
            } else {
                &mut most
            };
            let keys = present
                .0
                .keys()
                .chain(self.values.0.keys())
                .filter(|(other, _)| *other == limit);
            let mut entries = Vec::new();
            for key @ (_, tres) in keys.collect::<BTreeSet<_>>() {
                let (is, wanted) = (present.0.get(key), self.values.0.get(key));
                if is == wanted || (wanted.is_none() && self.faulty.contains(&limit)) {
                    continue;
                }
                let value = wanted.map_or(if limit == QOS { "" } else { "-1" }, String::as_str);
                entries.push(if tres.is_empty() {
                    value.to_owned()
                } else {
                    format!("{tres}={value}")
                });
                let [is, wanted] = [is, wanted].map(|value| value.map_or("unset", String::as_str));
                let name = format!("{} {tres}", limit.in_spec);
                change
                    .differences
                    .push(format!("{} is {is}, not {wanted}", name.trim_end()));
            }
            if !entries.is_empty() {
                change.options.push(format!("{}={}", limit.in_slurm, entries.join(",")));
            }
        }
        [most, qos]
    }

    fn want_time(&mut self, limit: Limit, time: Option<&Scalar>) {
        let Some(text) = time.map(Scalar::to_string) else {
            return;
        };
        match common::units::duration::parse(&text)
            .map(|time| time.as_secs())
            .filter(|seconds| *seconds <= LONGEST_SECONDS)
        {
            None => self.fault(limit, format!("{text} is not a time that Slurm can keep")),
            Some(seconds) => {
                let minutes = seconds.div_ceil(60);
                self.values.set(limit, "", minutes);
                if minutes * 60 != seconds {
                    self.rewrites.push(format!("{} {text} as {minutes}m", limit.in_spec));
                }
            }
        }
    }

    fn want_tres(&mut self, limit: Limit, counts: &BTreeMap<String, Scalar>, known: &Known) {
        for (name, count) in counts {
            let tres = name.to_ascii_lowercase();
            match amount(&tres, &count.to_string()) {
                _ if !known.tres.contains(&tres) => {
                    self.fault(
                        limit,
                        format!("Slurm does not track {name}: add it to AccountingStorageTRES"),
                    );
                }
                _ if self.values.0.contains_key(&(limit, tres.clone())) => {
                    self.fault(limit, format!("{name} is given twice"));
                }
                None => self.fault(limit, format!("{count} is not an amount of {name}")),
                Some((amount, exact)) => {
                    self.values.set(limit, &tres, amount);
                    if !exact {
                        let unit = if is_size(&tres) { "M" } else { "" };
                        self.rewrites
                            .push(format!("{} {name} {count} as {amount}{unit}", limit.in_spec));
                    }
                }
            }
        }
    }

    fn want_qos(&mut self, limit: Limit, names: &[String], known: &Known) {
        match names.iter().find(|name| !known.qos.contains(*name)) {
            Some(name) => self.fault(limit, format!("Slurm has no QOS {name}: see `sacctmgr list qos`")),
            None if names.is_empty() => {}
            None => self.values.set(limit, "", sorted(names.iter().map(String::as_str))),
        }
    }

    fn fault(&mut self, limit: Limit, fault: String) {
        self.faulty.insert(limit);
        self.faults.push(format!("{}: {fault}", limit.in_spec));
    }
}

fn sorted<'a>(names: impl Iterator<Item = &'a str>) -> String {
    Vec::from_iter(names.collect::<BTreeSet<_>>()).join(",")
}

/// Whether Slurm counts this TRES in MiB.
fn is_size(tres: &str) -> bool {
    tres == "mem" || tres == "gres/gpumem" || tres.starts_with("bb/")
}

/// An amount such as `4`, `32G` or `1.50Gi` in the TRES's own unit, rounded up, and whether it was whole.
fn amount(tres: &str, text: &str) -> Option<(u64, bool)> {
    let (number, suffix) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let unit: u128 = if is_size(tres) { 1 << 20 } else { 1 };
    let scale = match suffix.trim_end_matches('i') {
        "" => unit,
        letter => {
            1024 << (10
                * ["K", "M", "G", "T", "P", "E"]
                    .iter()
                    .position(|known| *known == letter)?)
        }
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let scaled = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(scale)?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?.checked_mul(unit)?;
    Some((scaled.div_ceil(divisor).try_into().ok()?, scaled % divisor == 0))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn wanted(limits: serde_json::Value) -> Wanted {
        let names = |names: &[&str]| names.iter().map(|name| name.to_string()).collect();
        let known = Known {
            tres: names(&["cpu", "mem", "gres/gpu"]),
            qos: names(&["normal", "high"]),
        };
        Wanted::new(Some(&serde_json::from_value(limits).unwrap()), &known)
    }

    fn options(wanted: &Wanted, row: &str) -> [String; 2] {
        wanted
            .changes(&Values::parse(&row.split('|').collect::<Vec<_>>()))
            .map(|change| change.options.join(" "))
    }

    const ROW: &str = "0|5|1-01:00:00|cpu=2000,mem=1.50G|3|4|00:00:00|gres/gpu=1,mem=1T|parent|0|high,normal|high";

    #[test]
    fn another_spelling_of_the_same_value_is_no_difference() {
        let wanted = wanted(json!({
            "maxJobs": 0, "maxSubmitJobs": 5, "maxWallPerJob": "25h", "maxTRESPerJob": {"cpu": 2000, "mem": "1536"},
            "grpJobs": 3, "grpSubmitJobs": 4, "grpWall": 0, "grpTRES": {"gres/GPU": "01", "mem": "1024Gi"},
            "fairshare": "parent", "priority": 0, "qos": ["normal", "high", "normal"], "defaultQos": "high",
        }));
        assert_eq!(options(&wanted, ROW), ["", ""]);
        assert!(wanted.faults.is_empty() && wanted.rewrites.is_empty());
    }

    #[test]
    fn what_left_the_spec_is_cleared_and_the_rest_is_not_written() {
        let most = "MaxSubmitJobs=-1 MaxWall=-1 MaxTRESPerJob=cpu=4,mem=-1 GrpJobs=-1 GrpSubmitJobs=-1 GrpWall=-1 \
                    GrpTRES=gres/gpu=-1,mem=-1 Fairshare=-1 Priority=-1";
        let wanted = wanted(json!({"maxJobs": 0, "maxTRESPerJob": {"cpu": 4}}));
        assert_eq!(options(&wanted, ROW), [most, "QOS= DefaultQOS=-1"]);
    }

    #[test]
    fn one_share_is_the_same_as_none() {
        for limits in [json!({}), json!({"fairshare": 1}), json!({"fairshare": "001"})] {
            assert_eq!(options(&wanted(limits), "||||||||1|||"), ["", ""]);
        }
    }

    #[test]
    fn a_typo_is_a_fault_and_lifts_no_limit() {
        let wanted = wanted(json!({"grpTRES": {"gres/gpus": 2, "cpu": 1}, "qos": ["hihg"], "grpWall": "999999h"}));
        assert_eq!(
            options(&wanted, "||||||01:00:00|gres/gpu=1|1||high|"),
            ["GrpTRES=cpu=1", ""]
        );
        assert_eq!(wanted.faults.len(), 3);
    }

    #[test]
    fn rounding_is_reported_and_then_no_difference() {
        let wanted = wanted(json!({"maxWallPerJob": "90s", "grpTRES": {"mem": "100K"}}));
        assert_eq!(wanted.rewrites, ["maxWallPerJob 90s as 2m", "grpTRES mem 100K as 1M"]);
        assert_eq!(options(&wanted, "||00:02:00|||||mem=1M|1|||"), ["", ""]);
    }

    proptest::proptest! {
        #[test]
        fn no_amount_overflows(text in "[0-9]{0,45}(\\.[0-9]{0,45})?[KMGTPEx]?i?") {
            let (size, count) = (amount("mem", &text), amount("cpu", &text));
            assert!(size.zip(count).is_none_or(|(size, count)| size.0 <= count.0));
        }
    }
}
