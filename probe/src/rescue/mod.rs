//! Rescue: when the driver refuses memory, the probe holds that call, has room made, and repeats the call.
//!
//! `hold` runs on the refused thread, inside the driver. `attendant` is a thread for what can be done later: reports,
//! waking and parking. Both start a `helper` process for whatever concerns other processes.

mod attendant;
mod blocked;
mod helper;
mod hold;
mod interrupts;
mod own_pools;
mod reports;

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicPtr, Ordering::SeqCst},
};

use vramscope_gpu::{Refusal, set_refusal_handler, watch_failure};
use vramscope_protocol::{
    problem::Result,
    rescue::{HelperTask, RescueChange, RescueSettings, RescueStatus, WakeFor},
};
use vramscope_render::typed::{RESCUE_FLAGS, rescue_change, rescue_variable};
use vramscope_system::idle_note::{self, IdleNote};

use crate::{Probe, lock, spill};

const NO_HELPER: &str = "The `vramscope` command is not beside the probe or on PATH, so the process cannot take memory \
                         from others, park itself or wake by itself.";

static PROBE: AtomicPtr<Probe> = AtomicPtr::new(std::ptr::null_mut());

fn on_refusal(refusal: &Refusal, repeat: &mut dyn FnMut() -> bool) {
    // SAFETY: a probe is never freed.
    if let Some(probe) = unsafe { PROBE.load(SeqCst).as_ref() }.filter(|probe| probe.is_ours()) {
        probe.on_refusal(refusal, repeat);
    }
}

impl Probe {
    pub(crate) fn start_rescue(&'static self) -> std::io::Result<()> {
        // One by one, so that a typo in one variable does not undo another's `off`.
        for own in RESCUE_FLAGS {
            let typed = |flag: &str| std::env::var(rescue_variable(flag)).ok().filter(|_| flag == own);
            if let Err(problem) = rescue_change(typed, rescue_variable).and_then(|change| self.change_rescue(change)) {
                self.tell(&format!("{problem} {} is ignored.", rescue_variable(own)));
            }
        }
        let command = helper::find_command();
        let mut state = self.state();
        state.rescue.limitation = command.is_none().then(|| NO_HELPER.into());
        state.rescue.command = command;
        drop(state);
        PROBE.store(std::ptr::from_ref(self).cast_mut(), SeqCst);
        set_refusal_handler(on_refusal);
        let thread = crate::spawn("vramscope-help", move || _ = self.catch_fault(|| self.attend_rescue()))?;
        let _ = self.attendant.set(thread.thread().clone());
        Ok(())
    }

    pub(crate) fn wake_attendant(&self) {
        self.attendant.get().inspect(|thread| thread.unpark());
    }

    pub fn rescue_settings(&self) -> RescueSettings {
        self.state().rescue.settings
    }

    pub fn change_rescue(&self, change: RescueChange) -> Result<RescueStatus> {
        let mut state = self.state();
        let before = state.rescue.settings;
        state.rescue.settings = before.changed(change)?;
        if state.rescue.settings != before {
            state.rescue.forget_failures();
        }
        spill::set_limit(state.rescue.settings.spill_bytes);
        Ok(state.rescue.status(watch_failure()))
    }

    /// The words of a command that wakes this process, and prints what the user should know.
    pub fn wake_command(&self, purpose: WakeFor) -> Option<Vec<std::ffi::OsString>> {
        self.helper_words(HelperTask::Wake(purpose))
    }

    pub fn set_cell_waiting(&self, is_waiting: bool) {
        self.state().rescue.is_cell_waiting = is_waiting;
    }

    /// A line on standard error, unless the user has asked for quiet.
    pub(crate) fn tell(&self, line: &str) {
        log::info!("{line}");
        self.rescue_voice.iter().for_each(|voice| voice.say(&vramscope_protocol::text::printable(line)));
    }

    /// Brings the note for other processes' rescues up to date.
    pub(crate) fn publish_idleness(&self) {
        let mut written = lock(&self.idle_note);
        let state = self.state();
        let is_usable = !state.cell_running && !state.is_rank() && !state.was_parked && !state.cached_bytes.is_empty();
        let since = state.idle.since().filter(|_| is_usable && !self.is_stopping());
        let note = since.map(|since| IdleNote { since, cached_bytes: BTreeMap::clone(&state.cached_bytes) });
        drop(state);
        let path = idle_note::beside(&self.path);
        // A cleaner of /tmp may have removed it.
        if note != *written || (note.is_some() && !path.exists()) {
            idle_note::write(&path, note.as_ref());
            *written = note;
        }
    }
}
