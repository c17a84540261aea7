//! The checks can fail. Each safeguard has a case that keeps every promise with it, and breaks its promise without it.

use serde_json::json;
use slurm_injector_sim::*;
use strum::IntoEnumIterator;

use crate::{begin, pause};

const PLAIN: &str = "node1";
const WITH_AGENT: &str = "node2";

#[test]
fn the_checker_notices_each_safeguard_that_is_switched_off() {
    let judge = |safeguard: Safeguard, off| {
        let run = async {
            let site = Site {
                nodes: 2,
                agents: vec![1],
                flags: vec!["--start-timeout=10m"],
                off,
                ..Site::default()
            };
            let cluster = Cluster::start_at(site).await;
            needs(safeguard, &cluster).await;
            pause(500).await;
            cluster.slurm().timeline.check().violations
        };
        runtime::run(1, run).unwrap()
    };
    let wrong = Safeguard::iter().filter_map(|safeguard| {
        let (with, without) = (judge(safeguard, None), judge(safeguard, Some(safeguard)));
        let is_noticed = without.iter().any(|it| it.promise == Some(safeguard.promise()));
        (!with.is_empty() || !is_noticed).then(|| format!("{safeguard:?}: with it {with:?}, without it {without:?}"))
    });
    assert_eq!(Vec::from_iter(wrong), [""; 0]);
}

/// A pod that holds all GPUs of a node, and takes all the time that it gets to stop.
fn stubborn(node: &str) -> PodSpec {
    pod("pod").gpus(4).on(node).ignores_sigterm().runs_for(450)
}

async fn running(cluster: &Cluster, spec: PodSpec) -> u32 {
    let pod = cluster.create(spec).await;
    pod.await_start().await;
    pause(10).await;
    pod.job().await
}

/// Suspends the job for so long, with a fault from the tenth second on.
async fn suspend_during(cluster: &Cluster, spec: PodSpec, seconds: u64, fault: Option<(Fault, u64)>) {
    let job = running(cluster, spec).await;
    cluster.slurm().run(&format!("scontrol suspend {job}"));
    pause(10).await;
    fault
        .into_iter()
        .for_each(|(fault, seconds)| begin(cluster, fault, seconds));
    pause(seconds - 10).await;
    if cluster.slurm().job(job).state == slurm::State::Suspended {
        cluster.slurm().run(&format!("scontrol resume {job}"));
    }
}

async fn scancel_during(cluster: &Cluster, spec: PodSpec, fault: Option<Fault>) {
    let job = running(cluster, spec).await;
    fault.into_iter().for_each(|fault| begin(cluster, fault, 100));
    pause(2).await;
    cluster.slurm().run(&format!("scancel {job}"));
}

