//! Says why a process cannot be traced, and what can be done instead. Each text follows the words "PID n".

use std::{fs, io};

use procfs::process::{LimitValue, Process, Status};
use rustix::process::geteuid;
use vramscope_protocol::problem::{Problem, Result};

const SCRIPTS: &str = "run `vramscope install --scripts` in its environment and start it again";
/// The probe has two or three open at once, and the rest is room for the program.
const LEAST_FREE_DESCRIPTORS: u64 = 16;
const STRICT_SECCOMP: u32 = 1;

fn status(pid: u32) -> Option<Status> {
    Process::new(pid as i32).and_then(|process| process.status()).ok()
}

pub fn check_state(pid: u32) -> Result<()> {
    let Some(status) = status(pid) else { return Ok(()) };
    let text = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let has_shadow_stack = String::from_utf8_lossy(&text)
        .lines()
        .any(|line| line.starts_with("x86_Thread_features:") && line.contains("shstk"));
    let why = match status.state.chars().next() {
        _ if status.tracerpid != 0 => {
            format!(
                "is being traced by PID {}, and can have only one tracer. Detach that tracer first.",
                status.tracerpid
            )
        }
        Some('T' | 't') => format!("is stopped. Continue it with `kill -CONT {pid}`, and attach again."),
        _ if status.seccomp == Some(STRICT_SECCOMP) => "has a seccomp mode that forbids starting a thread.".into(),
        _ if has_shadow_stack => {
            format!("has a shadow stack, so an interrupted attach would kill the process. Instead, {SCRIPTS}.")
        }
        _ => return Ok(()),
    };
    Err(Problem::refused(why))
}

/// Loading opens files in the program's own table, where the program's next `open` must not find them in its way.
pub fn check_descriptors(pid: u32) -> Result<()> {
    let Ok(process) = Process::new(pid as i32) else { return Ok(()) };
    let Ok(LimitValue::Value(limit)) = process.limits().map(|limits| limits.max_open_files.soft_limit) else {
        return Ok(());
    };
    let open = process.fd_count().unwrap_or(0) as u64;
    if limit.saturating_sub(open) >= LEAST_FREE_DESCRIPTORS {
        return Ok(());
    }
    Err(Problem::refused(format!(
        "has {open} files open, and may have {limit}. Loading the probe could take its last file descriptor, so nothing \
         was loaded. Raise the limit with `prlimit --pid {pid} --nofile={}:`, and attach again.",
        open + 8 * LEAST_FREE_DESCRIPTORS
    )))
}

/// For an error from opening its memory, or from `ptrace`.
pub fn explain(pid: u32, error: &io::Error) -> Problem {
    if let Err(problem) = check_state(pid) {
        return problem;
    } else if error.kind() == io::ErrorKind::Interrupted {
        return Problem::refused("was stopped while attaching. Continue the process, and attach again.");
    } else if error.kind() != io::ErrorKind::PermissionDenied {
        return Problem::refused(format!(
            "could not be attached to ({error}), and continues as before. Instead, {SCRIPTS}."
        ));
    }
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").ok().and_then(|text| text.trim().parse().ok());
    let binary = std::env::current_exe().unwrap_or_default();
    let command = format!("sudo {} attach {pid}", vramscope_render::shell::quote_path(&binary));
    Problem::forbidden(forbidding_rule(scope.unwrap_or(0), geteuid().is_root(), &command))
}

fn forbidding_rule(yama_scope: u8, is_root: bool, with_sudo: &str) -> String {
    let setting = format!("kernel.yama.ptrace_scope is {yama_scope}");
    let (rule, way) = match (yama_scope, is_root) {
        (3.., _) => (format!("{setting}, which forbids all tracing"), "Start it with `vramscope run`".into()),
        (_, true) => (
            "root lacks CAP_SYS_PTRACE, as in a container, or a seccomp or security policy forbids tracing".into(),
            "Attach from the host, or start the container with `--cap-add SYS_PTRACE`".into(),
        ),
        (1, _) => (
            format!("{setting}, which lets only root and a process's ancestors trace it"),
            format!("Run `{with_sudo}`"),
        ),
        (2, _) => (format!("{setting}, which lets only root trace"), format!("Run `{with_sudo}`")),
        _ => (
            "the process is not dumpable or has privileges that you lack, or a seccomp or security policy forbids \
             tracing"
                .into(),
            format!("Run `{with_sudo}`"),
        ),
    };
    format!("may not be traced: {rule}. Nothing was touched. {way}, or {SCRIPTS}.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sudo_is_offered_only_where_it_would_help() {
        for (scope, is_root, rule, helps) in [
            (1, false, "ptrace_scope is 1", true),
            (2, false, "only root", true),
            (3, false, "all tracing", false),
            (1, true, "CAP_SYS_PTRACE", false),
        ] {
            let text = forbidding_rule(scope, is_root, "sudo /opt/bin/vramscope attach 7");
            assert!(text.contains(rule) && text.contains("install --scripts"), "{text}");
            assert_eq!(text.contains("`sudo /opt/bin/vramscope attach 7`"), helps);
        }
    }
}
