//! `vramscope peak`.

use std::{
    sync::Once,
    time::{Duration, Instant},
};

use anyhow::Result;
use vramscope_protocol::peak::PeakRequest;
use vramscope_store::history::History;

use crate::{
    arguments,
    output::{self, remark, say},
};

/// Most steps have ended by then, and need no word.
const QUIET_TIME: Duration = Duration::from_secs(2);

pub fn peak(options: arguments::Peak, json: bool) -> Result<()> {
    let arguments::Peak { pid, batch, device, wait } = options;
    let target = super::attach::find_or_offer(pid, json)?;
    let (started, told) = (Instant::now(), Once::new());
    let peak = target.peak(PeakRequest { batch, device, wait_seconds: wait.map(|wait| wait.as_secs_f64()) }, || {
        if started.elapsed() >= QUIET_TIME {
            told.call_once(|| remark(format!("Waiting for a whole step of PID {pid}. Ctrl-C stops.")));
        }
        true
    })?;
    History::new(None).offer_peak(target.process.id, &peak);
    match json {
        true => output::json(&peak),
        false => vramscope_render::peak::lines(&peak).into_iter().for_each(say),
    }
    Ok(())
}
