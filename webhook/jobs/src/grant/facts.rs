//! Asks Slurm what running jobs hold, and checks that against their pods' requests. A job's owner can change the job.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use common::Epoch;
use common::api::keys::Key;
use common::api::protocol::UNIDENTIFIED_GPUS;
use common::api::request::{Gpus, Request};
use common::api::{AMD_VARIABLE, NVIDIA_VARIABLE, Reason, ReasonCode};
use common::gpus::driver::Vendor;
use common::gpus::{Numbering, Probe, Unidentified, is_mig, is_uuid};
use common::slurm::reply::Answers;
use common::slurm::script::Script;
use common::slurm::{Allocation, Job, Node, Terms};
use common::text::count;
use common::units::{Gres, hostlist};

use crate::Reconciler;
use crate::step::Grant;
use runtime::slurm::Slurm;
use runtime::slurm::owners::{OwnerError, RECHECK};

/// A login this recent still shows the user's consent, so a job that starts at once needs no second login.
const CONSENT: Duration = Duration::from_secs(10);
/// For how long a running job waits for its owner's login. sshd also refuses one while it cannot read the user's home.
const REFUSED_SECONDS: Epoch = 120;

#[derive(Debug, PartialEq)]
pub enum GrantError {
    Transient(Reason),
    Permanent(Reason),
}

impl GrantError {
    pub fn unreadable(job: &Job, why: impl std::fmt::Display) -> Self {
        Self::Transient(Reason::new(
            ReasonCode::GrantUnreadable,
            format!("cannot read what job {} holds: {why}", job.id),
        ))
    }

    pub fn refused(why: String) -> Self {
        Self::Permanent(Reason::new(ReasonCode::Stopped, why))
    }
}

/// All of a job's GPUs on one node.
#[derive(Debug, Default)]
pub struct NamedGpus {
    /// As the container runtime knows them. A GPU is there once for each of the job's shards of it.
    pub names: Vec<String>,
    /// Present if the names came from another user's login: the site's own numbering, to check them against.
    pub to_check: Option<Numbering>,
    /// By name, the device file of each that has no UUID, where the site's `gres.conf` tells it.
    pub files: BTreeMap<String, String>,
}

pub struct Facts {
    answers: Answers,
    site_user: String,
    /// Why the job's owner could not be asked.
    owner_error: Option<OwnerError>,
}

/// The jobs have one owner, and if that is not the site's user, the pods have one `runAs` user or none.
pub async fn gather(reconciler: &Reconciler, grants: &[Grant]) -> anyhow::Result<Facts> {
    let slurm = &reconciler.context.slurm;
    let mut facts = Facts {
        answers: Answers::default(),
        site_user: slurm.logins.site_user().to_owned(),
        owner_error: None,
    };
    let mut script = slurm.script();
    for id in BTreeSet::from_iter(grants.iter().map(|grant| grant.job.id)) {
        let show = [
            "scontrol",
            "--local",
            "--all",
            "--details",
            "show",
            "job",
            &id.to_string(),
        ];
        script = script.ask(&format!("job {id}"), show);
    }
    let checked = grants.iter().filter(|grant| facts.has_terms(grant));
    script = BTreeSet::from_iter(checked.map(|grant| grant.job.id))
        .into_iter()
        .fold(script, Script::list_terms);
    let is_others = |grant: &&Grant| grant.job.user != facts.site_user || grant.pod.request.user.is_some();
    let other = grants.first().filter(is_others);
    let script = match other {
        Some(_) => {
            let slurm_conf = slurm.cache.last().map(|it| it.config.path.clone());
            let script = script.ask("path", ["printenv", "PATH"]);
            script.read_gres_conf(&slurm_conf.unwrap_or_default())
        }
        None => probe(script, grants),
    };
    facts.answers = {
        // Retries share one turn, so that a node which keeps timing out cannot delay the other nodes' grants.
        let mut reasons = grants.iter().flat_map(|grant| &grant.pod.annotations.reason);
        let _retry_turn = match reasons.any(|why| why.code == ReasonCode::GrantUnreadable) {
            true => Some(reconciler.grant_retry_turn.acquire().await),
            false => None,
        };
        let _turn = reconciler.grant_turns.acquire().await;
        slurm.site_pool()?.run(script).await?
    };
    if let Some(grant) = other {
        facts.owner_error = facts.probe_as_owner(grant, slurm, grants).await.err();
    }
    Ok(facts)
}

