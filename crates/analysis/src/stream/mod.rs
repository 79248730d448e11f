//! The record stream, as every viewer sees it. Nothing here knows of a user interface.

pub mod follow;
pub mod host_state;
pub mod playback;
pub mod retention;
