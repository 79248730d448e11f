//! A server on another host, reached by the link that it printed.

use std::{
    cell::RefCell,
    net::{TcpStream, ToSocketAddrs},
    sync::{Arc, mpsc::Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use rustix::process::Signal;
use serde::de::{DeserializeOwned, IgnoredAny};
use tungstenite::{WebSocket, client::IntoClientRequest};
use ureq::http::{Request, Uri};
use vramscope_analysis::stream::follow::{Interruption, StreamUpdate, Transport, follow};
use vramscope_protocol::{
    action::{Action, ActionRequest},
    device::DeviceRef,
    holder::Holders,
    map::Map,
    owner::Owners,
    peak::Peak,
    problem::{Problem, Result},
    process_id::ProcessId,
    record::Record,
};

use super::{
    host::{Feed, Host},
    source::{Message, Source},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than a wait for a step.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(600);
const POLL_PERIOD: Duration = Duration::from_millis(200);
const MAX_ANSWER_BYTES: u64 = 256 << 20;

#[derive(Clone)]
struct Server {
    /// It ends in `/api/v1`.
    base: Uri,
    bearer: String,
    agent: ureq::Agent,
}

impl Server {
    fn call<T: DeserializeOwned>(&self, method: &str, path: &str, body: String) -> Result<T> {
        let send = || -> anyhow::Result<_> {
            let request = Request::builder()
                .method(method)
                .uri(format!("{}/{path}", self.base))
                .header("Authorization", &self.bearer);
            let mut response = self.agent.run(request.body(body)?)?;
            let text = response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec()?;
            Ok(if response.status().is_success() {
                Ok(serde_json::from_slice(&text)?)
            } else {
                Err(serde_json::from_slice(&text)?)
            })
        };
        send().unwrap_or_else(|error| {
            Err(Problem::no_answer(format!("The server did not answer ({error}). Check that the server is running.")))
        })
    }

    fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.call("GET", path, String::new())
    }
}

impl Source for Server {
    fn holders(&self, id: ProcessId, device: Option<DeviceRef>) -> Result<Holders> {
        self.get(&format!(
            "processes/{id}/holders{}",
            device.map(|device| format!("?device={device}")).unwrap_or_default()
        ))
    }

    fn owners(&self, id: ProcessId) -> Result<Owners> {
        self.get(&format!("processes/{id}/owners"))
    }

    fn map(&self, id: ProcessId) -> Result<Map> {
        self.get(&format!("processes/{id}/map"))
    }

    /// A request that is given up on goes on until the server's own limit.
    fn peak(&self, id: ProcessId, go_on: &dyn Fn() -> bool) -> Result<Peak> {
        let server = self.clone();
        let asking = thread::spawn(move || server.call("POST", &format!("processes/{id}/peak"), String::new()));
        while !asking.is_finished() && go_on() {
            thread::sleep(POLL_PERIOD);
        }
        asking
            .is_finished()
            .then(|| asking.join().ok())
            .flatten()
            .unwrap_or_else(|| Err(Problem::refused("The request was cancelled.")))
    }

    fn last_peak(&self, id: ProcessId) -> Result<Peak> {
        self.get(&format!("processes/{id}/peak"))
    }

    fn attach(&self, id: ProcessId) -> Result<()> {
        self.call::<IgnoredAny>("POST", &format!("processes/{id}/attach"), String::new()).map(drop)
    }

    fn act(&self, id: ProcessId, request: ActionRequest, go_on: &dyn Fn(&Action) -> bool) -> Result<Action> {
        let mut action: Action =
            self.call("POST", &format!("processes/{id}/actions"), serde_json::json!(request).to_string())?;
        while !action.state.is_over() {
            thread::sleep(POLL_PERIOD);
            let path = format!("actions/{}", action.id);
            let cancelled = (!go_on(&action)).then(|| self.call("DELETE", &path, String::new()).ok()).flatten();
            action = cancelled.map_or_else(|| self.get(&path), Ok)?;
        }
        action.error.take().map_or(Ok(action), Err)
    }

    fn signal(&self, _: ProcessId, _: Signal) -> Result<()> {
        Err(Problem::refused("Signals cannot be sent through a server. Use Kill, or run `vramscope top` on that host."))
    }
}

/// Each call blocks, so its future is ready at once.
impl Transport for Server {
    type Socket = WebSocket<TcpStream>;

    async fn connect(&self) -> Option<Self::Socket> {
        let mut addresses =
            format!("{}:{}", self.base.host()?, self.base.port_u16().unwrap_or(80)).to_socket_addrs().ok()?;
        let stream = addresses.find_map(|address| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).ok())?;
        stream.set_read_timeout(Some(CONNECT_TIMEOUT)).ok()?;
        let mut request = format!("{}/stream", self.base).replacen("http", "ws", 1).into_client_request().ok()?;
        request.headers_mut().insert("Authorization", self.bearer.parse().ok()?);
        tungstenite::client(request, stream).ok().map(|(socket, _)| socket)
    }

    async fn receive(
        &self,
        socket: &mut Self::Socket,
        timeout: Option<Duration>,
    ) -> std::result::Result<String, Interruption> {
        socket.get_ref().set_read_timeout(timeout).map_err(|_| Interruption::Closed)?;
        match socket.read() {
            Ok(message) => Ok(message.to_text().unwrap_or_default().into()),
            Err(tungstenite::Error::Io(error)) if error.kind() == std::io::ErrorKind::WouldBlock => {
                Err(Interruption::TimedOut)
            }
            Err(_) => Err(Interruption::Closed),
        }
    }

    async fn is_token_refused(&self) -> bool {
        self.get::<IgnoredAny>("devices").is_err_and(|problem| [401, 403].contains(&problem.status))
    }

    async fn sleep(&self, duration: Duration) {
        thread::sleep(duration);
    }
}

pub fn open(at: usize, link: &str, interval: Duration, sender: Sender<Message>) -> anyhow::Result<Host> {
    let (address, fragment) = link.trim().split_once('#').unwrap_or((link.trim(), ""));
    ensure!(
        address.starts_with("http://"),
        "Only http:// links are supported. Make a tunnel with `ssh -L 8642:127.0.0.1:8642 HOST`."
    );
    let token = fragment
        .split('&')
        .find_map(|pair| pair.strip_prefix("token="))
        .map(|it| percent_encoding::percent_decode_str(it).decode_utf8_lossy().into());
    let token = token
        .or_else(|| std::env::var("VRAMSCOPE_TOKEN").ok())
        .context("The link has no token. Give the whole link, or set VRAMSCOPE_TOKEN.")?;
    let base = format!("{}/api/v1", address.trim_end_matches('/'))
        .parse()
        .context("The link is not valid. Give the link that `vramscope serve` printed")?;
    let config = ureq::Agent::config_builder()
        .http_status_as_error(false)
        .proxy(None)
        .max_redirects(0)
        .allow_non_standard_methods(true);
    let agent = config.timeout_connect(Some(CONNECT_TIMEOUT)).timeout_global(Some(ANSWER_TIMEOUT)).build().into();
    let server = Server { base, bearer: format!("Bearer {token}"), agent };
    let mut host = Host::new(Feed::Remote, Some(Arc::new(server.clone())));
    (host.state.hello.host, host.trouble) = (server.base.host().unwrap_or_default().into(), Some("Connecting."));
    thread::spawn(move || {
        // The server sends ten changes a second, which are passed on together.
        let (waiting, mut sent) = (RefCell::new(Vec::new()), Instant::now());
        let on_update = |update| {
            let message = match update {
                StreamUpdate::Connected { hello, first } => {
                    waiting.take();
                    Message::Sample(at, vec![Record::Hello(*hello), first])
                }
                StreamUpdate::Record(record) => {
                    waiting.borrow_mut().push(record);
                    if sent.elapsed() < interval.mul_f32(0.95) {
                        return;
                    }
                    sent = Instant::now();
                    Message::Sample(at, waiting.take())
                }
                StreamUpdate::Recording(records) => Message::Sample(at, records),
                StreamUpdate::Unreachable => {
                    Message::Lost(at, "The server does not answer, so these figures are old. Trying again.")
                }
                StreamUpdate::TokenRefused => {
                    Message::Lost(at, "The server rejected this link. Use the link that the server printed last.")
                }
            };
            let _ = sender.send(message);
        };
        futures_executor::block_on(follow(&server, on_update));
    });
    Ok(host)
}
