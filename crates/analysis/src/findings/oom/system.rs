//! The system on which an error happened decides which commands its reader can run.

use vramscope_protocol::advice::{Tip, View};

use super::text::Text;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum System {
    /// With an NVIDIA GPU. vramscope runs only here.
    #[default]
    Linux,
    Amd,
    Windows,
}

/// A path such as `c:\users` or `core\alloc.cpp`. JSON's `\u001b` is none.
fn has_windows_path(text: Text) -> bool {
    let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let is_escape =
        |rest: &str| rest.starts_with('u') && rest.bytes().skip(1).take(4).all(|byte| byte.is_ascii_hexdigit());
    text.0.match_indices('\\').any(|(at, _)| {
        let (before, rest) = (&text.0[..at], &text.0[at + 1..]);
        let is_drive = before.strip_suffix(':').is_some_and(|it| it.ends_with(|letter| ('c'..='h').contains(&letter)));
        let is_source =
            [".py", ".cpp", ".cc", ".cu"].iter().any(|end| rest.trim_start_matches(is_name).starts_with(end));
        rest.starts_with(is_name) && !is_escape(rest) && (is_drive || is_source)
    })
}

impl System {
    pub fn of(text: Text) -> Self {
        if text.has(&["hipoutofmemory", "hiperror:outofmemory", "hiperroroutofmemory"]) {
            Self::Amd
        } else if text.has(&["[winerror", "\\site-packages", "defaultcpuallocator:notenoughmemory"])
            || has_windows_path(text)
        {
            Self::Windows
        } else {
            Self::Linux
        }
    }

    pub fn list_processes(self, text: &str) -> Tip {
        match self {
            Self::Linux => Tip::show(View::Processes, text),
            Self::Amd => Tip::code("amd-smi process", format!("or `rocm-smi --showpids` {text}")),
            Self::Windows => Tip::say(format!("Task Manager's Details tab {text}")),
        }
    }

    pub fn show_ram(self) -> Tip {
        match self {
            Self::Windows => Tip::say("Task Manager's Performance tab shows the free RAM."),
            _ => Tip::code("free -h", "shows the free RAM, but not a job's or a container's own limit."),
        }
    }

    /// Advice to run the program under vramscope, where that is possible.
    pub fn next_run(self, text: &str) -> Option<Tip> {
        (self == Self::Linux).then(|| Tip::say(text))
    }

    /// The vendor's word in the names of environment variables.
    pub fn platform(self) -> &'static str {
        if self == Self::Amd { "HIP" } else { "CUDA" }
    }

    /// PyTorch's setting against fragmentation. Windows has no expandable segments.
    pub fn against_fragmentation(self) -> Tip {
        let (value, effect) = match self {
            Self::Windows => ("max_split_size_mb:128", "reduces"),
            _ => ("expandable_segments:True", "prevents"),
        };
        let text = format!(
            "{effect} fragmentation, if it is set before the program starts. If you already set this variable or \
             `PYTORCH_ALLOC_CONF`, add `,{value}` to that value instead."
        );
        Tip::set(&format!("PYTORCH_{}_ALLOC_CONF", self.platform()), value, text)
    }
}
