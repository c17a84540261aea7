//! This installation's jobs, from one `squeue` for each user. One for several would load the site's whole table.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use common::Epoch;
use common::slurm::{Job, JobPhase, JobState};

use crate::context::Context;
use crate::stop::Row;

/// Beside the site's user. It bounds our load, however many users there are.
const USERS_IN_A_ROUND: usize = 2;

type ByOwner = BTreeMap<String, Vec<Job>>;

/// How many seconds may pass between two looks at a user's jobs, while the budget allows.
pub type Periods = BTreeMap<String, Epoch>;

#[derive(Debug, Default)]
pub struct Queue {
    first_read: Option<Epoch>,
    by_user: BTreeMap<String, Listing>,
}

#[derive(Debug)]
struct Listing {
    /// Or why Slurm could not be asked.
    jobs: Result<ByOwner, String>,
    seen: HashMap<u32, Seen>,
    at: Epoch,
    /// It is from an earlier round, and so may be older than the pods.
    is_stale: bool,
}

/// A job's state, and when we first saw it. Slurm's own times are by another clock.
#[derive(Debug)]
struct Seen {
    state: JobState,
    since: Epoch,
    /// The time of the listing before, if that had the job in another state.
    changed_after: Option<Epoch>,
}

impl Queue {
    pub async fn read(mut self, context: &Context, periods: &Periods) -> Self {
        let slurm = &context.slurm;
        self.by_user.retain(|user, _| periods.contains_key(user));
        let users = self.due(periods, slurm.logins.site_user(), common::now());
        let script = users.iter().fold(slurm.script(), |script, user| script.list_jobs(user));
        let answers = async { anyhow::Ok(slurm.site_pool()?.run_urgent(script).await?) }
            .await
            .map_err(|e| format!("{e:#}"));
        let list = |user: &String| {
            let list = answers.as_ref().map_err(String::clone)?.get(&format!("jobs {user}"))?;
            own_jobs(list, user, &context.installation)
        };
        self.next(users.iter().map(|user| (user.clone(), list(user))), common::now())
    }

    /// The site's user, and those others that are furthest past their period.
    fn due(&self, periods: &Periods, site_user: &str, now: Epoch) -> BTreeSet<String> {
        // It grows, or busy users would keep one who is only swept from ever being listed.
        let never_listed = 60 + self.first_read.map_or(0, |first| now - first);
        let lateness = |(user, period): (&String, &Epoch)| {
            let age = self.by_user.get(user).map_or(never_listed, |listing| now - listing.at);
            (user != site_user && age >= *period).then(|| ((age + 1) * 1000 / period.max(&1), user.clone()))
        };
        let mut late: Vec<_> = periods.iter().filter_map(lateness).collect();
        late.sort_unstable();
        let others = late.into_iter().rev().take(USERS_IN_A_ROUND);
        others.map(|(_, user)| user).chain([site_user.to_owned()]).collect()
    }

    pub fn next(mut self, lists: impl IntoIterator<Item = (String, Result<Vec<Job>, String>)>, now: Epoch) -> Self {
        self.first_read.get_or_insert(now);
        self.by_user.values_mut().for_each(|listing| listing.is_stale = true);
        for (user, list) in lists {
            let last = self.by_user.remove(&user);
            let (mut before, last_at) = last.map(|listing| (listing.seen, listing.at)).unwrap_or_default();
            let mut seen = HashMap::new();
            let jobs = list.map(|jobs| {
                let mut by_owner = ByOwner::new();
                for job in jobs {
                    let latest = match before.remove(&job.id) {
                        Some(before) if before.state == job.state => before,
                        before => Seen {
                            state: job.state.clone(),
                            since: now,
                            changed_after: before.map(|_| last_at),
                        },
                    };
                    seen.insert(job.id, latest);
                    by_owner
                        .entry(job.name.owner.clone())
                        .or_insert_with(|| Vec::with_capacity(1))
                        .push(job);
                }
                by_owner
            });
            self.by_user.insert(
                user,
                Listing {
                    jobs,
                    seen,
                    at: now,
                    is_stale: false,
                },
            );
        }
        self
    }

    /// Whether the user's jobs were left out of this round. Nothing may then be decided of them.
    pub fn is_stale(&self, user: &str) -> bool {
        self.by_user.get(user).is_none_or(|listing| listing.is_stale)
    }

    pub fn listed_at(&self, user: &str) -> Option<Epoch> {
        Some(self.by_user.get(user)?.at)
    }