/// Nothing for a device that is no GPU. Such a device goes by Slurm's index.
fn vendor(gpus: &Gpus) -> Option<Vendor> {
    match gpus.variable.as_str() {
        variable if variable == AMD_VARIABLE || gpus.resource.starts_with("amd.com/") => Some(Vendor::Amd),
        variable if variable == NVIDIA_VARIABLE || gpus.resource.starts_with("nvidia.com/") => Some(Vendor::Nvidia),
        _ => None,
    }
}

fn needs_probe(grant: &Grant) -> bool {
    grant.pod.request.gpus.as_ref().and_then(vendor).is_some()
}

fn probe(script: Script, grants: &[Grant]) -> Script {
    let mut by_job: BTreeMap<u32, Vec<&String>> = BTreeMap::new();
    for grant in grants.iter().filter(|grant| needs_probe(grant)) {
        by_job.entry(grant.job.id).or_default().push(&grant.node);
    }
    by_job.into_iter().fold(script, |script, (id, mut nodes)| {
        nodes.sort_by_key(|node| (node.len(), *node));
        nodes.dedup();
        script.probe(id, &hostlist::compress(&nodes))
    })
}

impl Facts {
    fn has_terms(&self, grant: &Grant) -> bool {
        grant.job.user != self.site_user && Terms::matter_to(&grant.pod.request)
    }

    /// Only a job's owner can run a step in it. Under `runAs` this logs in even with nothing to probe, since the user may
    /// have withdrawn while the job waited.
    async fn probe_as_owner(&mut self, first: &Grant, slurm: &Slurm, grants: &[Grant]) -> Result<(), OwnerError> {
        let path = self.answers.get("path").map_err(anyhow::Error::msg)?;
        let script = probe(slurm.script().prefer_path(path.trim()), grants);
        let answers = match &first.pod.request.user {
            Some(user) => {
                for namespace in BTreeSet::from_iter(grants.iter().map(|grant| &grant.pod.namespace)) {
                    slurm.verify_owner(namespace, user, RECHECK).await?;
                }
                slurm.owners.run(user, script, CONSENT).await?
            }
            None if grants.iter().any(needs_probe) => {
                slurm.pool(&slurm.logins.of(&first.pod.namespace)?).run(script).await?
            }
            None => return Ok(()),
        };
        self.answers
            .0
            .extend(answers.0.into_iter().filter(|answer| answer.tag.starts_with("probe ")));
        Ok(())
    }

    /// Which GPUs the job holds on the pod's node.
    pub fn gpus(&self, grant: &Grant, allocation: &Allocation, node: Option<&Node>) -> Result<NamedGpus, GrantError> {
        let (job, name, mut named) = (&grant.job, &grant.node, NamedGpus::default());
        let Some(gpus) = &grant.pod.request.gpus else {
            return Ok(named);
        };
        let unreadable = |why: String| GrantError::unreadable(job, why);
        let refuse = |why: Unidentified| {
            GrantError::Permanent(Reason::new(
                ReasonCode::UnidentifiedGpus,
                format!("{UNIDENTIFIED_GPUS} on {name}: {why}"),
            ))
        };
        let (indexes, units) = (allocation.indexes(&gpus.gres), allocation.units(&gpus.gres));
        if (units.len() as u64) < grant.slot.first_gpu.saturating_add(gpus.gres.count) {
            return Err(refuse(Unidentified::NoFiles));
        }
        let Some(vendor) = vendor(gpus) else {
            named.names = units.iter().map(u32::to_string).collect();
            return Ok(named);
        };
        let node = node.ok_or_else(|| unreadable(format!("Slurm does not list {name} yet")))?;
        let whole = if gpus.gres.is_shard() {
            Gres::GPU
        } else {
            &gpus.gres.name
        };
        let offered = Vec::from_iter(node.gres.iter().filter(|it| it.name == whole).cloned());
        let lines = self
            .answers
            .get(&format!("probe {}", job.id))
            .map_err(unreadable)?
            .lines();
        let own = Vec::from_iter(lines.filter_map(|line| line.strip_prefix(name)?.strip_prefix(' ')));
        if own.is_empty() {
            return Err(unreadable(format!("the step on {name} printed nothing")));
        }
        let own = own.join("\n");
        let names = Probe(&own).identify(&indexes, name, &offered, vendor);
        let by_index = BTreeMap::from_iter(indexes.iter().zip(names.map_err(refuse)?));
        named.names = units.iter().filter_map(|index| by_index.get(index)).cloned().collect();
        // Admission may not have known of the node's slices.
        if gpus.gres.kind.is_none() && !gpus.gres.is_shard() && named.names.iter().any(|name| is_mig(name)) {
            return Err(GrantError::refused(format!(
                "Slurm gave job {} a MIG device on {name} in place of a whole GPU: create the pod again, or set {}",
                job.id,
                Key::GpuType.qualified()
            )));
        }
        let is_others = job.user != self.site_user;
        let numbering = match is_others {
            true => Numbering::read(self.answers.get("gres").unwrap_or_default(), name, &offered, vendor),
            false => Probe(&own).numbering(name, &offered, vendor),
        };
        let without_uuid = by_index.into_iter().filter(|(_, name)| !is_uuid(name));
        named.files = without_uuid
            .filter_map(|(index, name)| Some((name, numbering.file(*index)?.clone())))
            .collect();
        named.to_check = is_others.then_some(numbering);
        Ok(named)
    }

