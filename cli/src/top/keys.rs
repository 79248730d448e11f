//! What each key and click does.

use std::sync::atomic::Ordering::SeqCst;

use ratatui::crossterm::event::{Event, KeyCode, KeyModifiers, MouseButton, MouseEventKind};
use rustix::process::Signal;
use vramscope_analysis::{
    actions::{ActionInfo, flow::Consent},
    families::Listed,
};
use vramscope_protocol::{action::ActionRequest, action_kind::ActionKind};
use vramscope_render::holders::{DELETING, MOVING, SAFE, menu_heading};

use super::{
    app::{App, Click, Column, Detail, Dialog, Tab, Task},
    captions,
    source::Message,
};

const PAGE: isize = 10;
const SKIP_SECONDS: f64 = 10.0;
const SIGNALS: [(&str, Signal); 7] = [
    ("SIGTERM", Signal::TERM),
    ("SIGINT", Signal::INT),
    ("SIGKILL", Signal::KILL),
    ("SIGHUP", Signal::HUP),
    ("SIGSTOP", Signal::STOP),
    ("SIGCONT", Signal::CONT),
    ("SIGUSR1", Signal::USR1),
];
const HELP: &str = "\
↑ ↓  j k    Select. The mouse and its wheel also work
Enter, Esc  Open a process; go back, or cancel a waiting action
← →  Tab    Holders, owners, map, peak and findings. F5 refreshes
/           Filter by PID, user, name, job or gpu0
< >  I      Sort by another column; reverse. Or click a heading
t  g        Tree of jobs and workers; another GPU's history
[ ]         Another host or recording
Space , .   In a recording: pause, skip back, skip forward

a           All actions. You confirm any that would lose data
e  r  R  K  Empty cache, reclaim, reset, kill
S           Do the recommended swap
w  W        Swap the selected row to host RAM, or back. W also wakes
d  c  o     Drop, clear or offload the selected row. These delete
A  p  s     Attach, record a step's peak, send a signal
q           Quit";

#[derive(PartialEq)]
pub enum LoopControl {
    GoOn,
    Suspend,
    Quit,
}

pub fn receive(app: &mut App, message: Message) -> LoopControl {
    match message {
        Message::Sample(at, records) => {
            let before = app.search_trigger();
            app.hosts[at].advance(records);
            app.withdraw_choice_for_gone_process();
            captions::follow(app);
            if at == app.shown && app.host().source.is_none() {
                app.fetch();
            } else if app.search_trigger().is_some_and(|now| Some(now) != before) {
                app.detail.iter_mut().for_each(|detail| detail.holders = None);
                app.fetch();
            } else if app.is_tab_due() {
                app.fetch();
            }
        }
        Message::Lost(at, why) => app.hosts[at].trouble = Some(why),
        Message::Answer(at, id, answer) => app.take_answer((at, id), answer),
        Message::Quit => return LoopControl::Quit,
        Message::Input(Event::Key(key)) if key.modifiers.contains(KeyModifiers::CONTROL) => match key.code {
            KeyCode::Char('c') => return LoopControl::Quit,
            KeyCode::Char('z') => return LoopControl::Suspend,
            _ => {}
        },
        Message::Input(Event::Key(key)) => {
            app.follows_captions &= matches!(key.code, KeyCode::Char(' ' | ',' | '.'));
            return press(app, key.code);
        }
        Message::Input(Event::Mouse(mouse)) => {
            app.follows_captions = false;
            let target = app
                .clicks
                .iter()
                .rfind(|(area, _)| area.contains((mouse.column, mouse.row).into()))
                .map(|found| found.1);
            return match (mouse.kind, target) {
                (MouseEventKind::ScrollUp, _) => press(app, KeyCode::Up),
                (MouseEventKind::ScrollDown, _) => press(app, KeyCode::Down),
                (MouseEventKind::Down(MouseButton::Left), Some(target)) => click(app, target),
                _ => LoopControl::GoOn,
            };
        }
        Message::Input(_) => {}
    }
    LoopControl::GoOn
}

fn click(app: &mut App, target: Click) -> LoopControl {
    match (target, &mut app.dialog, &mut app.detail) {
        (Click::Key('\n'), ..) => return press(app, KeyCode::Enter),
        (Click::Key('\x1b'), ..) => return press(app, KeyCode::Esc),
        (Click::Key(key), ..) => return press(app, KeyCode::Char(key)),
        (Click::Row(at), Some(Dialog::Menu { place, .. }), _) => {
            *place = at;
            return press(app, KeyCode::Enter);
        }
        (Click::Row(at), _, Some(detail)) => detail.place = at,
        (Click::Row(at), ..) => {
            if let Some(&Listed::Process(process, _)) = app.listed().get(at) {
                let id = process.id;
                if app.selected.replace(id) == Some(id) {
                    return press(app, KeyCode::Enter);
                }
            }
        }
        (Click::Sort(column), ..) => (app.is_reversed, app.sort) = (app.sort == column && !app.is_reversed, column),
        (Click::Gpu(device), ..) => app.gpu = Some(device),
        (Click::Tab(tab), ..) => show(app, tab),
    }
    LoopControl::GoOn
}