    /// Lowest id first.
    pub fn jobs_of(&self, user: &str, owner: &str) -> Result<&[Job], &str> {
        let listing = self.by_user.get(user).ok_or("the user's jobs were not listed")?;
        Ok(listing
            .jobs
            .as_ref()
            .map_err(String::as_str)?
            .get(owner)
            .map_or(&[], Vec::as_slice))
    }

    /// The jobs of each owner.
    pub fn groups(&self) -> impl Iterator<Item = &[Job]> {
        self.by_user
            .values()
            .flat_map(|listing| &listing.jobs)
            .flat_map(BTreeMap::values)
            .map(Vec::as_slice)
    }

    pub fn live(&self) -> impl Iterator<Item = &Job> {
        self.groups().flatten().filter(|job| !job.is_over())
    }

    pub fn error_for(&self, user: &str) -> Option<&String> {
        self.by_user.get(user)?.jobs.as_ref().err()
    }

    fn seen(&self, job: &Job) -> Option<&Seen> {
        self.by_user.get(&job.user)?.seen.get(&job.id)
    }

    pub fn seen_in_this_phase(&self, job: &Job) -> Epoch {
        self.seen(job).map_or(0, |seen| seen.since)
    }

    /// After an outage the job's end counts from our first look, since its shim could not report either.
    pub(super) fn row(&self, job: &Job) -> Row {
        let seen = self.seen_in_this_phase(job);
        let earliest = self.seen(job).and_then(|seen| seen.changed_after).unwrap_or(seen);
        // Slurm's clock may differ from ours, so its word counts only between our two looks.
        let ended = job.end.unwrap_or(seen).max(earliest).min(seen);
        match job.phase() {
            _ if job.is_completing() => Row::Completing { ended, seen },
            JobPhase::Running | JobPhase::Suspended | JobPhase::Other => Row::MayRun,
            JobPhase::Waiting | JobPhase::Over(_) => Row::Over { seen },
        }
    }
}

/// A job under another name for its user is neither gone nor safe to take as this user's.
fn own_jobs(list: &str, user: &str, installation: &str) -> Result<Vec<Job>, String> {
    let mut jobs = Job::parse_list(list);
    jobs.retain(|job| job.name.installation == installation);
    match jobs.iter().find(|job| job.user != user) {
        Some(job) => Err(format!(
            "squeue calls the user {user} {:?}: if it always does, use that name",
            job.user
        )),
        None => Ok(jobs),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fifty_users_share_one_budget_and_those_who_wait_get_most_of_it() {
        let periods: Periods = (0..50)
            .map(|user| (format!("u{user}"), if user < 3 { 0 } else { 7 }))
            .collect();
        let (mut queue, mut looks) = (Queue::default(), BTreeMap::<String, u32>::new());
        for now in 0..600 {
            let due = queue.due(&periods, "k8s", now);
            assert_eq!(due.len(), 1 + USERS_IN_A_ROUND);
            due.iter().for_each(|user| *looks.entry(user.clone()).or_default() += 1);
            queue = queue.next(due.into_iter().map(|user| (user, Ok(Vec::new()))), now);
        }
        assert!(looks.len() == 51 && looks["u0"] > 5 * looks["u49"], "{looks:?}");
    }

    #[test]
    fn a_job_ended_between_our_two_looks_whatever_slurms_clock_says() {
        let ended_at = |end: Epoch| {
            let list = |state: &str| {
                let row = format!("x\n7x|{state}|k8s|1|{end}|N/A|n|a.k8s-i.uid|None|");
                [("k8s".to_owned(), own_jobs(&row, "k8s", "i"))]
            };
            let queue = Queue::default()
                .next(list("RUNNING"), 1000)
                .next(list("COMPLETING"), 1007);
            queue.row(&queue.jobs_of("k8s", "uid").unwrap()[0])
        };
        assert_eq!(
            [700, 1003, 1300].map(ended_at),
            [1000, 1003, 1007].map(|ended| Row::Completing { ended, seen: 1007 })
        );
    }

    #[test]
    fn a_user_whom_squeue_cannot_name_has_not_lost_its_jobs() {
        let count = |shown: &str| {
            let list = format!(
                "x\n7x|RUNNING|{shown}|1|2|N/A|n|a.k8s-i.uid|None|\n8x|RUNNING|k8s|1|2|N/A|n|a.k8s-o.uid|None|"
            );
            own_jobs(&list, "k8s", "i").map(|jobs| jobs.len())
        };
        assert_eq!(count("k8s"), Ok(1));
        assert!(count("nobody").unwrap_err().contains("nobody"));
    }
}
