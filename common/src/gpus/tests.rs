use super::driver::Vendor;
use super::*;
use crate::units::Gres;

const IN_ORDER: [u32; 4] = [0, 1, 2, 3];
/// As on many boards with NVLink.
const PERMUTED: [u32; 4] = [2, 3, 0, 1];
const ALL_FILES: &str = "conf Name=gpu File=/dev/nvidia[0-3]";

/// A node whose GPUs have these minor numbers, by PCI address. The UUID of `/dev/nvidiaN` is `GPU-N`.
fn driver(minors: &[u32]) -> String {
    let lines = |(place, minor)| {
        let file = format!("driver /proc/driver/nvidia/gpus/0000:0{place}:00.0/information");
        format!("{file}:GPU UUID: \t GPU-{minor}\n{file}:Device Minor: \t {minor}\n")
    };
    minors.iter().enumerate().map(lines).collect()
}

fn closed(minors: &[u32]) -> String {
    minors
        .iter()
        .map(|minor| format!("closed /dev/nvidia{minor}\n"))
        .collect()
}

fn offered(gres: &str) -> Vec<Gres> {
    Gres::parse_printed(gres).map(|(gres, _)| gres).collect()
}

fn names(indexes: &[u32], gres: &str, lines: &[&str]) -> Result<String, Unidentified> {
    let names = Probe(&lines.join("\n")).identify(indexes, "node1", &offered(gres), Vendor::Nvidia);
    names.map(|names| names.join(","))
}

/// What the probe printed on a virtual machine with one H100.
#[test]
fn a_real_driver_and_its_nvidia_smi_each_name_the_gpu() {
    let uuid = "GPU-7295fde1-ebc7-1a1d-8465-8ca26b878c0b";
    let file = "driver /proc/driver/nvidia/gpus/0000:00:06.0/information";
    let job = "CUDA_VISIBLE_DEVICES=0\nconf Name=gpu File=/dev/nvidia0";
    let smi = format!("smi GPU 0: NVIDIA H100 80GB HBM3 (UUID: {uuid})");
    let driver = format!("{file}:GPU UUID: \t {uuid}\n{file}:Device Minor: \t 0\n{file}:GPU Excluded:\t No\n{file}");
    for lines in [[job, &smi, &driver], [job, "", &driver], [job, &smi, ""]] {
        assert_eq!(names(&[0], "gpu:1", &lines).unwrap(), uuid, "{lines:?}");
    }
}

#[test]
fn an_index_counts_the_files_that_gres_conf_lists() {
    let (conf, driver) = ("conf Name=gpu File=/dev/nvidia[2-3]", driver(&IN_ORDER));
    assert_eq!(names(&[0], "gpu:2", &[conf, &driver]).unwrap(), "GPU-2");
    assert_eq!(names(&[0], "gpu:2", &[conf, &driver, &closed(&[3])]).unwrap(), "GPU-2");
    assert_eq!(
        names(&[0], "gpu:4", &[conf, &driver]).unwrap(),
        "GPU-2",
        "our count of Slurm's GPUs is old"
    );
    let smi = "smi GPU 0: A (UUID: GPU-0)\nsmi GPU 1: A (UUID: GPU-1)\nsmi GPU 2: A (UUID: GPU-2)";
    assert_eq!(
        names(&[0], "gpu:2", &[conf, &driver, &closed(&[3]), smi]).unwrap(),
        "GPU-2"
    );
}

#[test]
fn slurm_takes_the_types_in_its_own_order_and_only_this_nodes_lines() {
    let conf = "conf AutoDetect=nvml
conf NodeName=node[1-2] AutoDetect=off
conf NodeName=node3 Name=gpu Type=a100 File=/dev/nvidia0
conf name=gpu type=t4 file=/dev/nvidia1
conf NodeName=node1 Name=gpu Type=A100 File=\"/dev/nvidia[3,2]\"";
    let named = names(&[0, 2], "gpu:a100:2,gpu:t4:1", &[conf, &driver(&IN_ORDER)]);
    assert_eq!(named.unwrap(), "GPU-3,GPU-1");
}

