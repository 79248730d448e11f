//! Starts what takes time on threads of its own, and takes the answers in.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
};

use vramscope_analysis::{
    actions::{
        ActionInfo,
        flow::{Consent, agreed},
    },
    advice::FrontEnd,
};
use vramscope_protocol::{
    Time,
    action::Action,
    problem::{Problem, Result},
    process::Process,
};
use vramscope_render::{
    action::{ActionText, confirmation, lines},
    headline::has_fallen,
    process::LastRequest,
};

use super::{
    app::{App, Dialog, Running, Subject, Tab, Task},
    source::{Answer, Message, Source},
};

const RECORDED: &str = "This is a recording, so actions are not available.";

fn perform(
    source: &dyn Source,
    (_, id): Subject,
    task: Task,
    is_cancelled: &AtomicBool,
    tell: &dyn Fn(Answer),
) -> Result<Answer> {
    let go_on = |action: &Action| {
        action.waiting_for.iter().for_each(|_| tell(Answer::Progress(action.headline())));
        !is_cancelled.load(SeqCst)
    };
    Ok(match task {
        Task::Act(request) if request.dry_run => {
            let plan = source.act(id, request.clone(), &go_on)?;
            let request = agreed(request, &plan);
            match !Consent::Asked.must_confirm(&plan) && !is_cancelled.load(SeqCst) {
                true => Answer::Report(source.act(id, request, &go_on)?.into()),
                false => Answer::Plan(plan.into(), request),
            }
        }
        Task::Act(request) => Answer::Report(source.act(id, request, &go_on)?.into()),
        Task::Peak => Answer::Peak(source.peak(id, &|| !is_cancelled.load(SeqCst)).map(Box::new)),
        Task::Attach => Answer::Done(source.attach(id).map(|()| format!("PID {} has a probe now.", id.pid))),
        Task::Signal(name, signal) => {
            Answer::Done(source.signal(id, signal).map(|()| format!("{name} was sent to PID {}.", id.pid)))
        }
    })
}

impl App {
    pub fn tell(&mut self, title: &str, lines: Vec<String>) {
        self.dialog = Some(Dialog::Text { title: title.into(), lines, scroll: 0 });
    }

    pub fn name(&self, (host, id): Subject) -> String {
        format!("{} (PID {})", self.hosts[host].state.processes.get(&id).map_or("", |process| &process.name), id.pid)
    }

    pub fn withdraw_choice_for_gone_process(&mut self) {
        let Some(Dialog::Question { subject: (host, id), .. } | Dialog::Menu { subject: (host, id), .. }) = self.dialog
        else {
            return;
        };
        if !self.hosts[host].state.processes.contains_key(&id) {
            self.tell(&format!("PID {}", id.pid), vec!["Nothing was run. The process ended before you chose.".into()]);
        }
    }

    /// A signal and an attach have a question of their own.
    pub fn propose(&mut self, subject: Subject, task: Task) {
        let (title, line) = match &task {
            _ if self.hosts[subject.0].source.is_none() => return self.tell("A recording", vec![RECORDED.into()]),
            Task::Signal(name, _) => {
                (format!("Send {name} to {}?", self.name(subject)), "Only this process receives the signal.")
            }
            Task::Attach => (
                format!("Attach to {}?", self.name(subject)),
                "One thread of the process is paused briefly, as a debugger would do, to load the probe.",
            ),
            _ => return self.start(subject, task),
        };
        self.dialog = Some(Dialog::Question { title, lines: vec![line.into()], scroll: 0, subject, task });
    }

    pub fn start(&mut self, subject: Subject, task: Task) {
        let Some(source) = self.hosts[subject.0].source.clone() else { return };
        if self.running.is_some() {
            return self.tell(
                "One at a time",
                vec!["Another task is running. Wait for it to finish, or press Esc to cancel it.".into()],
            );
        }
        let words = match &task {
            Task::Act(request) => format!("{}: {}…", request.action.label(), self.name(subject)),
            Task::Peak => format!("Waiting for a whole step of {}…", self.name(subject)),
            _ => format!("{}…", self.name(subject)),
        };
        let (is_cancelled, sender) = (Arc::new(AtomicBool::new(false)), self.sender.clone());
        let seen = is_cancelled.clone();
        let thread = thread::spawn(move || {
            let tell = |answer| _ = sender.send(Message::Answer(subject.0, subject.1, answer));
            tell(perform(&*source, subject, task, &seen, &tell).unwrap_or_else(|problem| Answer::Done(Err(problem))));
        });
        self.running = Some(Running { words, is_cancelled, thread });
    }

    /// An action that waits is cancelled, and one that has begun is seen through.
    pub fn finish_tasks(&mut self) {
        if let Some(Running { words, is_cancelled, thread }) = self.running.take() {
            is_cancelled.store(true, SeqCst);
            crate::output::remark(format!("Finishing first: {words}"));
            let _ = thread.join();
        }
    }

