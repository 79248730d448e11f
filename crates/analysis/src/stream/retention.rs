//! Which event a full list gives up.

use std::collections::VecDeque;

use vramscope_protocol::event::EventKind;

/// Removes one event if there are over `limit`. Phases go first, so that they cannot push cells, errors and actions out
/// of the older half of the list.
pub fn trim_events<T>(events: &mut VecDeque<T>, limit: usize, kind: impl Fn(&T) -> &EventKind) {
    if events.len() > limit {
        let frequent = events.iter().take(limit / 2).position(|event| kind(event).is_frequent());
        events.remove(frequent.unwrap_or(0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn phases_leave_the_latest_cells_and_still_have_room_themselves() {
        let cell = |count| EventKind::Cell { count: Some(count), start: 0.0, id: None, memory: Vec::new() };
        let phase = |start: u32| EventKind::Phase { name: "step".into(), start: start.into(), memory: Vec::new() };
        let mut events = VecDeque::new();
        for event in (0..20).map(cell).chain((0..100).map(phase)) {
            events.push_back(event);
            trim_events(&mut events, 8, |event| event);
        }
        assert_eq!(events, (17..20).map(cell).chain((95..100).map(phase)).collect::<Vec<_>>());
    }
}
