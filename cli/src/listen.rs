//! Starts the server: its port, its token, and the address that it prints.

use std::{
    env,
    fs::{self, OpenOptions},
    io::{ErrorKind, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, bail};
use vramscope_server::{
    http::{self, access::Access, snapshots::SnapshotStore},
    hub::Hub,
};
use vramscope_store::history::History;
use vramscope_system::datadir;

use crate::{
    arguments::Listen,
    output::{remark, say},
};

const DEFAULT_PORT: u16 = 8642;
/// How many ports from the default on are tried. Each user of a shared host may have a server.
const PORT_TRIES: u16 = 100;
const URL_UNSAFE: &percent_encoding::AsciiSet =
    &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub fn run(
    (hub, history, snapshots): (Arc<Hub>, History, SnapshotStore),
    listener: TcpListener,
    listen: &Listen,
    token: String,
    then: impl FnOnce(&str),
) -> Result<()> {
    let bound = listener.local_addr()?;
    let shown = if bound.ip().is_unspecified() { SocketAddr::from((Ipv4Addr::LOCALHOST, bound.port())) } else { bound };
    let url = format!("http://{shown}/#token={}", percent_encoding::utf8_percent_encode(&token, URL_UNSAFE));
    let router =
        http::router(hub, history, snapshots, Access::new(token, bound.ip(), &listen.host, &listen.allow_host)?);
    say(format!("vramscope is at {url}"));
    if !bound.ip().is_loopback() {
        say("The server can be reached from other machines, and the token is sent unencrypted. Put the server behind \
             a TLS proxy.");
    } else if let Some(command) = env::var("SSH_CONNECTION").ok().and_then(|connection| tunnel(&connection, bound)) {
        say(format!("To connect from your own machine, run this there: {command}"));
    }
    then(&url);
    Ok(http::serve(listener, router)?)
}

pub fn bind(listen: &Listen) -> Result<TcpListener> {
    let host = listen.host.trim().trim_matches(['[', ']']);
    let ports = listen.port.map_or(DEFAULT_PORT..=DEFAULT_PORT + PORT_TRIES, |port| port..=port);
    for port in ports.clone() {
        match TcpListener::bind((host, port)) {
            Ok(listener) => {
                if port != *ports.start() {
                    remark(format!("Port {DEFAULT_PORT} is taken, so this server uses {port}."));
                }
                return Ok(listener);
            }
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            Err(error) => bail!("Cannot listen on {host:?}, port {port}: {error}. Choose another --host or --port."),
        }
    }
    bail!("Port {} is taken. Choose another with --port, or use `--port 0` for any free port.", ports.start())
}

/// `connection` is SSH_CONNECTION: the client's address and port, then the server's.
fn tunnel(connection: &str, bound: SocketAddr) -> Option<String> {
    let [_, _, server, ssh_port] = connection.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let user = env::var("USER").map(|user| format!("{user}@")).unwrap_or_default();
    let ssh_port = if ssh_port == "22" { String::new() } else { format!("-p {ssh_port} ") };
    Some(format!("ssh -N -L {}:{bound} {ssh_port}{user}{server}", bound.port()))
}

pub fn token(data_dir: Option<&Path>) -> Result<String> {
    let made = uuid::Uuid::new_v4().simple().to_string();
    let (source, token) = match (env::var_os("VRAMSCOPE_TOKEN").filter(|given| !given.is_empty()), data_dir) {
        (Some(given), _) => ("VRAMSCOPE_TOKEN".into(), given.to_string_lossy().into_owned()),
        (None, Some(folder)) => {
            let kept = keep(folder, &made)
                .with_context(|| format!("Cannot keep a token in {}. Choose another --data-dir", folder.display()));
            (folder.join("token").display().to_string(), kept?)
        }
        (None, None) => return Ok(made),
    };
    let token = token.trim();
    if token.is_empty() || !token.chars().all(|c| c.is_ascii_graphic()) {
        bail!("{source} cannot be sent in a header. Use ASCII letters, digits and punctuation, with no spaces.");
    }
    Ok(token.into())
}

/// The token that `folder` has, which is `made` if it had none.
fn keep(folder: &Path, made: &str) -> std::io::Result<String> {
    datadir::make(folder)?;
    match OpenOptions::new().write(true).create_new(true).mode(0o600).open(folder.join("token")) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => fs::read_to_string(folder.join("token")),
        file => writeln!(file?, "{made}").map(|()| made.into()),
    }
}