    /// For an open process that can be searched: when its last cell or action ended. A change outdates its holders.
    pub fn search_trigger(&self) -> Option<Option<Time>> {
        let process = self.detail.as_ref().and(self.process()).filter(|it| it.attached && it.parked.is_none())?;
        Some(self.host().state.last_pause(process.id))
    }

    /// Whether the open tab is out of date, and may be asked for again without disturbing the program.
    pub fn is_tab_due(&self) -> bool {
        let (Some(detail), Some(process)) = (&self.detail, self.process()) else { return false };
        let now = self.host().state.time;
        let is_resting = self.search_trigger().is_some() && detail.asked.may_be_repeated(process, now);
        let mut searches = detail.holders.iter().flatten();
        match detail.tab {
            Tab::Holders => is_resting && searches.any(|found| has_fallen(found, &process.memory)),
            Tab::Owners | Tab::Map => is_resting,
            Tab::Peak => process.peak_time != detail.peak_time,
            Tab::Findings => false,
        }
    }

    /// Asks for what the open tab shows. A search pauses the process, so it is never made on a timer.
    pub fn fetch(&mut self) {
        let (at, host, sender) = (self.shown, &self.hosts[self.shown], self.sender.clone());
        let Some(detail) = &mut self.detail else { return };
        let Some(source) = host.source.clone() else {
            let missing = || Problem::not_found("The recording has no such data at this moment.");
            detail.holders = Some(host.state.holders.get(&detail.id).cloned().ok_or_else(missing));
            detail.owners = Some(host.state.owners.get(&detail.id).cloned().ok_or_else(missing));
            detail.peak = Some(host.state.peaks.get(&detail.id).cloned().ok_or_else(missing));
            detail.map = Some(host.state.maps.get(&detail.id).cloned().ok_or_else(missing));
            return;
        };
        let (tab, id) = (detail.tab, detail.id);
        let process = host.state.processes.get(&id);
        let (device, peak_time) = (process.and_then(Process::default_device), process.and_then(|it| it.peak_time));
        let memory = process.map(|it| it.memory.clone()).unwrap_or_default();
        (detail.asked, detail.peak_time) = (LastRequest { time: host.state.time, memory }, peak_time);
        thread::spawn(move || {
            let answer = match tab {
                Tab::Holders => Answer::Holders(source.holders(id, device)),
                Tab::Owners => Answer::Owners(source.owners(id)),
                Tab::Map => Answer::Map(source.map(id)),
                Tab::Peak if peak_time.is_some() => Answer::LastPeak(source.last_peak(id).map(Box::new)),
                Tab::Peak | Tab::Findings => return,
            };
            let _ = sender.send(Message::Answer(at, id, answer));
        });
    }

    pub fn take_answer(&mut self, subject: Subject, answer: Answer) {
        let (name, shown) = (self.name(subject), self.shown);
        if !matches!(
            answer,
            Answer::Holders(_) | Answer::Owners(_) | Answer::Map(_) | Answer::LastPeak(_) | Answer::Progress(_)
        ) {
            self.running = None;
        }
        match (answer, self.detail.as_mut().filter(|detail| (shown, detail.id) == subject)) {
            (Answer::Holders(found), Some(detail)) => detail.holders = Some(found),
            (Answer::Owners(found), Some(detail)) => detail.owners = Some(found),
            (Answer::Map(found), Some(detail)) => detail.map = Some(found),
            (Answer::LastPeak(found), Some(detail)) => detail.peak = Some(found),
            (Answer::Peak(found), Some(detail)) => {
                (detail.peak, detail.tab, detail.place) = (Some(found), Tab::Peak, 0)
            }
            (Answer::Peak(found), None) => self.tell(
                &name,
                found.map_or_else(|problem| vec![problem.detail], |peak| vramscope_render::peak::lines(&peak)),
            ),
            (Answer::Progress(words), _) => self.running.iter_mut().for_each(|running| running.words = words.clone()),
            (Answer::Plan(plan, request), _) => {
                let lines = confirmation(&plan, &FrontEnd::Screen);
                let title = format!("{}: {name}", plan.action.label());
                self.dialog = Some(Dialog::Question { title, lines, scroll: 0, subject, task: Task::Act(request) });
            }
            (Answer::Report(report), _) => {
                self.tell(
                    &format!("{}: {name}", report.action.label()),
                    lines(&report, &FrontEnd::Screen).into_iter().chain(report.skipped.clone()).collect(),
                );
                self.fetch();
            }
            (Answer::Done(outcome), _) => self.tell(&name, vec![outcome.unwrap_or_else(|problem| problem.detail)]),
            (_, None) => {}
        }
    }
}