fn movement(key: KeyCode) -> Option<isize> {
    match key {
        KeyCode::Up | KeyCode::Char('k') => Some(-1),
        KeyCode::Down | KeyCode::Char('j') => Some(1),
        KeyCode::PageUp => Some(-PAGE),
        KeyCode::PageDown => Some(PAGE),
        KeyCode::Home => Some(i16::MIN.into()),
        KeyCode::End => Some(i16::MAX.into()),
        _ => None,
    }
}

fn turn(at: usize, count: usize, is_forward: bool) -> usize {
    (at + if is_forward { 1 } else { count.max(1) - 1 }) % count.max(1)
}

fn show(app: &mut App, tab: Tab) {
    app.detail.iter_mut().for_each(|detail| (detail.tab, detail.place) = (tab, 0));
    app.fetch();
}

/// Only `y` agrees, since Enter may have been meant for what was on the screen before.
fn in_dialog(app: &mut App, mut dialog: Dialog, key: KeyCode) {
    match (&mut dialog, key, movement(key)) {
        (Dialog::Menu { entries, place, .. }, _, Some(by)) => {
            *place = place.saturating_add_signed(by).min(entries.len() - 1)
        }
        (Dialog::Text { scroll, .. } | Dialog::Question { scroll, .. }, _, Some(by)) => {
            *scroll = scroll.saturating_add_signed(by as i16)
        }
        (Dialog::Menu { entries, place, subject, .. }, KeyCode::Enter, _) => {
            return app.propose(*subject, entries[*place].1.clone());
        }
        (Dialog::Question { subject, task, .. }, KeyCode::Char('y' | 'Y'), _) => {
            return app.start(*subject, task.clone());
        }
        (Dialog::Text { .. }, ..) | (_, KeyCode::Esc | KeyCode::Char('n' | 'N' | 'q'), _) => return,
        _ => {}
    }
    app.dialog = Some(dialog);
}

fn press(app: &mut App, key: KeyCode) -> LoopControl {
    if let Some(dialog) = app.dialog.take() {
        in_dialog(app, dialog, key);
        return LoopControl::GoOn;
    }
    match (key, movement(key), app.detail.as_ref().map(|detail| detail.tab)) {
        (KeyCode::Char(typed), ..) if app.is_typing => app.filter.push(typed),
        (KeyCode::Backspace, ..) if app.is_typing => _ = app.filter.pop(),
        (KeyCode::Enter, ..) if app.is_typing => (app.is_typing, app.selected) = (false, None),
        (_, Some(by), Some(_)) => {
            app.detail.iter_mut().for_each(|detail| detail.place = detail.place.saturating_add_signed(by))
        }
        (_, Some(by), None) => {
            let (all, own) = (app.processes(), app.process());
            let at = all.iter().position(|process| Some(*process) == own).map_or(0, |at| at.saturating_add_signed(by));
            (app.selected, app.gpu) = (all.get(at).or(all.last()).map(|process| process.id), None);
        }
        (KeyCode::Char('q'), ..) => return LoopControl::Quit,
        (KeyCode::Char('?' | 'h') | KeyCode::F(1), ..) => app.tell("Keys", HELP.lines().map(Into::into).collect()),
        (KeyCode::Esc, ..) if app.running.is_some() => {
            app.running.iter().for_each(|running| running.is_cancelled.store(true, SeqCst))
        }
        (KeyCode::Esc | KeyCode::Backspace, _, Some(_)) => app.detail = None,
        (KeyCode::Esc, ..) => (app.filter, app.is_typing) = Default::default(),
        (KeyCode::Enter, _, None) => {
            app.selected = app.process().map(|process| process.id);
            app.detail = app.selected.map(|id| Detail { id, ..Detail::default() });
            app.fetch();
        }
        (KeyCode::Tab | KeyCode::Right | KeyCode::BackTab | KeyCode::Left, _, Some(tab)) => {
            show(app, Tab::ALL[turn(tab as usize, Tab::ALL.len(), matches!(key, KeyCode::Tab | KeyCode::Right))].0);
        }
        (KeyCode::F(5), ..) => app.fetch(),
        (KeyCode::Char('/'), _, None) => app.is_typing = true,
        (KeyCode::Char(key @ ('<' | '>')), ..) => {
            app.sort = Column::ALL[turn(app.sort as usize, Column::ALL.len(), key == '>')]
        }
        (KeyCode::Char('I'), ..) => app.is_reversed ^= true,
        (KeyCode::Char('t'), ..) => app.is_tree ^= true,
        (KeyCode::Char('g'), ..) => {
            let devices = &app.host().state.devices;
            let at = devices.iter().position(|device| Some(device.device) == app.gpu).unwrap_or(0);
            app.gpu = devices.get(turn(at, devices.len(), true)).map(|device| device.device);
        }
        (KeyCode::Char(key @ ('[' | ']')), ..) => {
            (app.shown, app.detail, app.selected) = (turn(app.shown, app.hosts.len(), key == ']'), None, None)
        }
        (KeyCode::Char(' '), ..) => app.hosts[app.shown].is_paused ^= true,
        (KeyCode::Char(key @ (',' | '.')), ..) => {
            app.hosts[app.shown].skip(if key == '.' { SKIP_SECONDS } else { -SKIP_SECONDS });
            if app.host().source.is_none() {
                captions::follow(app);
                app.fetch();
            }
        }
        (KeyCode::Char(key), ..) => on_process(app, key),
        _ => {}
    }
    LoopControl::GoOn
}

