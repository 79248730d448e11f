//! A release build embeds the page, so it is stale when that changes. A debug build reads the page from web/dist.

fn main() {
    let is_embedded = std::env::var_os("CARGO_CFG_DEBUG_ASSERTIONS").is_none();
    println!("cargo::rerun-if-changed={}", if is_embedded { "../web/dist" } else { "build.rs" });
}
