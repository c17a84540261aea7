//! How Slurm numbers a node's GPUs, by `gres.conf`.

use serde::{Deserialize, Serialize};

use super::driver::{Gpu, Vendor};
use super::{file_name, is_mig};
use crate::units::{Gres, hostlist};

/// It travels in a signed grant, so a field may be added with a default, and never renamed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Numbering {
    pub vendor: Vendor,
    order: Order,
    /// The names of the device files that `gres.conf` lists. A MIG device's is empty.
    files: Vec<String>,
    /// How many whole GPUs Slurm has on the node.
    whole_gpus: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Order {
    /// Without `AutoDetect`: by the types' order in `slurm.conf`, and then as listed.
    Listed,
    /// `AutoDetect=nvml`, which puts MIG devices last.
    ByAddress,
    /// `AutoDetect=nvidia`.
    ByFile,
    /// One of the last two.
    #[default]
    Unknown,
}

/// One line of `gres.conf`.
struct GresLine<'a>(&'a str);

impl GresLine<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        let pairs = self.0.split_whitespace().filter_map(|word| word.split_once('='));
        let mut values = pairs.filter(|(name, _)| name.eq_ignore_ascii_case(key));
        values.next().map(|(_, value)| value.trim_matches('"'))
    }

    fn has(&self, key: &str, wanted: &str) -> bool {
        self.get(key).is_some_and(|value| value.eq_ignore_ascii_case(wanted))
    }

    fn is_for(&self, node: &str) -> bool {
        let names = |list| hostlist::expand(list).unwrap_or_default();
        self.get("NodeName")
            .is_none_or(|list| names(list).iter().any(|name| name == node))
    }

    /// One name for each device.
    fn files(&self) -> Vec<String> {
        let names = |key| {
            let paths = self.get(key).and_then(hostlist::expand).unwrap_or_default();
            Vec::from_iter(paths.iter().map(|path| file_name(path).to_owned()))
        };
        let together = names("MultipleFiles");
        match together.iter().find(|name| !name.starts_with("card")) {
            Some(_) if together.iter().any(|name| name.starts_with("nvidia-cap")) => vec![String::new()],
            Some(name) => vec![name.clone()],
            None => names("File"),
        }
    }
}

impl Numbering {
    /// `gres_conf` is as `scripts/gres.sh` prints it. `offered` is what Slurm has on the node of the GRES that stands for GPUs.
    pub fn read(gres_conf: &str, node: &str, offered: &[Gres], vendor: Vendor) -> Self {
        let lines = Vec::from_iter(gres_conf.lines().map(GresLine).filter(|line| line.is_for(node)));
        let detects = lines.iter().filter(|line| line.get("AutoDetect").is_some());
        let detection = detects.max_by_key(|line| line.get("NodeName").is_some());
        let mut files = Vec::new();
        for gres in offered {
            let is_of_type = |line: &&GresLine<'_>| gres.kind.as_ref().is_none_or(|kind| line.has("Type", kind));
            let listed = lines
                .iter()
                .filter(|line| line.has("Name", &gres.name))
                .filter(is_of_type);
            files.extend(listed.flat_map(GresLine::files).take(gres.count as usize));
        }
        // A part of the list would shift the indexes of the rest.
        if lines.iter().any(|line| line.0.starts_with("Include ")) {
            files.clear();
        }
        let order = match detection {
            Some(line) if line.has("AutoDetect", "nvml") => Order::ByAddress,
            Some(line) if line.has("AutoDetect", "nvidia") => Order::ByFile,
            Some(line) if !line.has("AutoDetect", "off") => Order::Unknown,
            _ if files.is_empty() => Order::Unknown,
            _ => Order::Listed,
        };
        let whole = offered.iter().filter(|gres| !gres.is_slice());
        Self {
            vendor,
            order,
            files,
            whole_gpus: whole.fold(0, |sum, gres| sum.saturating_add(gres.count)),
        }
    }

    /// Whether it could be one of Slurm's whole GPUs.
    pub(super) fn may_have(&self, gpu: &Gpu) -> bool {
        let lists_all = self.order == Order::Listed || self.files.len() as u64 >= self.whole_gpus;
        !gpu.is_sliced && !gpu.file.is_empty() && (!lists_all || self.files.contains(&gpu.file))
    }

    /// The name of the device file at this index, if `gres.conf` alone tells it.
    pub fn file(&self, index: u32) -> Option<&String> {
        self.files.get(index as usize).filter(|_| self.order == Order::Listed)
    }

    pub(super) fn is_slice(&self, index: u32) -> bool {
        match self.order {
            Order::Listed => self.files.get(index as usize).is_some_and(String::is_empty),
            _ => u64::from(index) >= self.whole_gpus,
        }
    }

    /// The whole GPU that has this index in Slurm, if there is no doubt of it.
    pub(super) fn gpu<'a>(&self, index: u32, driver: &'a [Gpu]) -> Option<&'a Gpu> {
        let by_address = Vec::from_iter(driver.iter().filter(|gpu| self.may_have(gpu)));
        let mut by_file = by_address.clone();
        by_file.sort_by_key(|gpu| (gpu.file.len(), &gpu.file));
        let [at_address, at_file] = [&by_address, &by_file].map(|order| order.get(index as usize).copied());
        match self.order {
            Order::Listed => {
                let file = self.files.get(index as usize)?;
                by_address.into_iter().find(|gpu| gpu.file == *file)
            }
            // Slurm has only some of them, and nothing tells which.
            _ if by_address.len() as u64 != self.whole_gpus => None,
            Order::ByAddress => at_address,
            Order::ByFile => at_file,
            Order::Unknown => at_address.filter(|_| at_address == at_file),
        }
    }

    /// Whether these could be the runtime's names for the GPUs with these indexes. The driver does not list MIG devices,
    /// so any one counts as right for the index of a slice. A node without the driver has nothing to take.
    pub fn agrees_with<'a>(
        &self,
        mut names: impl Iterator<Item = &'a String>,
        indexes: &[u32],
        driver: &[Gpu],
    ) -> bool {
        let granted = Vec::from_iter(indexes.iter().map(|index| self.gpu(*index, driver)));
        let is_called = |gpu: &Gpu, name: &String| gpu.uuid.as_ref() == Some(name) || gpu.index.to_string() == *name;
        let is_granted = |name: &String| match is_mig(name) {
            true => indexes.iter().any(|index| self.is_slice(*index)) && driver.iter().any(|gpu| gpu.is_sliced),
            false => granted.iter().flatten().any(|gpu| is_called(gpu, name)),
        };
        driver.is_empty() || names.all(is_granted)
    }
}
