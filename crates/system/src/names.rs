//! Names that people know, from /proc: the notebook, the script, the container, the rank and its launcher.

use std::{collections::HashMap, ffi::OsString, fs};

use rustix::process::geteuid;
use vramscope_protocol::{
    process::{JobPlace, Parent, Process, ProcessKind},
    process_id::ProcessId,
    text::clip,
};

use crate::secrets::without_secrets;

pub const MAX_NAME: usize = 120;
const MAX_COMMAND: usize = 400;

pub fn arguments(pid: u32) -> Vec<String> {
    let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let mut words: Vec<String> = String::from_utf8_lossy(&line).split_terminator('\0').map(Into::into).collect();
    // The kernel starts a program for another architecture as qemu, the program's file, and then its own arguments.
    if words.len() > 2 && base_name(&words[0]).starts_with("qemu-") && base_name(&words[1]) == base_name(&words[2]) {
        words.drain(..2);
    }
    words
}

pub fn is_kernel(arguments: &[String]) -> bool {
    let launchers = ["ipykernel", "ipykernel_launcher", "colab_kernel_launcher", "spyder_kernels.console"];
    python_target(arguments).is_some_and(|target| {
        launchers.contains(&target.trim_end_matches(".py"))
            || (target.eq_ignore_ascii_case("ipython") && arguments.iter().any(|word| word == "kernel"))
    })
}

pub fn describe(id: ProcessId) -> Process {
    let arguments = arguments(id.pid);
    let environment = procfs::process::Process::new(id.pid as i32).and_then(|process| process.environ());
    let environment: HashMap<OsString, OsString> = environment.unwrap_or_default();
    let variable = |name: &str| environment.get(&OsString::from(name)).map(|value| value.to_string_lossy());
    let uid = crate::owner(id.pid).unwrap_or(0);
    let cgroup = fs::read_to_string(format!("/proc/{}/cgroup", id.pid)).unwrap_or_default();
    let pod = variable("KUBERNETES_SERVICE_HOST").and(variable("HOSTNAME")).map(|name| format!("pod {name}"));
    let job = variable("SLURM_JOB_ID").map(|job| format!("Slurm job {job}"));

    let kernel_id = kernel_id(&arguments);
    let (kind, name) = if is_kernel(&arguments) {
        (
            ProcessKind::Notebook,
            variable("JPY_SESSION_NAME").map_or("IPython kernel".into(), |path| notebook_name(&path)),
        )
    } else {
        let notebook = kernel_id.as_ref().and(variable("JPY_SESSION_NAME")).map(|path| notebook_name(&path));
        let kind = if is_python(&arguments) { ProcessKind::Script } else { ProcessKind::Program };
        (kind, notebook.unwrap_or_else(|| plain_name(id.pid, &arguments)))
    };
    let parent_pid = crate::stat(id.pid).map_or(0, |stat| stat.ppid as u32);
    let JobPlace { rank, job: launched } = crate::jobs::place(|name| variable(name).map(Into::into), parent_pid);
    let parents_arguments = self::arguments(parent_pid);
    let is_spawned = arguments.iter().any(|argument| argument.starts_with("from multiprocessing."));
    let is_worker =
        rank.or(launched.as_ref().and_then(|job| job.size)).is_some() || is_spawned || parents_arguments == arguments;
    let parent = (is_worker && parent_pid > 1)
        .then(|| Parent { pid: parent_pid, name: plain_name(parent_pid, &parents_arguments) });
    let shown = without_secrets(&arguments);
    let words = shown.iter().enumerate().map(|(at, word)| if at == 0 { base_name(word) } else { word });
    Process {
        id,
        pid: id.pid,
        name: if is_spawned { "worker".into() } else { clip(&name, MAX_NAME) },
        kind,
        command: clip(&words.collect::<Vec<_>>().join(" "), MAX_COMMAND),
        user: crate::user_name(uid),
        container: pod.or(job).or_else(|| container(&cgroup)).map(|name| clip(&name, MAX_NAME)),
        // A forked worker has its kernel's command line.
        kernel_id: kernel_id.filter(|_| parents_arguments != arguments),
        rank,
        job: launched,
        parent,
        permitted: geteuid().is_root() || geteuid().as_raw() == uid,
        ..Process::default()
    }
}

/// The folder of the notebook that a kernel was started for.
pub fn notebook_folder(pid: u32) -> Option<String> {
    let environment = procfs::process::Process::new(pid as i32).ok()?.environ().ok()?;
    let path = environment.get(&OsString::from("JPY_SESSION_NAME"))?.to_string_lossy();
    Some(path.rsplit_once('/')?.0.into())
}

