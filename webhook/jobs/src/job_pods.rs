//! The pods of one job, as each part of the plan sees them, and the plan that those parts add to.

use std::sync::Arc;

use common::api::Reason;
use common::k8s::Pod;

use crate::inputs::PlanInputs;
use crate::poll::PollRate;
use crate::status::StatusUpdate;
use crate::step::Step;
use crate::submit::gang;

#[derive(Debug, Default)]
pub struct JobPlan {
    pub steps: Vec<Step>,
    pub poll_rate: PollRate,
}

/// The pods of one job: a single pod, or a gang.
pub struct JobPods<'a> {
    pub inputs: &'a PlanInputs<'a>,
    pub members: &'a [&'a Arc<Pod>],
    pub plan: &'a mut JobPlan,
}

impl<'a> JobPods<'a> {
    pub fn active(&self) -> impl Iterator<Item = &'a Arc<Pod>> + Clone + use<'a> {
        self.members.iter().copied().filter(|pod| pod.is_active())
    }

    /// How many active members the gang lacks.
    pub fn missing(&self) -> usize {
        gang::missing(self.members)
    }

    pub fn has_started(&self) -> bool {
        self.members.iter().any(|pod| pod.annotations.granted)
    }

    pub fn poll_at(&mut self, poll_rate: PollRate) {
        self.plan.poll_rate = self.plan.poll_rate.max(poll_rate);
    }

    pub fn update(&mut self, pod: &Arc<Pod>, update: StatusUpdate) {
        self.plan.steps.extend(Step::update(pod, update));
    }

    pub fn set_reason(&mut self, why: Reason) {
        self.active()
            .for_each(|pod| self.update(pod, StatusUpdate::waiting(why.clone())));
    }
}
