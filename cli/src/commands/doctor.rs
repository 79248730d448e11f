//! `vramscope doctor`: what works on this machine, what does not, and the fix.

use anyhow::{Result, bail};
use serde::Serialize;
use vramscope_host::{
    monitor::{Monitor, Sample},
    package,
};
use vramscope_protocol::{process::Process, text::maybe_size};
use vramscope_render::{columns, device::DeviceText};
use vramscope_system::rundir;

use crate::output::{self, say};

#[derive(Serialize)]
struct Check {
    check: String,
    works: bool,
    detail: String,
}

fn check(name: impl Into<String>, outcome: std::result::Result<String, String>) -> Check {
    Check { check: name.into(), works: outcome.is_ok(), detail: outcome.unwrap_or_else(|fault| fault) }
}

pub fn doctor(json: bool) -> Result<()> {
    let directory = rundir::path();
    let mut checks = vec![
        check("Python package", package::folder().map_err(|error| error.to_string())),
        check(
            "Run directory",
            rundir::prepare(&directory).map(|()| directory.display().to_string()).map_err(|p| p.detail),
        ),
    ];
    let is_installed = checks.iter().all(|check| check.works);

    let mut monitor = Monitor::default();
    let (sample, hello) = (monitor.sample(super::ps::PROBE_TIMEOUT), monitor.hello());
    let without_gpu = |notice| format!("{notice} Recordings and `--device cpu` work without one.");
    checks.push(check(
        "Driver",
        hello.notice.map_or(Ok(hello.driver.unwrap_or_default()), |notice| Err(without_gpu(notice))),
    ));
    for device in &sample.state.devices {
        let mut ledgers =
            sample.state.processes.iter().flat_map(|process| &process.memory).filter(|l| l.uuid == device.uuid);
        let outcome = match ledgers.all(|ledger| ledger.total_bytes.is_some()) {
            true if device.is_split => Ok(device.title()),
            true => Ok(format!("{}, {}", device.title(), maybe_size(device.total_bytes))),
            false => Err(
                "NVML has no figure for some processes, as under WSL, on a Jetson or in a container. The rows that \
                 their probes measure are still shown. In a container, `--pid=host` may provide the missing figures."
                    .into(),
            ),
        };
        checks.push(check(format!("GPU {}", device.device), outcome));
    }
    checks.extend(sample.state.processes.iter().flat_map(|process| probe_checks(&sample, process)));

    if json {
        output::json(&serde_json::json!({ "checks": checks }));
    } else {
        let row = |check: Check| vec![if check.works { "ok" } else { "NO" }.into(), check.check, check.detail];
        columns(checks.into_iter().map(row), &[]).into_iter().for_each(say);
    }
    if !is_installed {
        bail!("No probe can start until the first two checks pass.");
    }
    Ok(())
}

fn probe_checks(sample: &Sample, process: &Process) -> Vec<Check> {
    let name = format!("PID {}", process.pid);
    let status = match sample.target(process).status() {
        Ok(status) => status,
        Err(problem) => return vec![check(name, Err(problem.detail))],
    };
    let trouble = status.failure.or(process.probe_trouble.clone());
    let probe = check(&name, trouble.map_or(Ok(format!("{} has probe {}", process.name, status.version)), Err));
    let off = |why| {
        Err(format!(
            "This library's counters cannot be read, so its memory appears as \"Outside allocators\". {why}. Upgrade \
             vramscope, or report this problem."
        ))
    };
    let adapters = status.adapters.into_iter().map(|one| {
        let outcome = one.failure.map(off).or(one.limitation.map(Err)).unwrap_or(Ok("The adapter is on".into()));
        check(format!("{name} {}", one.library), outcome)
    });
    let owners = status
        .owners_failure
        .map(|why| check(format!("{name} owners"), Err(format!("Owners cannot be identified. {why}"))));
    [probe].into_iter().chain(owners).chain(adapters).collect()
}
