//! Stores events, both those that the server saw and those that only a command knows of.

use anyhow::Result;
use rusqlite::Connection;
use vramscope_protocol::event::Event;
use vramscope_render::event::EventText;

use super::milliseconds;

pub(super) fn insert_event(connection: &Connection, event: &Event) -> Result<()> {
    let row = (event.process.to_string(), milliseconds(event.time), event.what.label(), serde_json::to_string(event)?);
    connection.prepare_cached("INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?)")?.execute(row)?;
    Ok(())
}
