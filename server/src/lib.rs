//! The server: the live state, the routes and the stream that show it, and who may use them.

#![forbid(unsafe_code)]

pub mod http;
pub mod hub;
pub mod rescuer;
