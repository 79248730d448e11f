//! The watcher's side: finds processes and their probes, joins what they say with NVML, and passes requests on.

mod discover;
mod kill;
mod leftovers;
mod link;
mod monitor;
mod names;
mod reports;
mod services;
mod session;
mod target;
mod watched;

pub use kill::kill;
pub use monitor::{Monitor, Sample};
pub(crate) use names::may_use_gpu;
pub use names::{arguments, describe, is_kernel, uses_cuda};
pub use reports::Reports;
pub(crate) use services::refuse_service;
pub use services::service_role;
pub use target::{Target, resolve};
pub use watched::cpu_seconds;
