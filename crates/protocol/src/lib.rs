//! What crosses a socket or is stored: requests, records, the API's types, and their versions.
//!
//! Serialized names are public interface: add to them, and never rename one. Nothing here judges, or does I/O.

#![forbid(unsafe_code)]

pub mod action;
pub mod action_kind;
pub mod advice;
pub mod cleanup;
pub mod device;
pub mod event;
pub mod finding;
pub mod holder;
pub mod holder_id;
pub mod ledger;
mod lenient;
pub mod lines;
pub mod loading;
pub mod map;
pub mod owner;
pub mod park_note;
pub mod past;
pub mod peak;
pub mod problem;
pub mod process;
pub mod process_id;
pub mod pytorch;
pub mod ranks;
pub mod record;
pub mod report;
pub mod rescue;
pub mod text;
pub mod timeline;
pub mod wire;

/// One mebibyte.
pub const MIB: u64 = 1 << 20;

/// Seconds since the Unix epoch.
pub type Time = f64;
