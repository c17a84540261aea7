//! A prepared claim is a CDI file. There is no other state, so a restart forgets nothing.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::DRIVER;
use crate::messages::{Claim, Device};

const CDI_DIR: &str = "/run/cdi";
const CDI_KIND: &str = "k8s.gpu.nvidia.com/claim";
const FILE_PREFIX: &str = "k8s.gpu.nvidia.com-claim_";

fn file(uid: &str) -> PathBuf {
    Path::new(CDI_DIR).join(format!("{FILE_PREFIX}{uid}.json"))
}

/// The kubelet names the claim, and only the API server has its devices.
fn allocation(claim: &Claim) -> Result<Vec<Value>> {
    let Claim { namespace, name, uid } = claim;
    let path = format!("/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims/{name}");
    let arguments = ["get", "--request-timeout=10s", "--raw", &path];
    let output = Command::new("kubectl").args(arguments).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let found: Value = serde_json::from_slice(&output.stdout)?;
    ensure!(found["metadata"]["uid"] == *uid, "the claim {name} has been replaced");
    let results = found["status"]["allocation"]["devices"]["results"].as_array();
    let results = results.with_context(|| format!("the claim {name} is not allocated"))?;
    Ok(results.iter().filter(|it| it["driver"] == DRIVER).cloned().collect())
}

fn ensure_free(device: &str, asker: &str) -> Result<()> {
    for entry in fs::read_dir(CDI_DIR)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if let Some(uid) = name.strip_prefix(FILE_PREFIX).and_then(|it| it.strip_suffix(".json"))
            && uid != asker
            && fs::read_to_string(file(uid))?.contains(&format!("\"{uid}-{device}\""))
        {
            bail!("{device} is prepared for another claim, {uid}");
        }
    }
    Ok(())
}

pub(crate) fn prepare(claim: &Claim) -> Result<Vec<Device>> {
    let (mut devices, mut entries) = (Vec::new(), Vec::new());
    for result in allocation(claim)? {
        let [request, pool, name] = ["request", "pool", "device"].map(|key| result[key].as_str().unwrap_or_default());
        let minor = name.strip_prefix("gpu-").unwrap_or(name);
        let host_path = format!("/run/gpu/nvidia{minor}");
        ensure!(Path::new(&host_path).exists(), "this node has no device {name}");
        let mut cdi_name = format!("{}-{name}", claim.uid);
        // An administrator's claim neither holds a device nor minds who does.
        if result["adminAccess"] == true {
            cdi_name += "-admin";
        } else {
            ensure_free(name, &claim.uid)?;
        }
        let node = json!({ "path": format!("/dev/nvidia{minor}"), "hostPath": host_path });
        entries.push(json!({ "name": cdi_name, "containerEdits": { "deviceNodes": [node] } }));
        devices.push(Device {
            requests: vec![request.to_owned()],
            pool: pool.to_owned(),
            name: name.to_owned(),
            cdi_ids: vec![format!("{CDI_KIND}={cdi_name}")],
        });
    }
    // As with the real driver, so that NVIDIA's runtime does not add the GPUs that the image names.
    let edits = json!({ "env": ["NVIDIA_VISIBLE_DEVICES=void"] });
    let spec = json!({ "cdiVersion": "0.5.0", "kind": CDI_KIND, "devices": entries, "containerEdits": edits });
    // The runtime watches the directory, and must not read half a file.
    let draft = file(&claim.uid).with_extension("draft");
    fs::write(&draft, spec.to_string())?;
    fs::rename(draft, file(&claim.uid))?;
    Ok(devices)
}

pub(crate) fn unprepare(claim: &Claim) -> Result<()> {
    match fs::remove_file(file(&claim.uid)) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}
