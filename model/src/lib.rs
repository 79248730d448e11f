//! Wire types and pure analysis, shared by the probe, the server and the page.
//!
//! Nothing here does I/O, so all of it also runs in wasm. Serialized names are public interface: add, never rename.

pub mod action;
pub mod cell;
pub mod cleanup;
pub mod event;
pub mod finding;
pub mod heap;
pub mod holder;
pub mod host;
pub mod host_state;
pub mod ledger;
pub mod lines;
pub mod map;
pub mod oom;
pub mod past;
pub mod plan;
pub mod print;
pub mod problem;
pub mod record;
pub mod repack;
pub mod report;
pub mod snapshot;
pub mod text;
pub mod timeline;
pub mod trend;
pub mod wire;

/// One mebibyte.
pub const MIB: u64 = 1 << 20;

/// Seconds since the Unix epoch.
pub type Time = f64;
