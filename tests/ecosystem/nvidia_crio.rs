//! CRI-O as the node's runtime.

use slurm_injector_tests::*;

use crate::nvidia::*;

fn under_crio(site: Site) -> Lab {
    let lab = site.under_crio().set_up();
    let runtime = &get(&format!("/api/v1/nodes/{NODE}"))["status"]["nodeInfo"]["containerRuntimeVersion"];
    assert!(runtime.as_str().unwrap().starts_with("cri-o://"), "{runtime}");
    lab
}

#[test]
fn under_nvidias_runtime_the_main_job_works_with_the_agent_and_without_and_the_agent_hides_gpus() {
    let lab = under_crio(Site::toolkit());
    assert_main_job(&lab, &lister("with").gpus(1));
    assert_eq!(lab.create(&lister("cuda").unlabelled()).await_start(), "");
    lab.remove_agent();
    assert_main_job(&lab, &lister("without").gpus(1));
}

#[test]
fn with_only_a_cdi_file_the_main_job_and_shards_work() {
    let lab = under_crio(Site::cdi_file().with_shards());
    assert_main_job(&lab, &lister("main").gpus(1));
    assert_sharing(&lab);
}

#[test]
fn with_only_the_dra_driver_the_main_job_works_by_a_template() {
    let lab = under_crio(Site::dra_driver());
    assert!(lab.offer_gpu_template());
    assert_main_job(&lab, &lister("main").claiming());
}
