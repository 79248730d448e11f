//! `vramscope top`: the terminal view.
//!
//! Threads send messages, and the main thread draws after each. A `source` feeds a `host`, `keys` changes the `app`, and
//! `list`, `detail` and `dialog` draw it.

mod app;
mod captions;
mod detail;
mod dialog;
mod host;
mod keys;
mod list;
mod local;
mod remote;
mod source;
mod style;
mod tasks;

use std::{
    io::{IsTerminal, stdout},
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use app::App;
use host::Host;
use keys::LoopControl;
use ratatui::{
    DefaultTerminal,
    crossterm::{
        cursor::Show,
        event::{self, DisableMouseCapture},
        execute, queue,
        style::Print,
        terminal::{BeginSynchronizedUpdate, EndSynchronizedUpdate},
    },
};
use source::Message;

use crate::arguments;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// Presses and the wheel. The usual request also reports every move, and each would be a redraw.
const REPORT_MOUSE: &str = "\x1b[?1000h\x1b[?1006h";

/// Gives the terminal back when it is dropped, as in a panic.
struct Screen(DefaultTerminal);

impl Screen {
    fn take() -> Result<Self> {
        let screen = Self(ratatui::try_init()?);
        execute!(stdout(), Print(REPORT_MOUSE))?;
        Ok(screen)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(stdout(), EndSynchronizedUpdate, DisableMouseCapture, Show);
        let _ = ratatui::try_restore();
    }
}

pub fn top(options: arguments::Top) -> Result<()> {
    ensure!(stdout().is_terminal(), "`vramscope top` needs a terminal. For a script, use `vramscope ps --json`.");
    ensure!(options.interval >= SHORTEST_INTERVAL, "--interval must be at least 100ms.");
    let (sender, messages) = mpsc::channel();
    let hosts: Result<Vec<_>> = match &*options.sources {
        [] => local::open(options.interval, options.live, sender.clone()).map(|host| vec![host]),
        named => named.iter().enumerate().map(|(at, name)| open(at, name, &options, &sender)).collect(),
    };
    let mut app = App::new(hosts?, sender.clone());
    let on_signal = sender.clone();
    ctrlc::set_handler(move || _ = on_signal.send(Message::Quit))?;
    let mut screen = Screen::take()?;
    thread::spawn(move || {
        while event::read().is_ok_and(|event| sender.send(Message::Input(event)).is_ok()) {}
        let _ = sender.send(Message::Quit);
    });
    while run(&mut screen, &mut app, &messages)? == LoopControl::Suspend {
        drop(screen);
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::TSTP)?;
        screen = Screen::take()?;
    }
    drop(screen);
    app.finish_tasks();
    Ok(())
}

fn open(at: usize, name: &str, options: &arguments::Top, sender: &mpsc::Sender<Message>) -> Result<Host> {
    match name.contains("://") {
        true => remote::open(at, name, options.interval, sender.clone()),
        false => local::open_recording(at, name.as_ref(), options.interval, sender.clone()),
    }
}

fn run(screen: &mut Screen, app: &mut App, messages: &Receiver<Message>) -> Result<LoopControl> {
    loop {
        // Over SSH a picture comes in pieces. A terminal that knows these marks shows none until it has all.
        queue!(stdout(), BeginSynchronizedUpdate)?;
        screen.0.draw(|frame| {
            let area = captions::draw(frame, app);
            match app.detail.is_some() {
                true => detail::draw(frame, app, area),
                false => list::draw(frame, app, area),
            }
            dialog::draw(frame, app);
            style::finish(frame.buffer_mut());
        })?;
        execute!(stdout(), EndSynchronizedUpdate)?;
        for message in [messages.recv()?].into_iter().chain(messages.try_iter()) {
            match keys::receive(app, message) {
                LoopControl::GoOn => {}
                outcome => return Ok(outcome),
            }
        }
    }
}