/// The GPU at index 0 of node1, which has two, by these files.
fn first_of_two(files: &[(&str, &str)]) -> Result<String, Unidentified> {
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::write(dir.path().join(name), text).unwrap();
    }
    let script = [
        include_str!("../slurm/scripts/gres.sh"),
        "print_gres_conf | sed 's/^/conf /'",
    ]
    .concat();
    let mut sh = std::process::Command::new("sh");
    let printed = sh
        .args(["-c", &script])
        .env("SLURM_CONF", dir.path().join("slurm.conf"))
        .output();
    let conf = String::from_utf8(printed.unwrap().stdout).unwrap();
    names(&[0], "gpu:2", &[&conf, &driver(&IN_ORDER)])
}

#[test]
fn gres_conf_is_read_as_slurm_reads_it() {
    let two = "NodeName=node2 \\\n Name=gpu File=/dev/nvidia[0-3]\nNodeName=node1 \\\n Name=gpu File=/dev/nvidia[2-3]";
    for conf in [
        two,
        &two.replace('\n', "\r\n"),
        &two.replace('\\', "\\ \t# and\\"),
        &two.replace('=', " = "),
        &format!("{two} \\"),
        "# Name=gpu \\\nName=gpu File=/dev/nvidia2 # File=/dev/nvidia0\n\nName=gpu File=/dev/nvi\\\ndia3\n",
        "include more.conf # ours\r\n",
    ] {
        assert_eq!(
            first_of_two(&[("gres.conf", conf), ("more.conf", two)]).unwrap(),
            "GPU-2",
            "{conf}"
        );
    }
}

#[test]
fn a_gres_conf_that_is_known_only_in_part_names_no_gpu() {
    for conf in [
        "Include unreadable.conf\nName=gpu File=/dev/nvidia[2-3]",
        "Include gres.conf\nName=gpu File=/dev/nvidia3",
    ] {
        assert_eq!(
            first_of_two(&[("gres.conf", conf)]),
            Err(Unidentified::Ambiguous),
            "{conf}"
        );
    }
}

#[test]
fn minor_numbers_need_not_follow_the_addresses() {
    let driver = driver(&PERMUTED);
    let first = |conf| names(&[0], "gpu:4", &[conf, &driver]);
    assert_eq!(first(ALL_FILES).unwrap(), "GPU-0");
    assert_eq!(first("conf AutoDetect=nvidia").unwrap(), "GPU-0");
    assert_eq!(first("conf AutoDetect=nvml").unwrap(), "GPU-2");
    assert_eq!(first(""), Err(Unidentified::Ambiguous));
    assert_eq!(first(&closed(&[0, 1, 3])).unwrap(), "GPU-2");
}

#[test]
fn a_gpu_whose_uuid_is_not_shown_goes_by_the_runtimes_index() {
    let unused = driver(&PERMUTED).replace("GPU-", "GPU-????");
    assert_eq!(names(&[0, 3], "gpu:4", &[ALL_FILES, &unused]).unwrap(), "2,1");
    let own = [ALL_FILES, &unused, &closed(&[1, 2, 3]), "smi GPU 0: A (UUID: GPU-0)"];
    assert_eq!(names(&[0], "gpu:4", &own).unwrap(), "GPU-0");
}

#[test]
fn without_gres_conf_an_index_serves_only_where_every_numbering_agrees() {
    assert_eq!(names(&[1, 3], "gpu:4", &[&driver(&IN_ORDER)]).unwrap(), "GPU-1,GPU-3");
    for conf in ["", "conf AutoDetect=nvml"] {
        assert_eq!(
            names(&[0], "gpu:2", &[conf, &driver(&IN_ORDER)]),
            Err(Unidentified::Ambiguous)
        );
    }
}

#[test]
fn nothing_is_guessed_from_a_node_that_shows_too_little_or_contradicts_itself() {
    assert_eq!(names(&[0], "gpu:4", &[ALL_FILES]), Err(Unidentified::NoDriver));
    // The granted GPU has fallen off the bus, and the one that is left is another job's.
    let left = [ALL_FILES, &driver(&[1]), "smi GPU 0: A (UUID: GPU-1)"];
    assert_eq!(names(&[0], "gpu:2", &left), Err(Unidentified::Ambiguous));
    let edited = [
        "conf Name=gpu File=/dev/nvidia[2-3]",
        &driver(&IN_ORDER),
        &closed(&[2, 3]),
    ];
    assert_eq!(names(&[0], "gpu:2", &edited), Err(Unidentified::Contradicted));
}

