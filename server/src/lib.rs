//! The server: the live state, the routes and the stream that show it, who may use them, and the history behind them.

pub mod files;
pub mod history;
pub mod http;
pub mod hub;
pub mod recording;
