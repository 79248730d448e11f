//! The record stream, as every viewer sees it. Nothing here knows of a user interface.

pub mod host_state;
