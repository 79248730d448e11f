//! `vramscope log`.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use vramscope_analysis::actions::ActionInfo;
use vramscope_host::runner::ActionRunner;
use vramscope_protocol::{
    past::{Log, Logged},
    text::clip,
};
use vramscope_render::{columns, event::LoggedText};
use vramscope_store::history::History;

use crate::{
    arguments,
    output::{self, say},
};

pub fn log(options: arguments::Kept, json: bool) -> Result<()> {
    let history = History::new(options.data_dir.as_deref());
    ActionRunner::new(history.clone()).resolve_open_entries(|process| super::find(process.pid).ok());
    let unreadable = || {
        format!(
            "Cannot read {}. If the file is damaged, `vramscope serve` renames it and starts a new file",
            history.path().display()
        )
    };
    let actions = history.logged(None, 0.0, f64::INFINITY).with_context(unreadable)?;
    let row = |one: &Logged| {
        let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs((one.time as u32).into()));
        let whom = format!("{} (PID {}, {})", clip(&one.name, 32), one.process.pid, one.user);
        vec![time.to_string(), one.action.command().into(), whom, one.by.clone(), one.outcome()]
    };
    if json {
        output::json(&Log { actions });
    } else if actions.is_empty() {
        say(format!("No action is logged in {}.", history.path().display()));
    } else {
        columns(actions.iter().rev().map(row), &[]).into_iter().for_each(say);
    }
    Ok(())
}
