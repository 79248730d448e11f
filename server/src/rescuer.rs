//! `serve --rescue`: makes room for held calls, with the server's rights and settings.
//!
//! A probe only says how much it needs. What is touched is decided here, from what the server itself has seen.

use std::{collections::HashMap, sync::Arc, thread, time::Duration};

use vramscope_host::{
    rescue::{RoomMaker, idle_processes},
    runner::ActionRunner,
};
use vramscope_protocol::{process::Process, rescue::RescueSettings};
use vramscope_store::history::History;

use crate::hub::Hub;

const POLL_PERIOD: Duration = Duration::from_millis(20);

/// It runs on a thread that lives as long as the process.
pub fn start(hub: Arc<Hub>, history: History, settings: RescueSettings) {
    let runner = ActionRunner::new(history);
    let mut answered = HashMap::new();
    thread::spawn(move || {
        loop {
            let mut shared = hub.shared();
            let state = &shared.live.host_state;
            let idle = idle_processes(state.processes.values(), &settings, state.time);
            answered.retain(|id, _| state.processes.contains_key(id));
            let request = |process: &Process| Some((process.held_call()?.server_request?, process.clone()));
            let mut asking: Vec<_> = state.processes.values().filter_map(request).collect();
            shared.offers_room = !idle.is_empty();
            drop(shared);
            asking.retain(|(number, process)| answered.insert(process.id, *number) != Some(*number));
            for (number, process) in asking {
                let server_idleness = |id, _| hub.activity(id);
                let maker = RoomMaker {
                    runner: &runner,
                    settings,
                    rescued: &process,
                    idle_pids: idle.iter().filter(|id| **id != process.id).map(|id| id.pid).collect(),
                    server_idleness: &server_idleness,
                    visible: None,
                };
                let made = process.held_call().map(|held| maker.make_room(held)).transpose();
                let made = made.inspect_err(|why| tracing::warn!("No room was made for PID {}: {why}", process.pid));
                if let Ok(target) = hub.target(process.id) {
                    target.tell_of_room(number, made.ok().flatten().unwrap_or_default());
                }
            }
            thread::sleep(POLL_PERIOD);
        }
    });
}
