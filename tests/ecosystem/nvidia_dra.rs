//! NVIDIA's DRA driver, and no other way to a GPU.

use crate::nvidia::*;

#[test]
fn the_main_job_works_by_a_template_with_the_agent_and_without() {
    let lab = Site::dra_driver().set_up();
    assert!(lab.offer_gpu_template());
    assert_main_job(&lab, &lister("with").claiming());
    lab.remove_agent();
    assert_main_job(&lab, &lister("without").claiming());
    assert_eq!(lab.create(&lister("cuda").unlabelled()).await_start(), "");
}

#[test]
fn a_plain_gpu_is_the_granted_file_where_minor_numbers_do_not_follow_the_addresses() {
    let lab = Site::dra_driver().with_minors([2, 3, 0, 1]).set_up();
    lab.share_only_node1();
    assert_main_job(&lab, &lister("plain").gpus(1));
}
