//! What runs outside a watched process: finding processes and their probes, joining their figures with NVML's, passing
//! requests on, parking, killing and cleaning up. The probe links none of it.

pub mod attach;
pub mod cleanup;
mod discover;
pub mod kill;
mod language;
mod leftovers;
mod link;
pub mod live;
pub mod monitor;
mod owner_feed;
pub mod package;
pub mod park;
mod reports;
pub mod rescue;
pub mod runner;
pub mod script_hook;
mod services;
mod session;
pub mod target;
mod watched;
