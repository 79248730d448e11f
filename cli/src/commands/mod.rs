//! One file for each command. None needs a server.

mod act;
mod attach;
mod cleanup;
mod doctor;
mod explain;
mod holders;
mod install;
mod log;
mod open;
mod owners;
mod peak;
mod ps;
mod record;
mod record_job;
mod report;
mod rescue;
mod run;
mod serve;

use std::{
    io::{IsTerminal, stdin},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use anyhow::{Result, bail};
use vramscope_analysis::advice::{ANY_SHELL, FrontEnd};
use vramscope_host::{monitor::Monitor, target::Target};
use vramscope_protocol::problem::Problem;
use vramscope_system::names;

use crate::{
    arguments::{Act, Command, Holders},
    output,
};

/// Advice is written for the process and the device that the command names.
pub fn front_end(command: &Command) -> FrontEnd {
    match command {
        Command::Holders(Holders { pid, chosen, .. }) | Command::Act(_, Act { pid, chosen, .. }, _) => {
            FrontEnd::Shell(Some(*pid), chosen.device.clone())
        }
        Command::Owners(options) => FrontEnd::Shell(Some(options.pid), options.device.clone()),
        _ => ANY_SHELL,
    }
}

pub fn dispatch(command: Command, json: bool, front_end: &FrontEnd) -> Result<()> {
    match command {
        Command::Serve(options) => serve::serve(options),
        Command::Open(options) => open::open(options),
        Command::Ps(chosen) => ps::ps(chosen.device, json),
        Command::Holders(options) => holders::holders(options, json, front_end),
        Command::Owners(options) => owners::owners(options, json, front_end),
        Command::Peak(options) => peak::peak(options, json),
        Command::Attach { pid, no_trace } => attach::attach(pid, !no_trace, json),
        Command::Run { stacks, record, peak, batch, quiet, rescue, command } => run::run(
            &command,
            run::Options { stacks, quiet, peak, batch, rescue: rescue.into(), record: record.as_deref() },
        ),
        Command::RecordJob { folder, process } => record_job::record_job(&folder, process),
        Command::Top(options) => crate::top::top(options),
        Command::Explain { file } => explain::explain(file.as_deref(), json),
        Command::Record(options) => record::record(options),
        Command::Cleanup(options) => cleanup::cleanup(options, json),
        Command::Rescue { pid, settings } => rescue::rescue(pid, settings.into(), json),
        Command::RescueHelper { request } => rescue::helper(&request),
        Command::Log(options) => log::log(options, json),
        Command::Checkpoint { job } => act::checkpoint(&job),
        Command::Report(options) => report::report(options, json),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut crate::arguments::grammar(), "vramscope", &mut script);
            String::from_utf8_lossy(&script).lines().for_each(output::say);
            Ok(())
        }
        Command::Install { scripts: false } => install::install(json),
        Command::Install { scripts: true } => install::install_for_scripts(json),
        Command::Uninstall => install::uninstall(json),
        Command::Doctor => doctor::doctor(json),
        Command::Act(action, options, holders) => act::act(action, options, holders, json, front_end),
    }
}

/// The living process with this PID, whether or not it has a probe or GPU memory.
fn find(pid: u32) -> Result<Target> {
    let missing = || {
        Problem::not_found(format!("There is no process with PID {pid}. `vramscope ps` lists the processes on a GPU."))
    };
    let id = vramscope_system::identify(pid).ok_or_else(missing)?;
    let sample = Monitor::also_for(pid).sample(Duration::ZERO);
    let listed = sample.state.processes.iter().find(|process| process.id == id);
    Ok(sample.target(&listed.cloned().unwrap_or_else(|| names::describe(id))))
}

/// Fails unless the user answers with yes.
fn confirm(command: &str) -> Result<()> {
    if !stdin().is_terminal() {
        bail!("`{command}` needs confirmation, but there is no terminal. Add --yes to confirm.");
    }
    if !ask("Go ahead?")? {
        bail!("Nothing was touched.");
    }
    Ok(())
}

fn ask(question: &str) -> Result<bool> {
    eprint!("{question} [y/N] ");
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

/// From now on SIGINT, SIGTERM and SIGHUP only make the returned function true.
fn catch_interrupts() -> Result<impl Fn() -> bool> {
    static INTERRUPTED: AtomicBool = AtomicBool::new(false);
    ctrlc::set_handler(|| INTERRUPTED.store(true, SeqCst))?;
    Ok(|| INTERRUPTED.load(SeqCst))
}