async fn needs(safeguard: Safeguard, cluster: &Cluster) {
    use Safeguard::*;
    let (short, shim) = (pod("pod").on(PLAIN).runs_for(30), Fault::Shim("pod".into()));
    let member = |name: &str| pod(name).in_gang("gang", 2).runs_for(30);
    let beside_agent = pod("pod").on(WITH_AGENT).runs_for(60);
    match safeguard {
        Gate | DeviceVariable => {
            cluster.slurm().sbatch("--nodelist=node1 --gres=gpu:4 --time=1");
            cluster.create(short).await;
        }
        CreationCheck => {
            let pod = cluster.create(pod("pod").on(WITH_AGENT).pulls_for(10)).await;
            let job = pod.job().await;
            pause(6).await;
            cluster.slurm().run(&format!("scancel {job}"));
        }
        SearchByName => {
            begin(cluster, Fault::SlowSqueue, 60);
            cluster.create(short).await;
            until(10, "it has a job", || !cluster.slurm().jobs_of_pods().is_empty()).await;
            begin(cluster, Fault::Webhook, 100);
            pause(2).await;
            cluster.slurm().run("scancel 1");
            begin(cluster, Fault::LoginHost, 40);
        }
        Singleton => {
            begin(cluster, Fault::LateSubmissions, 300);
            for number in 0..20 {
                cluster
                    .create(pod(&format!("pod-{number}")).gpus(0).runs_for(100))
                    .await;
                pause(10).await;
            }
        }
        Release => {
            running(cluster, short).await;
            begin(cluster, Fault::Webhook, 100);
        }
        Reaper => {
            cluster.create(member("a")).await;
            running(cluster, member("b")).await;
        }
        Lease => {
            running(cluster, short).await;
            [Fault::Webhook, shim]
                .into_iter()
                .for_each(|fault| begin(cluster, fault, 450));
        }
        StartTimeout => {
            cluster.create(short.without_image()).await.give_up();
            pause(300).await;
        }
        StopOnSuspend => {
            let job = running(cluster, stubborn(PLAIN)).await;
            cluster.slurm().run(&format!("scontrol suspend {job}"));
        }
        Freeze => suspend_during(cluster, beside_agent, 20, None).await,
        ThawOnStart => suspend_during(cluster, beside_agent, 20, Some((Fault::Agent(1), 20))).await,
        ThawOnExit => suspend_during(cluster, beside_agent, 40, Some((Fault::AgentRemoved(1), 20))).await,
        FrozenNews => suspend_during(cluster, beside_agent, 10, Some((Fault::Agent(1), 400))).await,
        ProbeLimit => suspend_during(cluster, beside_agent.probed_every(20), 60, None).await,
        ThawOnSigterm => {
            let pod = cluster.create(stubborn(WITH_AGENT)).await;
            pod.await_start().await;
            let job = pod.job().await;
            cluster.slurm().run(&format!("scontrol suspend {job}"));
            pause(10).await;
            pod.delete();
        }
        AgentReport => {
            begin(cluster, Fault::AgentUnready(1), 400);
            pause(20).await;
            let job = running(cluster, stubborn(WITH_AGENT).runs_for(200)).await;
            pause(100).await;
            cluster.slurm().run(&format!("scontrol suspend {job}"));
            pause(60).await;
            cluster.slurm().run(&format!("scancel {job}"));
        }
        StoppingNews => scancel_during(cluster, stubborn(WITH_AGENT), None).await,
        SpareFile => scancel_during(cluster, stubborn(WITH_AGENT), Some(Fault::FullTmp(1))).await,
        SuccessCheck => scancel_during(cluster, pod("pod").on(WITH_AGENT).exits_cleanly(), Some(Fault::Webhook)).await,
        Linger => scancel_during(cluster, stubborn(PLAIN), None).await,
        Tether | Eviction => scancel_during(cluster, stubborn(PLAIN), Some(Fault::Webhook)).await,
        QueueWatch => scancel_during(cluster, stubborn(PLAIN), Some(shim)).await,
        GraceCap => {
            let patient = stubborn(PLAIN).spec(&json!({ "terminationGracePeriodSeconds": 90 }));
            scancel_during(cluster, patient, None).await;
        }
        Clock => {
            running(cluster, stubborn(PLAIN).key("time", "2")).await;
            begin(cluster, Fault::LoginHost, 300);
        }
        AgentKill => scancel_during(cluster, stubborn(WITH_AGENT), Some(Fault::Kubelet(1))).await,
        SuccessorCheck => {
            running(cluster, stubborn(WITH_AGENT)).await;
            cluster.slurm().sbatch("--nodelist=node2 --gres=gpu:4");
            begin(cluster, Fault::NodeDown(1), 1);
        }
        ExitStatus => {
            running(cluster, stubborn(PLAIN)).await;
            begin(cluster, Fault::Controller, 60);
        }
        ProcessCheck => {
            running(cluster, stubborn(PLAIN)).await;
            begin(cluster, Fault::LoginHost, 400);
        }
        ForcedCommand | CancelRight => {
            cluster.create(member("a")).await;
            running(cluster, member("b").misuses_its_token()).await;
        }
    }
}