    /// What the job holds on the pod's node, if the pod may run on that.
    pub fn allocation(&self, grant: &Grant, node: Option<&Node>) -> Result<Allocation, GrantError> {
        let (request, job) = (&grant.pod.request, &grant.job);
        let unreadable = |why: String| GrantError::unreadable(job, why);
        match &self.owner_error {
            Some(error @ OwnerError::Unavailable(_)) => return Err(unreadable(error.to_string())),
            Some(error @ OwnerError::NotEnrolled(_))
                if job.start.is_some_and(|at| common::now() < at + REFUSED_SECONDS) =>
            {
                return Err(GrantError::Transient(Reason::new(
                    ReasonCode::NoLogin,
                    error.to_string(),
                )));
            }
            Some(error) => return Err(GrantError::refused(error.to_string())),
            None => {}
        }
        let shown = self.answers.get(&format!("job {}", job.id)).map_err(unreadable)?;
        let allocation = Allocation::parse(shown, &grant.node).map_err(unreadable)?;
        if !allocation.running {
            return Err(unreadable("it is no longer running".into()));
        }
        // A grant that does not name the owner would keep the node's agent from the pod.
        if allocation.user_id.is_none() {
            return Err(unreadable("scontrol did not print one UserId= line".into()));
        }
        let mut breach = (job.user != self.site_user)
            .then(|| shortfall(&grant.pod.job_request(), &allocation, node))
            .flatten();
        if breach.is_none() && self.has_terms(grant) {
            let terms = Terms::parse(self.answers.get(&format!("terms {}", job.id)).map_err(unreadable)?);
            breach = terms
                .ok_or_else(|| unreadable("squeue did not print its options".into()))?
                .breach(request);
        }
        match breach {
            Some(breach) => Err(GrantError::refused(format!(
                "Slurm job {} is not the one that was asked for: {breach}",
                job.id
            ))),
            None => Ok(allocation),
        }
    }
}

/// What the job lacks of the pod's size, in words. A namespace's own key is held only to what a rule enforces.
fn shortfall(request: &Request, allocation: &Allocation, node: Option<&Node>) -> Option<String> {
    let counts = |key| request.user.is_some() || request.is_enforced(key);
    let cpus = match node.filter(|_| request.exclusive && request.is_enforced(Key::Exclusive)) {
        Some(whole) => whole.cpus,
        None if counts(Key::Ncpus) || counts(Key::Ntasks) => request.cpus(),
        None => 0,
    };
    // Slurm shows no memory where it does not hand that out.
    let mib = request
        .memory_mib
        .filter(|mib| counts(Key::Mem) && (1..*mib).contains(&allocation.memory_mib));
    let held: Vec<_> = allocation.gres.iter().map(|(gres, _)| gres.clone()).collect();
    let gres = request
        .gres
        .iter()
        .find(|gres| request.is_enforced(Key::Gres) && gres.count_in(&held) < gres.count);
    let lacks = [
        (allocation.cpus < cpus).then(|| format!("it has {}, not {cpus}", count(allocation.cpus, "CPU"))),
        mib.map(|mib| format!("it has {} MiB, not {mib}", allocation.memory_mib)),
        gres.map(|gres| format!("it lacks {gres}")),
    ];
    lacks.into_iter().flatten().next()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_its_owner_has_made_smaller_grants_nothing() {
        let request = Request {
            tasks: 2,
            cpus_per_task: 2,
            memory_mib: Some(512),
            user: Some("bob".into()),
            ..Request::default()
        };
        let lacks = |request: &Request, cpus, memory_mib| {
            let allocation = Allocation {
                cpus,
                memory_mib,
                ..Allocation::default()
            };
            shortfall(request, &allocation, None).unwrap_or_default()
        };
        assert_eq!([lacks(&request, 4, 512), lacks(&request, 8, 0)], ["", ""]);
        assert_eq!(
            [lacks(&request, 1, 512), lacks(&request, 4, 64)],
            ["it has 1 CPU, not 4", "it has 64 MiB, not 512"]
        );
        assert_eq!(lacks(&Request { user: None, ..request }, 1, 64), "");
    }
}
