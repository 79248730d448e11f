//! `vramscope serve`.

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use vramscope_protocol::rescue::{RescueLevel, RescueSettings};
use vramscope_server::{
    http::{access::look_only_token, snapshots::SnapshotStore},
    hub::Hub,
};
use vramscope_store::history::History;

use crate::{
    arguments,
    listen::{bind, run, token},
    output::say,
};

pub fn serve(options: arguments::Serve) -> Result<()> {
    // It keeps a socket open for each probe and each viewer, and 1,024 is the usual soft limit.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let token = token(options.data_dir.as_deref())?;
    let listener = bind(&options.listen)?;
    let hub = Hub::watch(options.read_only);
    let history = History::new(options.data_dir.as_deref());
    tracing_subscriber::fmt().with_target(false).with_writer(std::io::stderr).log_internal_errors(false).init();
    if options.history_limit > 0 {
        hub.keep_history(history.clone(), options.history_limit);
    }
    if let Some(rescue) = options.rescue.filter(|level| *level != RescueLevel::Off) {
        let settings = RescueSettings { rescue, idle_seconds: options.idle, ..RescueSettings::default() };
        vramscope_server::rescuer::start(hub.clone(), history.clone(), settings);
    }
    if options.supervised {
        let hub = hub.clone();
        std::thread::spawn(move || {
            for line in std::io::stdin().lines().map_while(Result::ok) {
                hub.shared().new_kernel_names = serde_json::from_str(&line).ok();
            }
            std::process::exit(0)
        });
    }
    let notice = hub.shared().live.host_state.hello.notice.clone();
    let replays = |notice| {
        format!(
            "{notice} The page lists this machine's probes or, if there are none, replays a recording from a real GPU."
        )
    };
    let looking = look_only_token(&token);
    let greet = |_: &str| {
        if let Some(notice) = notice.map(replays) {
            say(notice);
        }
        say(format!("Look-only token, for example for Prometheus: {looking}"));
    };
    run((hub, history, SnapshotStore::default()), listener, &options.listen, token, greet)
}
