//! Names a job's GPUs for the container runtime, from what `scripts/probe.sh` printed in the job.

use super::driver::{self, Gpu, Vendor};
use super::{Numbering, file_name, is_mig, is_uuid};
use crate::units::Gres;

/// Why a job's GPUs cannot be named. Each message says how to mend the site.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Unidentified {
    #[error("gres.conf must name their device files")]
    NoFiles,
    #[error(
        "the driver lists no whole GPU there. Load it, and let jobs read /proc/driver/nvidia or /sys/module/amdgpu"
    )]
    NoDriver,
    #[error(
        "set ConstrainDevices=yes in cgroup.conf, or let jobs read a gres.conf that names each GPU's file with File=. \
         MIG devices need AutoDetect=nvml"
    )]
    Ambiguous,
    #[error("the job can open other GPUs than gres.conf has at its indexes. Restart slurmd if that file has changed")]
    Contradicted,
}

/// What one node printed.
#[derive(Debug, Clone, Copy)]
pub struct Probe<'a>(pub &'a str);

impl<'a> Probe<'a> {
    fn lines(self, tag: &'static str) -> impl Iterator<Item = &'a str> + Clone {
        self.0.lines().filter_map(move |line| line.strip_prefix(tag))
    }

    pub fn numbering(self, node: &str, offered: &[Gres], vendor: Vendor) -> Numbering {
        Numbering::read(&Vec::from_iter(self.lines("conf ")).join("\n"), node, offered, vendor)
    }

    /// One name for each of Slurm's `indexes`: a UUID, or else the runtime's own index.
    pub fn identify(
        self,
        indexes: &[u32],
        node: &str,
        offered: &[Gres],
        vendor: Vendor,
    ) -> Result<Vec<String>, Unidentified> {
        let numbering = self.numbering(node, offered, vendor);
        // Slurm names a MIG device by UUID, in the order of the indexes.
        let mut told = Vec::from_iter(self.lines("CUDA_VISIBLE_DEVICES=").flat_map(|list| list.split(',')));
        if told.len() != indexes.len() {
            told = vec![""; indexes.len()];
        }
        let untold = indexes.iter().zip(&told).filter(|(_, name)| !is_uuid(name));
        let untold = Vec::from_iter(untold.map(|(index, _)| *index));
        let driver = self.driver(vendor);
        // Those that Slurm has named are open to the job too.
        let is_told = |gpu: &Gpu| gpu.uuid.as_deref().is_some_and(|uuid| told.contains(&uuid));
        let names = self.whole_gpus(&untold, &numbering, &driver, is_told).map(|mut whole| {
            let name = |told: &&str| {
                if is_uuid(told) {
                    Some(told.to_string())
                } else {
                    whole.next()
                }
            };
            Vec::from_iter(told.iter().filter_map(name))
        });
        // Where the job can open only its own devices, nvidia-smi knows the UUIDs that /proc may lack.
        let total = offered.iter().fold(0u64, |sum, gres| sum.saturating_add(gres.count));
        let sees_only_its_own = self.lines("closed ").next().is_some() || total == indexes.len() as u64;
        let listed = Vec::from_iter(
            self.listed()
                .filter(|(_, is_sliced)| !is_sliced)
                .map(|(uuid, _)| uuid.to_owned()),
        );
        match names {
            Ok(names) if names.iter().all(|name| is_uuid(name)) => Ok(names),
            _ if vendor == Vendor::Nvidia && sees_only_its_own && listed.len() == indexes.len() => Ok(listed),
            names => names,
        }
    }

    fn whole_gpus(
        self,
        indexes: &[u32],
        numbering: &Numbering,
        driver: &[Gpu],
        is_told: impl Fn(&Gpu) -> bool,
    ) -> Result<impl Iterator<Item = String>, Unidentified> {
        let is_open = |gpu: &&Gpu| !self.lines("closed ").any(|path| file_name(path) == gpu.file);
        let open = Vec::from_iter(
            driver
                .iter()
                .filter(|gpu| !gpu.is_sliced && !is_told(gpu))
                .filter(is_open),
        );
        // `ConstrainDevices` closes only the GPUs that Slurm knows.
        let slurms = Vec::from_iter(open.iter().copied().filter(|gpu| numbering.may_have(gpu)));
        let is_constrained = !driver.iter().all(|gpu| is_open(&gpu));
        let gpus = if indexes.is_empty() {
            Vec::new()
        } else if driver.is_empty() {
            return Err(Unidentified::NoDriver);
        } else if indexes.iter().any(|index| numbering.is_slice(*index)) {
            // The job can open the file of a slice's whole GPU.
            return Err(Unidentified::Ambiguous);
        } else if is_constrained && let Some(only) = [&open, &slurms].into_iter().find(|it| it.len() == indexes.len()) {
            only.clone()
        } else {
            let numbered: Option<Vec<_>> = indexes.iter().map(|index| numbering.gpu(*index, driver)).collect();
            let numbered = numbered.ok_or(Unidentified::Ambiguous)?;
            if is_constrained && !open.is_empty() && !numbered.iter().any(is_open) {
                return Err(Unidentified::Contradicted);
            }
            numbered
        };
        Ok(Vec::from_iter(gpus.into_iter().map(Gpu::name)).into_iter())
    }

    fn driver(self, vendor: Vendor) -> Vec<Gpu> {
        let mut gpus = driver::parse(self.lines("driver "), vendor);
        for gpu in &mut gpus {
            gpu.is_sliced |= self
                .listed()
                .any(|(uuid, is_sliced)| is_sliced && gpu.uuid.as_deref() == Some(uuid));
        }
        gpus
    }

    /// The UUIDs of `nvidia-smi -L`, each with whether it is a GPU that has MIG devices below it.
    fn listed(self) -> impl Iterator<Item = (&'a str, bool)> {
        let uuid = |line: &'a str| line.rsplit_once("(UUID: ")?.1.strip_suffix(')');
        let uuids = self.lines("smi ").filter_map(uuid).filter(|name| is_uuid(name));
        let next = uuids.clone().skip(1).chain([""]);
        uuids
            .zip(next)
            .map(|(uuid, next)| (uuid, !is_mig(uuid) && is_mig(next)))
    }
}
