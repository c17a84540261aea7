//! Has the Flux test reported as ignored unless there is a Flux to run it with.

fn main() {
    println!("cargo::rerun-if-env-changed=FLUX_PREFIX");
    println!("cargo::rustc-check-cfg=cfg(has_flux)");
    if std::env::var_os("FLUX_PREFIX").is_some_and(|prefix| !prefix.is_empty()) {
        println!("cargo::rustc-cfg=has_flux");
    }
}
