//! The faults of a random run, and what Slurm's administrator and other users do meanwhile.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::workload::Workload;
use super::{USERS, between, one_in};
use crate::slurm::{GPUS, Slurm, State, node_index, node_name};
use crate::{Cluster, Fault, Pod, up_to};

pub(super) struct Faults {
    cluster: Cluster,
    lasting: Mutex<JoinSet<()>>,
    caused: Mutex<Vec<(&'static str, Duration)>>,
}

impl Faults {
    pub(super) fn new(cluster: &Cluster) -> Self {
        Self {
            cluster: cluster.clone(),
            lasting: Mutex::default(),
            caused: Mutex::default(),
        }
    }

    /// Never returns. One run has a fault now and then, and another several at once.
    pub(super) async fn cause(&self, workload: &Workload) {
        let pause = between(30, 200);
        loop {
            sleep(up_to(pause)).await;
            // Faults that meet a job's end on its node are the hardest case, and chance seldom makes it.
            let (pod, faults) = (workload.any_live_pod(), fastrand::choice([0, 1, 1, 1, 2, 3]).unwrap());
            let mut steps =
                Vec::from_iter(std::iter::repeat_n(true, faults).chain((faults == 0 || !one_in(3)).then_some(false)));
            fastrand::shuffle(&mut steps);
            for is_fault in steps {
                match is_fault {
                    true => self.begin_fault(pod.as_ref()),
                    false => self.cause_event(pod.as_ref()),
                }
                sleep(between(1, 20) - Duration::from_secs(1)).await;
            }
        }
    }

    /// The pod's, or else any.
    fn node(&self, pod: Option<&Pod>) -> usize {
        let bound = pod.map(Pod::node).filter(|node| !node.is_empty());
        bound.map_or_else(|| fastrand::usize(..self.cluster.site.nodes), |node| node_index(&node))
    }

    /// Returns when all are over.
    pub(super) async fn finish(self) -> Vec<(&'static str, Duration)> {
        self.lasting.into_inner().join_all().await;
        self.caused.into_inner()
    }

    fn begin_fault(&self, pod: Option<&Pod>) {
        use Fault::*;
        let (nodes, node) = (self.cluster.site.nodes, self.node(pod));
        let kinds = [
            Webhook,
            ApiServer,
            RefusedWrites,
            SlowApiServer,
            LoginHost,
            Controller,
            SlowSlurm,
            SlowSqueue,
            RateLimit,
            SubmitLimit,
            LateSubmissions,
            BlockedSteps,
            Kubelet(node),
            KubeletCutOff(node),
            Runtime(node),
            NoNri(node),
            Agent(node),
            AgentRemoved(node),
            BlindAgent(node),
            AgentUnready(node),
            FullTmp(node),
            NodeDown(node),
            CleanedTmp(node),
            Shim(pod.map(|pod| pod.name.clone()).unwrap_or_default()),
            Withdrawal(fastrand::choice(USERS).unwrap()),
        ];
        let faults = match fastrand::choice(kinds).unwrap() {
            // The agent takes part in every stop on its node.
            _ if one_in(8) => vec![fastrand::choice([Agent(node), Agent(node), AgentRemoved(node)]).unwrap()],
            // The kubelet cannot tell that the agent still works.
            Runtime(_) if fastrand::bool() => vec![Runtime(node), AgentUnready(node)],
            // All of Kubernetes.
            ApiServer if fastrand::bool() => [Webhook, ApiServer]
                .into_iter()
                .chain((0..nodes).map(Kubelet))
                .collect(),
            fault => vec![fault],
        };
        let length = match faults[0] {
            // A keeper naps for 10 s at most.
            CleanedTmp(_) => between(1, 10),
            _ if one_in(80) => between(600, 7200),
            _ => between(1, 600),
        };
        faults.into_iter().for_each(|fault| self.suffer(fault, length));
    }

    fn suffer(&self, fault: Fault, length: Duration) {
        self.caused.lock().push(((&fault).into(), length));
        let cluster = self.cluster.clone();
        self.lasting
            .lock()
            .spawn(async move { cluster.suffer(fault, length).await });
    }

    fn cause_event(&self, pod: Option<&Pod>) {
        let (node, recorded) = (
            node_name(self.node(pod)),
            pod.and_then(|pod| pod.annotation("jobid").parse().ok()),
        );
        let mut slurm = self.cluster.slurm();
        if !slurm.controller_is_up {
            return;
        }
        let live = slurm.jobs_of_pods();
        let job = recorded
            .filter(|id| live.contains(id))
            .or_else(|| fastrand::choice(live));
        let job = job.map(|id| (id, slurm.job(id).state));
        let kind = match (fastrand::u32(..100), job) {
            (0..35, Some((id, _))) => {
                slurm.run(&format!("scancel {id}"));
                "Scancel"
            }
            (35..55, Some((id, State::Running))) => {
                // Gang scheduling suspends a job for every other time slice.
                let (kind, count) = if one_in(3) {
                    ("TimeSlices", fastrand::usize(2..=6))
                } else {
                    ("Suspension", 1)
                };
                let length = if count == 1 { between(1, 600) } else { between(3, 60) };
                self.lasting
                    .lock()
                    .spawn(suspend(self.cluster.clone(), id, length, count));
                kind
            }
            (55..60, Some((id, State::Pending | State::Running))) => {
                slurm.run(&format!("scontrol update JobId={id} JobName=mine"));
                "Rename"
            }
            (60..62, _) => {
                slurm.lose_state();
                "LostState"
            }
            (62..75, _) => {
                self.suffer(Fault::Webhook, Duration::from_millis(100));
                return;
            }
            _ => {
                slurm.sbatch(&format!(
                    "--partition=urgent --nodelist={node} --gres=gpu:{GPUS} --time=1"
                ));
                "Preemption"
            }
        };
        self.caused.lock().push((kind, Duration::ZERO));
    }
}

async fn suspend(cluster: Cluster, id: u32, length: Duration, count: usize) {
    for change in std::iter::repeat_n([Slurm::suspend, Slurm::resume], count).flatten() {
        while !cluster.slurm().controller_is_up {
            sleep(Duration::from_secs(1)).await;
        }
        change(&mut cluster.slurm(), id);
        sleep(length).await;
    }
}
