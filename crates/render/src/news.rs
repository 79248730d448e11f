//! Which of a process's logged actions are recent enough to be shown beside it.

use vramscope_protocol::{Time, action::ActionState, action_kind::ActionKind, past::Logged};

/// After this, a report is only in the log.
const SHOWN_SECONDS: f64 = 900.0;

/// The entries whose reports are news: the latest, and those that were still going on when it began.
pub fn latest(log: &[Logged], now: Time) -> Vec<&Logged> {
    let since = log.first().map_or(now, |newest| newest.time).max(now - SHOWN_SECONDS);
    let ended: Vec<_> = log.iter().filter(|entry| entry.ended >= Some(since)).collect();
    // What was waiting has failed for no other reason.
    let kill = ended.iter().find(|entry| (entry.action, entry.state) == (ActionKind::Kill, ActionState::Done));
    kill.map(|kill| vec![*kill]).unwrap_or(ended)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_report_is_shown_with_those_that_overlap_it_unless_it_is_a_kill() {
        let entry = |action, time, ended| Logged { action, time, ended, state: ActionState::Done, ..Logged::default() };
        let mut log = [
            entry(ActionKind::Drop, 30.0, Some(50.0)),
            entry(ActionKind::Clear, 20.0, Some(49.0)),
            entry(ActionKind::Reset, 15.0, None),
            entry(ActionKind::Reclaim, 10.0, Some(11.0)),
        ];
        let shown = |log: &[Logged], now| latest(log, now).iter().map(|entry| entry.action).collect::<Vec<_>>();
        assert_eq!(shown(&log, 60.0), [ActionKind::Drop, ActionKind::Clear]);
        assert_eq!(shown(&log, 60.0 + SHOWN_SECONDS), []);
        log[0].action = ActionKind::Kill;
        assert_eq!(shown(&log, 60.0), [ActionKind::Kill]);
    }
}
