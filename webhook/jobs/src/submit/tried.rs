//! Remembers the partitions that would not do for a job, and picks the next. No I/O and no clock.
//!
//! Slurm is the judge: a QOS, an association or a filter can each bar a job, and we copy none of their rules.

/// For one job whose partition is ours to choose. A new leader starts afresh.
#[derive(Debug, Clone, Default)]
pub struct Tried {
    /// Each with Slurm's words, in the order of the tries.
    failed: Vec<(String, String)>,
    /// The first in which the job has waited.
    first_queued: Option<String>,
}

impl Tried {
    pub fn is_empty(&self) -> bool {
        self.failed.is_empty()
    }

    /// A list has failed too if one of its partitions has. `squeue` prints a list in an order of its own.
    fn has(&self, list: &str) -> bool {
        let is_listed = |name| list.split(',').any(|it| it == name);
        self.failed.iter().any(|(failed, _)| failed.split(',').all(is_listed))
    }

    pub fn refused(&mut self, partition: &str, words: &str) {
        if self.first_queued.as_deref() == Some(partition) {
            self.first_queued = None;
        }
        if !self.has(partition) {
            self.failed.push((partition.to_owned(), words.to_owned()));
        }
    }

    /// Slurm has taken the job there, and will not start it.
    pub fn stuck(&mut self, partition: &str, reason: &str) {
        if !self.has(partition) {
            self.failed.push((partition.to_owned(), reason.to_owned()));
            self.first_queued.get_or_insert_with(|| partition.to_owned());
        }
    }

    /// Those of `ranked` that are left. One that has lately taken a like job comes first.
    pub fn left(&self, mut ranked: Vec<String>, likely: Option<&str>) -> Vec<String> {
        ranked.retain(|name| !self.has(name));
        ranked.sort_by_key(|name| Some(name.as_str()) != likely);
        ranked
    }

    /// Where a job is to wait that no partition starts. A limit that is raised should not find it in the worst one.
    pub fn last_resort(&self) -> Option<&str> {
        self.first_queued.as_deref()
    }

    /// The first refusal, which is that of the partition that suits the job best.
    pub fn verdict(&self) -> Option<String> {
        let ((first, words), others) = self.failed.split_first()?;
        let others = Vec::from_iter(others.iter().map(|(name, _)| name.as_str())).join(", ");
        Some(match others.is_empty() {
            true => format!("Slurm refused the job: {words}"),
            false => format!("Slurm refused the job in {others}, and in {first}: {words}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn left(tried: &Tried, likely: Option<&str>) -> String {
        tried
            .left(["main", "cpu", "spare"].map(String::from).into(), likely)
            .join(" ")
    }

    #[test]
    fn each_partition_is_tried_once_and_the_first_refusal_is_told() {
        let mut tried = Tried::default();
        assert_eq!(left(&tried, Some("spare")), "spare main cpu");
        tried.refused("main", "no GPU");
        assert_eq!(left(&tried, Some("main")), "cpu spare");
        assert_eq!(tried.verdict().unwrap(), "Slurm refused the job: no GPU");
        for name in ["cpu", "spare", "main"] {
            tried.refused(name, "no account");
        }
        assert_eq!(left(&tried, None), "");
        assert_eq!(
            tried.verdict().unwrap(),
            "Slurm refused the job in cpu, spare, and in main: no GPU"
        );
    }

    #[test]
    fn a_list_is_not_tried_again_in_another_order_nor_with_a_partition_that_failed() {
        let mut tried = Tried::default();
        tried.stuck("b,a", "QOSMinGRES");
        tried.refused("c", "no");
        assert_eq!(
            tried.left(["a,b", "a", "b,c", "b"].map(String::from).into(), None),
            ["a", "b"]
        );
    }

    #[test]
    fn a_job_that_is_stuck_everywhere_goes_back_unless_slurm_refuses_that() {
        let mut tried = Tried::default();
        tried.refused("main", "no account");
        for name in ["cpu", "spare", "cpu"] {
            tried.stuck(name, "QOSMinGRES");
        }
        assert_eq!(tried.last_resort(), Some("cpu"));
        tried.refused("cpu", "no");
        tried.stuck("spare", "QOSMinGRES");
        assert_eq!(tried.last_resort(), None);
    }
}
