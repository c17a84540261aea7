//! The view: Flux from an image of its own, in a volume that the pod's containers share.

use serde_json::{Value, json};

use super::flux::{Flux, View};
use super::layout::Layout;

pub const DEFAULT_IMAGE: &str = "ghcr.io/converged-computing/flux-view-ubuntu:tag-noble";
pub const DEFAULT_NAME: &str = "flux-view";
pub const VOLUME: &str = "minicluster-flux";
/// The view's programs were built for this path.
const SOFTWARE: &str = "/opt/software";

/// Kubernetes' name for `flux.arch`.
pub fn architecture(arch: &str) -> Option<&'static str> {
    match arch.to_ascii_lowercase().as_str() {
        "arm" | "arm64" | "aarch64" => Some("arm64"),
        "amd" | "amd64" | "x86" | "x86_64" => Some("amd64"),
        _ => None,
    }
}

/// The published images for Arm have `arm-` for `tag-`, and none of them is of Ubuntu noble.
pub fn image(flux: &Flux, view: &View) -> String {
    let image = view.image.as_deref().unwrap_or(DEFAULT_IMAGE);
    match flux.arch.as_deref().and_then(architecture) {
        Some("arm64") if image == DEFAULT_IMAGE => image.replace(":tag-noble", ":arm-jammy"),
        Some("arm64") if image.contains("flux-view") => image.replace(":tag-", ":arm-"),
        _ => image.to_owned(),
    }
}

pub fn mounts(layout: &Layout<'_>) -> Vec<Value> {
    let whole = layout
        .flux_mount()
        .map(|path| json!({ "name": VOLUME, "mountPath": path }));
    let software = layout
        .view()
        .map(|_| json!({ "name": VOLUME, "mountPath": SOFTWARE, "subPath": "software" }));
    whole.into_iter().chain(software).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_architecture_picks_among_the_published_images_and_leaves_others_alone() {
        let picked = |arch: &str, given: Option<&str>| {
            let flux = Flux {
                arch: Some(arch.into()),
                ..Flux::default()
            };
            image(
                &flux,
                &View {
                    image: given.map(Into::into),
                    ..View::default()
                },
            )
        };
        assert_eq!(picked("amd64", None), DEFAULT_IMAGE);
        assert!(picked("arm", None).ends_with("flux-view-ubuntu:arm-jammy"));
        assert_eq!(
            picked("arm64", Some("mirror/flux-view-rocky:tag-9")),
            "mirror/flux-view-rocky:arm-9"
        );
        assert_eq!(picked("arm", Some("mine:tag-1")), "mine:tag-1");
    }
}
