//! A run's figures, and whether it passed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};

use super::checker::{Rule, Verdict, check};
use super::evidence::{Evidence, Life};
use super::faults::{Fault, Meanwhile};
use super::{LONG_RUN, SITE_USER, memory};

pub struct Report {
    pub(super) evidence: Evidence,
    pub(super) verdict: Verdict,
    pub(super) deck: Vec<Fault>,
    pub(super) memory: Vec<memory::Sample>,
}

impl Report {
    pub(super) fn new(evidence: Evidence, deck: Vec<Fault>, memory: Vec<memory::Sample>) -> Self {
        Self {
            verdict: check(&evidence),
            evidence,
            deck,
            memory,
        }
    }

    fn lives(&self) -> usize {
        BTreeSet::from_iter(self.evidence.lives.iter().map(|life| &life.title)).len()
    }

    fn excused_pods(&self) -> usize {
        BTreeSet::from_iter(self.verdict.excuses.iter().map(|excuse| &excuse.pod)).len()
    }

    fn missing_faults(&self) -> BTreeSet<String> {
        let is_missing = |fault: &&Fault| !self.evidence.faults.iter().any(|logged| logged.fault == **fault);
        self.deck.iter().filter(is_missing).map(Fault::to_string).collect()
    }

    pub fn failures(&self) -> Vec<String> {
        let Evidence {
            lives, records, faults, ..
        } = &self.evidence;
        let mut failures = Vec::from_iter(self.verdict.violations.iter().map(|violation| match violation.rule {
            Rule::Promise(number) => format!("promise {number}: {}", violation.what),
            Rule::Progress => violation.what.clone(),
        }));
        if self.excused_pods() * 100 > lives.len() {
            failures.push("more than 1 % of the pods were excused".into());
        }
        if records.starts.is_empty() || records.batch_jobs == 0 || faults.is_empty() {
            failures.push("the run proves nothing without an app, a batch job and a fault".into());
        }
        if self.evidence.rate_limit_hits == 0 && faults.iter().any(|logged| logged.fault == Fault::RateLimit) {
            failures.push("the rate limit held no call back".into());
        }
        let freezes = |fault| matches!(fault, Fault::Suspension(meanwhile) if meanwhile != Meanwhile::AgentRemoved);
        if self.verdict.freezes == 0 && faults.iter().any(|logged| freezes(logged.fault)) {
            failures.push("no app went on after a suspension".into());
        }
        failures.extend(memory::check_restarts(&self.memory).err());
        if self.lives() >= LONG_RUN {
            failures.extend(memory::check_growth(&self.memory).err());
            failures.extend(
                self.missing_faults()
                    .iter()
                    .map(|fault| format!("the run ended before any {fault}")),
            );
        }
        failures
    }
}

fn tally(names: impl Iterator<Item = String>) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    Vec::from_iter(counts.iter().map(|(name, count)| format!("{name}: {count}"))).join(", ")
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Evidence {
            lives, records, faults, ..
        } = &self.evidence;
        let count = |accept: fn(&&Life) -> bool| lives.iter().filter(accept).count();
        writeln!(
            f,
            "{} lives of {} pods, and {} batch jobs",
            self.lives(),
            lives.len(),
            records.batch_jobs
        )?;
        writeln!(
            f,
            "apps started on {}",
            tally(records.starts.iter().map(|start| start.node.clone()))
        )?;
        writeln!(
            f,
            "pods under users' own accounts: {}",
            count(|life| life.user != SITE_USER)
        )?;
        writeln!(
            f,
            "pods that waited on a submit limit: {}",
            count(|life| life.waited_on_submit_limit)
        )?;
        writeln!(
            f,
            "slurmctld logged its rate limit {} times",
            self.evidence.rate_limit_hits
        )?;
        writeln!(
            f,
            "pods by shape: {}",
            tally(lives.iter().map(|life| format!("{:?}", life.shape)))
        )?;
        writeln!(
            f,
            "pods by fate: {}",
            tally(lives.iter().map(|life| format!("{:?}", life.fate)))
        )?;
        let (suspensions, freezes) = (self.evidence.suspensions.len(), self.verdict.freezes);
        writeln!(
            f,
            "jobs suspended: {suspensions}; apps that stood still and went on: {freezes}"
        )?;
        writeln!(f, "pods by end: {:?}", self.verdict.ends)?;
        writeln!(
            f,
            "{} faults: {}",
            faults.len(),
            tally(faults.iter().map(|logged| logged.fault.to_string()))
        )?;
        writeln!(
            f,
            "the webhook's peak of anonymous memory in each tenth, in KiB: {:?}",
            memory::peaks(&self.memory, 10)
        )?;
        if self.lives() < LONG_RUN {
            writeln!(
                f,
                "under {LONG_RUN} lives, so its growth is not judged, nor these faults missed: {:?}",
                self.missing_faults()
            )?;
        }
        for overlap in &self.verdict.allowed_overlaps {
            writeln!(f, "allowed, since Slurm did not wait: {overlap}")?;
        }
        for excuse in &self.verdict.excuses {
            writeln!(f, "excused by {}: {}", excuse.fault, excuse.what)?;
        }
        let failures = self.failures();
        failures
            .iter()
            .try_for_each(|failure| writeln!(f, "FAILED: {failure}"))?;
        writeln!(f, "{} pods excused, {} failures", self.excused_pods(), failures.len())
    }
}