/// Jupyter names a kernel's connection file after its id, and gives that file to a kernel of any language.
fn kernel_id(arguments: &[String]) -> Option<String> {
    let id = |word: &String| Some(base_name(word).strip_prefix("kernel-")?.strip_suffix(".json")?.to_owned());
    arguments.iter().find_map(id).map(|id| clip(&id, MAX_NAME))
}

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Jupyter may name a session `NAME-jvsc-….ipynb` or end it in a UUID, neither of which its user has seen.
fn notebook_name(session: &str) -> String {
    let name = base_name(session);
    match name.split_once("-jvsc-") {
        Some((stem, _)) => format!("{stem}.ipynb"),
        None if uuid::Uuid::parse_str(name).is_ok() => "IPython kernel".into(),
        None => name.into(),
    }
}

fn is_python(arguments: &[String]) -> bool {
    arguments.first().is_some_and(|program| base_name(program).starts_with("python"))
}

/// The script or module that a Python command runs.
fn python_target(arguments: &[String]) -> Option<&str> {
    let mut words = arguments.iter().skip(1).filter(|_| is_python(arguments));
    while let Some(word) = words.next() {
        match word.strip_prefix('-') {
            Some("W" | "X") => _ = words.next(),
            Some(flags) if !flags.starts_with(['-', 'W', 'X']) && flags.ends_with('c') => return None,
            Some(flags) if flags.len() > 1 && flags.starts_with('m') => return Some(&flags[1..]),
            Some(_) => {}
            None => return Some(base_name(word)),
        }
    }
    None
}

fn plain_name(pid: u32, arguments: &[String]) -> String {
    // A program that sets its own title has its whole command in one argument.
    let arguments = &without_secrets(arguments);
    let program = python_target(arguments).or(arguments.first().map(|program| base_name(program)));
    let name = program.map(Into::into).or_else(|| crate::stat(pid).map(|stat| stat.comm));
    clip(&name.unwrap_or_else(|| format!("PID {pid}")), MAX_NAME)
}

/// From the cgroup, which unlike the environment can be read of any user's process.
fn container(cgroup: &str) -> Option<String> {
    let after = |mark: &str| cgroup.rsplit_once(mark).and_then(|(_, rest)| rest.split(['/', '\n', '-', '_']).next());
    let job = after("/job_").filter(|_| cgroup.contains("slurm")).map(|job| format!("Slurm job {job}"));
    let pod = after("-pod").or(after("/pod")).filter(|_| cgroup.contains("kubepods")).map(|id| format!("pod {id}"));
    let id = cgroup
        .split(['/', '-', '.', '\n', ':'])
        .find(|part| part.len() == 64 && part.bytes().all(|b| b.is_ascii_hexdigit()));
    job.or(pod).or(id.map(|id| format!("container {}", &id[..12])))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(command: &str) -> Vec<String> {
        command.split(' ').map(Into::into).collect()
    }

    #[test]
    fn a_python_command_goes_by_its_script() {
        for (command, name) in [
            ("/usr/bin/python3.12 -u -X dev jobs/train.py --lr 3", "train.py"),
            ("python -m torch.distributed.run x.py", "torch.distributed.run"),
            ("python -mvllm serve", "vllm"),
            ("python -uc print(1)", "python"),
            ("./solver input.py", "solver"),
        ] {
            assert_eq!(plain_name(0, &words(command)), name);
        }
    }

    #[test]
    fn kernels_and_containers_are_recognised() {
        assert!(is_kernel(&words("python -Xfrozen_modules=off -m ipykernel_launcher -f k.json")));
        assert!(!is_kernel(&words("python train.py --conv kernel")));
        assert_eq!(notebook_name("/home/a/fit-jvsc-1234.ipynb"), "fit.ipynb");
        let cgroup = format!("0::/system.slice/docker-{}.scope\n", "ab".repeat(32));
        assert_eq!(container(&cgroup).as_deref(), Some("container abababababab"));
        for (cgroup, name) in [
            ("0::/system.slice/slurmstepd.scope/job_4121/step_0/user/task_0\n", "Slurm job 4121"),
            ("0::/kubepods.slice/kubepods-burstable-pod1f2e3d4c_aa.slice/cri-containerd-ab.scope\n", "pod 1f2e3d4c"),
            ("4:memory:/kubepods/besteffort/pod1f2e3d4c-aa/ab\n", "pod 1f2e3d4c"),
        ] {
            assert_eq!(container(cgroup).as_deref(), Some(name));
        }
    }
}
