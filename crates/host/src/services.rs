//! Recognises the processes that others on the host depend on. Parking or ending one takes those others down.

use std::fs;

use vramscope_protocol::problem::{Problem, Result};
use vramscope_system::names::{arguments, base_name};

/// The start of each program's name. The kernel keeps only its first 15 characters.
const SERVICES: [(&str, &[&str]); 3] = [
    ("part of NVIDIA's MPS, which other CUDA programs run through", &["nvidia-cuda-mps"]),
    ("a service of NVIDIA's driver", &["nvidia-persiste", "nv-fabricmanage", "nv-hostengine", "nvidia-imex"]),
    (DISPLAY, &["Xorg", "Xwayland", "Xvnc", "Xtigervnc", "gnome-shell", "kwin_", "gdm-", "sddm-", "cosmic-comp"]),
];
const DISPLAY: &str = "a display server, which the desktop session runs on";
/// Short names count only whole.
const COMPOSITORS: [&str; 16] = [
    "X",
    "Hyprland",
    "cinnamon",
    "gamescope",
    "gdm",
    "gdm3",
    "kwin",
    "labwc",
    "lightdm",
    "mutter",
    "niri",
    "plasmashell",
    "sddm",
    "sway",
    "wayfire",
    "weston",
];

fn role(program: &str) -> Option<&'static str> {
    let named = SERVICES.iter().find(|(_, starts)| starts.iter().any(|start| program.starts_with(start)));
    named.map(|(role, _)| *role).or(COMPOSITORS.contains(&program).then_some(DISPLAY))
}

/// What the process is to others, if it is such a service.
pub fn service_role(pid: u32) -> Option<&'static str> {
    let program = fs::read_link(format!("/proc/{pid}/exe")).map(|path| path.to_string_lossy().into_owned()).ok();
    // Another user's program cannot be read, but its command line can.
    program.into_iter().chain(arguments(pid).into_iter().take(1)).find_map(|path| role(base_name(&path)))
}

pub fn refuse_service(pid: u32) -> Result<()> {
    let refusal =
        |role| format!("PID {pid} is {role}. vramscope does not act on this process. Stop it through its own service.");
    service_role(pid).map_or(Ok(()), |role| Err(Problem::refused(refusal(role))))
}
