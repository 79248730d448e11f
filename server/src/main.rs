//! The `vramscope` binary: the command line, and the server behind the page and the API.

mod cli;
mod commands;
mod files;
mod history;
mod http;
mod hub;
mod huge_pages;
mod listen;
mod output;
mod recording;
mod resident;

use std::process::ExitCode;

fn main() -> ExitCode {
    let (command, json) = cli::parse();
    match commands::dispatch(command, json) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::failure(&error, json);
            ExitCode::FAILURE
        }
    }
}