const MIXED: &str = "gpu:a100:3,gpu:nvidia_a100_1g.5gb:7";

fn first_is_sliced() -> String {
    driver(&IN_ORDER) + "driver /proc/driver/nvidia/capabilities/gpu0/mig/gi7\nconf AutoDetect=nvml"
}

#[test]
fn a_mix_of_whole_gpus_and_slices_is_named_one_by_one() {
    let (node, told) = (first_is_sliced(), "CUDA_VISIBLE_DEVICES=0,MIG-s");
    let smi = "smi GPU 0: A (UUID: GPU-0)\nsmi   MIG 1g.5gb Device 0: (UUID: MIG-s)\nsmi GPU 1: A (UUID: GPU-3)";
    for more in [String::new(), closed(&[1, 2]), closed(&[1, 2]) + smi] {
        assert_eq!(names(&[2, 3], MIXED, &[&node, told, &more]).unwrap(), "GPU-3,MIG-s");
    }
    assert_eq!(names(&[5], MIXED, &["CUDA_VISIBLE_DEVICES=MIG-s"]).unwrap(), "MIG-s");
}

#[test]
fn a_slice_that_slurm_does_not_name_is_not_taken_for_its_whole_gpu() {
    let conf = "conf Name=gpu MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap12,/dev/nvidia-caps/nvidia-cap13
conf Name=gpu File=/dev/nvidia1";
    let driver = driver(&[0, 1]);
    assert_eq!(names(&[0], "gpu:2", &[conf, &driver]), Err(Unidentified::Ambiguous));
    assert_eq!(
        names(&[0], "gpu:2", &[conf, &driver, &closed(&[1])]),
        Err(Unidentified::Ambiguous)
    );
    assert_eq!(names(&[1], "gpu:2", &[conf, &driver]).unwrap(), "GPU-1");
    let smi = "smi GPU 0: A (UUID: GPU-0)\nsmi   MIG 1g.5gb Device 0: (UUID: MIG-s)";
    assert_eq!(
        names(&[0], "gpu:2", &[conf, &driver, &closed(&[1]), smi]).unwrap(),
        "MIG-s"
    );
}

#[test]
fn an_owner_can_name_only_the_gpus_that_the_sites_gres_conf_has_at_the_indexes() {
    let accepted = |conf: &str, gres, node: &str, index| {
        let lines = node.lines().filter_map(|line| line.strip_prefix("driver "));
        let driver = driver::parse(lines, Vendor::Nvidia);
        let numbering = Numbering::read(conf, "node1", &offered(gres), Vendor::Nvidia);
        let claims = ["GPU-0", "GPU-1", "GPU-2", "GPU-3", "0", "1", "2", "3", "MIG-s", "all"].map(str::to_owned);
        let is_accepted = |name: &String| numbering.agrees_with([name].into_iter(), &[index], &driver);
        Vec::from_iter(claims.into_iter().filter(is_accepted)).join(",")
    };
    let (plain, permuted) = (driver(&IN_ORDER), driver(&PERMUTED));
    assert_eq!(
        accepted("Name=gpu File=/dev/nvidia[2-3]", "gpu:2", &plain, 0),
        "GPU-2,2"
    );
    assert_eq!(
        accepted("Name=gpu File=/dev/nvidia[0-3]", "gpu:4", &permuted, 0),
        "GPU-0,2"
    );
    assert_eq!(accepted("", "gpu:4", &plain, 1), "GPU-1,1");
    assert_eq!(accepted("", "gpu:4", &permuted, 1), "");
    assert_eq!(accepted("AutoDetect=nvml", MIXED, &first_is_sliced(), 0), "GPU-1,1");
    assert_eq!(accepted("AutoDetect=nvml", MIXED, &first_is_sliced(), 3), "MIG-s");
}
