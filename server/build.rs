//! The page is embedded, so the binary is stale when it changes.

fn main() {
    println!("cargo::rerun-if-changed=../web/dist");
}
