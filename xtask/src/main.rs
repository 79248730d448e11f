//! `xtask WASM FOLDER` writes the page's module and its JavaScript bindings to FOLDER.
//!
//! This is wasm-bindgen's command line, which takes seven times as long to install as its library takes to build.

#![forbid(unsafe_code)]

use anyhow::{Result, bail};
use wasm_bindgen_cli_support::Bindgen;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [wasm, folder] = arguments.as_slice() else { bail!("usage: xtask WASM FOLDER") };
    Bindgen::new().input_path(wasm).out_name("vramscope").web(true)?.omit_default_module_path(false).generate(folder)
}
