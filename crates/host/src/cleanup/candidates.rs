//! Which processes a cleanup may touch.

use std::time::Duration;

use glob::Pattern;
use regex_lite::RegexBuilder;
use vramscope_analysis::idle::Activity;
use vramscope_gpu::{uses_cuda, uses_nccl};
use vramscope_protocol::{
    Time,
    cleanup::CleanupRequest,
    process::{Process, ProcessKind},
    process_id::ProcessId,
    text::duration,
};
use vramscope_system::{identify, names};

use crate::services::service_role;

/// What a server has seen of a process. With `true`, it must have looked since this call.
pub type ServerIdleness<'a> = &'a dyn Fn(ProcessId, bool) -> Activity;

const MAX_ANCESTORS: usize = 8;
/// Before a kill, the workers are watched for this long. One that takes more CPU than this meanwhile, or ends, is busy.
const FAMILY_WATCH: Duration = Duration::from_secs(2);
const BUSY_SECONDS: f64 = 0.06;

/// A pattern protects a process, so it is read in each way in which it may have been meant.
fn matches(pattern: &str, text: &str) -> bool {
    let (lower, text) = (pattern.trim().to_lowercase(), text.to_lowercase());
    text.contains(&lower)
        || Pattern::new(&format!("*{}*", lower.trim_matches('*'))).is_ok_and(|glob| glob.matches(&text))
        || RegexBuilder::new(pattern.trim()).case_insensitive(true).build().is_ok_and(|regex| regex.is_match(&text))
}

/// Whether the request is about it at all.
pub fn is_chosen(request: &CleanupRequest, process: &Process) -> bool {
    (request.pids.is_empty() || request.pids.contains(&process.pid))
        && (!request.notebooks || process.kind == ProcessKind::Notebook)
        && (request.users.is_empty() || request.users.iter().any(|user| user.trim() == process.user))
}

/// Its cache is emptied only once it is idle, as other processes' higher rungs are.
pub fn is_rank(process: &Process) -> bool {
    process.has_other_ranks() || uses_nccl(process)
}

/// Why no rung may touch it.
pub fn protection(request: &CleanupRequest, process: &Process) -> Option<String> {
    // The milder actions cannot work, and that must not lead to a stronger one.
    if let Some(why) = process.unusable_probe() {
        return Some(why.into());
    }
    // A worker's own command says little, so it is protected with whatever started it.
    let parent = |child: &Process| Some(names::describe(identify(child.parent.as_ref()?.pid)?));
    let line: Vec<_> = std::iter::successors(Some(process.clone()), parent).take(MAX_ANCESTORS).collect();
    let texts_of = |one: &Process| [one.name.clone(), names::arguments(one.pid).join(" "), one.command.clone()];
    let texts: Vec<_> =
        line.iter().flat_map(texts_of).chain([process.user.clone()]).chain(process.container.clone()).collect();
    let protects = |pattern: &&String| {
        line.iter().any(|one| pattern.trim() == one.pid.to_string()) || texts.iter().any(|text| matches(pattern, text))
    };
    let foreign =
        || (!process.permitted).then(|| format!("The process belongs to {}. Run this as root.", process.user));
    let excluded =
        request.exclude.iter().find(protects).map(|pattern| format!("The process is excluded by {pattern:?}."));
    service_role(process.pid).map(|role| format!("The process is {role}.")).or(excluded).or_else(foreign)
}

/// Those that use the CPU. A parent that waits for its workers looks idle itself.
pub fn busy_ones(family: &[ProcessId]) -> Vec<ProcessId> {
    let before: Vec<_> = family.iter().map(|member| vramscope_system::cpu_seconds(*member)).collect();
    family.first().inspect(|_| std::thread::sleep(FAMILY_WATCH));
    let is_busy = |(member, before): &(&ProcessId, Option<f64>)| {
        vramscope_system::cpu_seconds(**member).zip(*before).is_none_or(|(now, before)| now - before > BUSY_SECONDS)
    };
    family.iter().zip(before).filter(is_busy).map(|(member, _)| *member).collect()
}

pub struct IdleCheck<'a> {
    pub now: Time,
    pub server_idleness: ServerIdleness<'a>,
    pub must_be_fresh: bool,
}

impl IdleCheck<'_> {
    /// Since when it has been idle or, if that is not long enough, why it must be left alone.
    pub fn idleness(&self, least: f64, process: &Process) -> Result<Time, String> {
        if process.cell_running == Some(true) {
            return Err("The process is running a cell.".into());
        } else if !uses_cuda(process.pid) {
            return Err("The process is not a CUDA program.".into());
        }
        let by_probe = match process.attached {
            true => Activity::seen(process.idle_since),
            false => Activity::Unknown,
        };
        let unseen = "The process may be busy: no probe reports its activity, and no server is keeping history. \
                      Attach a probe, or run `vramscope serve`.";
        let since = match by_probe.and((self.server_idleness)(process.id, self.must_be_fresh)) {
            Activity::Unknown => return Err(unseen.into()),
            Activity::Busy => return Err("The process is not idle.".into()),
            Activity::IdleSince(since) => since,
        };
        match self.now - since {
            idle if idle >= least => Ok(since),
            idle => Err(format!(
                "The process has been idle for only {}, and {} is required.",
                duration(idle),
                duration(least)
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_may_be_text_a_glob_or_a_regular_expression() {
        for pattern in ["SERVE", " vllm ", "*.py", "vllm*8000", "triton|vllm", "^python .*serve", "[v1]"] {
            assert!(matches(pattern, "python vllm/serve.py [v1] --port 8000"), "{pattern}");
        }
        assert!(!matches("*.ipynb", "python train.py"));
    }
}
