//! Starts waiting jobs in order of priority wherever they fit, with no reservation for the first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use common::units::hostlist;

use super::{GPUS, Job, Slurm, State, node_index};
use crate::Safeguard;
use crate::timeline::Ender;

impl Slurm {
    pub(super) fn schedule(&mut self) {
        let mut first_of_name = BTreeMap::new();
        let (mut waiting, has_singletons) = (Vec::new(), !self.lacks(Safeguard::Singleton));
        for (id, job) in self.jobs.iter_mut().filter(|(_, job)| job.is_live()) {
            let first = *first_of_name.entry(job.option("job-name").to_owned()).or_insert(*id);
            match job.state {
                State::Pending if first != *id && job.option("dependency") == "singleton" && has_singletons => {
                    job.reason = "Dependency"
                }
                State::Pending if !job.is_held => waiting.push((Reverse(job.priority), *id)),
                _ => {}
            }
        }
        waiting.sort();
        let (mut reason, mut closed) = ("Resources", self.down.clone());
        let is_full = self.holders.iter().flatten().all(Option::is_some);
        for (_, id) in waiting {
            // A long queue would otherwise search every node for each job.
            let job = Some(&self.jobs[&id]).filter(|job| !is_full || job.gpus() == 0);
            match job.and_then(|job| self.find_nodes(job, &closed)) {
                Some(allocation) => self.start(id, allocation),
                None => {
                    self.jobs.get_mut(&id).unwrap().reason = std::mem::replace(&mut reason, "Priority");
                    closed.extend(self.preempt_for(id));
                }
            }
        }
    }

    fn find_nodes(&self, job: &Job, closed: &BTreeSet<usize>) -> Option<BTreeMap<usize, Vec<u32>>> {
        let named = |option| {
            Vec::from_iter(
                hostlist::expand(job.option(option))
                    .unwrap()
                    .iter()
                    .map(|name| node_index(name)),
            )
        };
        let (required, excluded, gpus) = (named("nodelist"), named("exclude"), job.gpus());
        let needed = job.option("nodes").parse().unwrap_or(1);
        let mut nodes = if required.is_empty() {
            (0..self.holders.len()).collect()
        } else {
            required
        };
        // Slurm picks the best fit.
        nodes.sort_by_key(|node| self.holders[*node].iter().filter(|it| it.is_none()).count());
        let fitting = nodes
            .into_iter()
            .filter(|node| !excluded.contains(node) && !closed.contains(node))
            .filter_map(|node| {
                let free: Vec<_> = (0..GPUS)
                    .filter(|gpu| self.holders[node][*gpu as usize].is_none())
                    .take(gpus)
                    .collect();
                (free.len() == gpus).then_some((node, free))
            });
        Some(fitting.take(needed).collect::<BTreeMap<_, _>>()).filter(|found| found.len() == needed)
    }

    /// A job of the partition `urgent` preempts all others that hold GPUs of the node that it names. Returns that node.
    fn preempt_for(&mut self, id: u32) -> Option<usize> {
        let job = Some(&self.jobs[&id]).filter(|job| job.option("partition") == "urgent")?;
        let node = node_index(job.option("nodelist"));
        for id in self.holders[node].into_iter().flatten() {
            let victim = self.jobs.get_mut(&id).unwrap();
            if victim.option("partition") == "urgent" || victim.ending.is_some() || victim.preempted_at.is_some() {
                continue;
            }
            tracing::info!("Job {id} is preempted, with {} s of GraceTime", self.grace_time);
            victim.preempted_at = Some(common::now());
            self.timeline.edit_job(id, |life, now| life.preempted = now);
            if self.grace_time == 0 {
                self.end(id, State::Preempted, Ender::Slurm(State::Preempted));
            }
        }
        Some(node)
    }

    fn start(&mut self, id: u32, allocation: BTreeMap<usize, Vec<u32>>) {
        let job = self.jobs.get_mut(&id).unwrap();
        let on_node = |(node, gpus): (&usize, &Vec<u32>)| Vec::from_iter(gpus.iter().map(|gpu| (*node, *gpu)));
        let gpus: Vec<_> = allocation.iter().flat_map(on_node).collect();
        gpus.iter()
            .for_each(|(node, gpu)| self.holders[*node][*gpu as usize] = Some(id));
        tracing::info!("Job {id} starts with {allocation:?}: {}", job.script);
        (job.state, job.reason, job.start, job.allocation) = (State::Running, "None", Some(common::now()), allocation);
        let seconds = job.limit().map(|limit| (limit - common::now()) as f64);
        self.timeline.edit_job(id, |life, now| {
            (life.gpus, life.held.start) = (gpus, now);
            life.time_limit = seconds.map_or(life.time_limit, |seconds| now + seconds);
        });
    }
}
