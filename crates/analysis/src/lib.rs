//! Pure judgement, with a folder for each subject. The probe, the host and the page all call the same functions.
//!
//! Nothing here does I/O or reads a clock, so all of it also runs in wasm, and its tests need no set-up.

#![forbid(unsafe_code)]

pub mod actions;
pub mod advice;
pub mod families;
pub mod findings;
pub mod heap;
pub mod idle;
pub mod ledger;
pub mod lookups;
pub mod names;
pub mod offers;
pub mod owners;
pub mod peaks;
pub mod plans;
pub mod ranks;
mod recorded_peak;
pub mod report;
pub mod snapshot;
pub mod stream;
