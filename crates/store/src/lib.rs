//! Files and history: recordings, snapshots and logs that people open, and the SQLite file with the log of actions.
//! The server and the command line share them.

#![forbid(unsafe_code)]

pub mod files;
pub mod history;
pub mod job;
pub mod long_log;
pub mod recording;
