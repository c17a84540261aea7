//! What a site's filters, partitions and scripts make of a job, whether a shim submits it or the leader.

mod edits;
mod filters;
mod partitions;
mod prologs;
mod requeues;

use slurm_injector_tests::*;

use crate::support::*;

const DAEMONS: [&str; 3] = ["slurmctld", "node1-slurmd", "node2-slurmd"];

/// Adds lines to `slurm.conf` until the test ends. New replicas have read them.
fn configure_slurm(lab: &Lab, lines: &str) {
    let reload = || {
        restart(&DAEMONS);
        webhook::replace();
    };
    restore_afterwards(lab, "/etc/slurm/slurm.conf", reload);
    with_input("head", "cat >>/etc/slurm/slurm.conf", &format!("{lines}\n")).unwrap();
    reload();
}

/// Writes a script until the test ends.
fn install(lab: &Lab, path: &'static str, text: &str) {
    lab.afterwards(move || _ = run(&format!("rm -f {path}")));
    with_input("head", &format!("install /dev/stdin {path}"), text).unwrap();
}

/// One pod whose shim submits its job, and one whose job the leader submits.
fn both_ways(lab: &Lab, spec: impl Fn(&str) -> PodSpec) -> [Pod; 2] {
    [spec("by-shim").on("node1"), spec("by-leader").by_slurm()].map(|spec| lab.create(&spec))
}

fn why(lab: &Lab, pod: &Pod) -> String {
    run(&format!("kubectl slurm -n {} why {}", lab.namespace, pod.name))
}
