//! The `vramscope` binary: the command line. It starts the server for `serve` and `open`, and needs none otherwise.

mod arguments;
mod commands;
mod input;
mod job_files;
mod listen;
mod output;
mod top;

use std::process::ExitCode;

fn main() -> ExitCode {
    let (command, json) = arguments::parse();
    let front_end = commands::front_end(&command);
    match commands::dispatch(command, json, &front_end) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::failure(&error, json, &front_end);
            ExitCode::FAILURE
        }
    }
}