/// For an action on the selected row.
fn key_of(action: ActionKind) -> char {
    match action {
        ActionKind::Swap => 'w',
        ActionKind::SwapBack => 'W',
        _ => action.command().chars().next().unwrap_or_default(),
    }
}

fn on_process(app: &mut App, key: char) {
    let Some(process) = app.process() else { return };
    let subject = (app.shown, process.id);
    let title = app.name(subject);
    let detail = app.detail.as_ref().filter(|detail| detail.tab == Tab::Holders);
    let branches = detail.map(|detail| detail.branches()).unwrap_or_default();
    let branch = detail.and_then(|detail| branches.get(detail.place));
    let (swaps, remedies) = branch.map(|it| (it.swaps(), it.deletions())).unwrap_or_default();
    let recommended =
        app.detail.as_ref().and_then(|detail| detail.headline(process, app.host().state.time).recommended);
    let is_possible = |action: &ActionKind| match action {
        ActionKind::Wake => process.parked.is_some(),
        ActionKind::Kill => true,
        _ if process.parked.is_some() || (action.definition().needs_gpu && process.memory.is_empty()) => false,
        _ => !action.takes_holders() && (process.attached || !action.is_done_by_probe()),
    };
    let ask_about = |action: ActionKind, holders| {
        let device = process.default_device().filter(|_| action.is_done_by_probe());
        let request = ActionRequest { action, device, holders, ..ActionRequest::default() };
        Task::Act(Consent::Asked.first(request, process.is_running_rank()))
    };
    let ask = |action| ask_about(action, Vec::new());
    let task = match key {
        'a' => {
            let entry = |action: ActionKind, what: &str, task| (format!("{:12} {what}", action.label()), task);
            let on_holder = |(action, part): (_, String)| {
                let named = branch.map(|it| it.holder).filter(|holder| holder.id.to_string() == part);
                entry(action, named.map_or(&part, |holder| &holder.name), ask_about(action, vec![part.clone()]))
            };
            let whole = |heading: &'static str| {
                let all = ActionKind::ALL.into_iter().filter(is_possible);
                all.filter(move |action| menu_heading(*action) == heading)
                    .map(|action| entry(action, action.summary().split(". ").next().unwrap_or_default(), ask(action)))
            };
            let first = match process.attached {
                true => Some(("Peak         Record the next step".into(), Task::Peak)),
                false => process.lacks_probe().then(|| ("Attach       Load a probe".into(), Task::Attach)),
            };
            let mut entries: Vec<_> =
                first.into_iter().chain(whole(SAFE)).chain(swaps.into_iter().map(on_holder)).collect();
            let mut headings = vec![(0, SAFE), (entries.len(), MOVING)];
            entries.extend(whole(MOVING));
            headings.push((entries.len(), DELETING));
            entries.extend(remedies.into_iter().map(on_holder).chain(whole(DELETING)));
            app.dialog = Some(Dialog::Menu { title, entries, headings, place: 0, subject });
            return;
        }
        's' => {
            let entries = SIGNALS.map(|(name, signal)| (name.into(), Task::Signal(name, signal))).into();
            app.dialog = Some(Dialog::Menu { title, entries, headings: Vec::new(), place: 0, subject });
            return;
        }
        'W' if process.parked.is_some() => ask(ActionKind::Wake),
        'S' => match recommended.and_then(|offer| offer.part) {
            Some(part) => ask_about(ActionKind::Swap, vec![part]),
            None => return,
        },
        'w' | 'W' | 'd' | 'c' | 'o' => {
            match swaps.into_iter().chain(remedies).find(|(action, _)| key_of(*action) == key) {
                Some((action, part)) => ask_about(action, vec![part]),
                None => {
                    return app.tell(
                        &title,
                        vec!["Press Enter to open the process, and select a holder that offers this action.".into()],
                    );
                }
            }
        }
        'e' => ask(ActionKind::EmptyCache),
        'r' => ask(ActionKind::Reclaim),
        'R' => ask(ActionKind::Reset),
        'K' => ask(ActionKind::Kill),
        'A' => Task::Attach,
        'p' => Task::Peak,
        _ => return,
    };
    app.propose(subject, task);
}
