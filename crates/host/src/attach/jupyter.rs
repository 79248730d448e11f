//! Loads the probe into a running Jupyter kernel, with one silent request on its shell channel.
//!
//! The control channel would not wait for a running cell, but a request there can get a busy kernel culled.

use std::{fs, io::ErrorKind, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use jupyter_zmq_client::{
    ClientShellConnection, ExecuteReply, ExecuteRequest, ExpressionResult, JupyterMessageContent, ReplyStatus,
};
use serde::Deserialize;
use vramscope_protocol::process::Process;
use vramscope_system::names;
use zeromq::{DealerSocket, Socket};

use crate::package;

/// The name under which the kernel returns the expression's value.
const RESULT_NAME: &str = "probe";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A kernel that has not answered after this long counts as busy.
const POLL_PERIOD: Duration = Duration::from_millis(400);

#[derive(Deserialize)]
struct Connection {
    transport: String,
    ip: String,
    shell_port: u16,
    key: String,
    curve_publickey: Option<String>,
}

/// `on_busy` is called once if the kernel is running a cell. Unless it has loaded the probe itself, that must end first.
pub fn load_probe(process: &Process, package: &str, on_busy: impl FnOnce() -> bool) -> Result<()> {
    let by_hand = format!("Run this in a cell instead: {}", package::load(package));
    let connection = connection(process).map_err(|error| anyhow!("{error:#}. {by_hand}"))?;
    let unreadable = serde_json::json!(format!(
        "The kernel cannot read {package}. Install vramscope in a folder that the kernel can read."
    ));
    let expression = package::loader(package, &unreadable.to_string());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let failure = runtime.block_on(evaluate(&connection, &expression, process, on_busy))?;
    if !failure.is_empty() {
        bail!("The kernel could not load the probe. {failure}");
    }
    Ok(())
}

/// The connection file that a kernel's command line names.
fn connection_file(arguments: &[String]) -> Option<&str> {
    let is_flag = |flag: &str| ["-f", "--f"].contains(&flag) || flag.ends_with(".connection_file");
    let named = arguments.iter().enumerate().find_map(|(at, word)| match word.split_once('=') {
        Some((flag, path)) => is_flag(flag).then_some(path),
        None => arguments.get(at + 1).filter(|_| is_flag(word)).map(String::as_str),
    });
    named.map(|path| path.trim_matches(['"', '\'']))
}

fn connection(process: &Process) -> Result<Connection> {
    let (pid, arguments) = (process.pid, names::arguments(process.pid));
    let named = connection_file(&arguments).context("The kernel's command line names no connection file")?;
    let base = if Path::new(named).is_absolute() { "root" } else { "cwd" };
    let text = fs::read(format!("/proc/{pid}/{base}/{named}")).map_err(|error| match error.kind() {
        ErrorKind::NotFound => anyhow!("The kernel's connection file {named} has been deleted"),
        _ => anyhow!("The kernel's connection file {named} cannot be read: {error}"),
    })?;
    let connection: Connection =
        serde_json::from_slice(&text).with_context(|| format!("The connection file {named} is damaged"))?;
    if connection.curve_publickey.is_some() {
        bail!("The kernel's channels are encrypted");
    }
    Ok(connection)
}

/// Evaluates an expression whose value is a string, leaving no trace in the kernel's history or namespace.
async fn evaluate(
    connection: &Connection,
    expression: &str,
    process: &Process,
    on_busy: impl FnOnce() -> bool,
) -> Result<String> {
    let Connection { ip, shell_port, .. } = connection;
    let endpoint = match (connection.transport.as_str(), ip.as_str()) {
        ("ipc", _) if ip.starts_with('/') => format!("ipc://{ip}-{shell_port}"),
        ("ipc", _) => format!("ipc:///proc/{}/cwd/{ip}-{shell_port}", process.pid),
        (_, "0.0.0.0" | "*" | "") => format!("tcp://127.0.0.1:{shell_port}"),
        _ => format!("tcp://{ip}:{shell_port}"),
    };
    let mut socket = DealerSocket::new();
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, socket.connect(&endpoint)).await;
    connected.ok().and_then(Result::ok).with_context(|| {
        format!(
            "The kernel does not answer at {endpoint}. The kernel may be stopped. If it is in a container, attach \
             from inside the container."
        )
    })?;
    let mut shell = ClientShellConnection::new(socket, &connection.key, &uuid::Uuid::new_v4().to_string());
    let request = ExecuteRequest {
        code: String::new(),
        silent: true,
        store_history: false,
        allow_stdin: false,
        stop_on_error: false,
        user_expressions: Some([(RESULT_NAME.into(), expression.into())].into()),
    };
    let mut on_busy = Some(on_busy);
    loop {
        shell.send(request.clone().into()).await?;
        let message = loop {
            match tokio::time::timeout(POLL_PERIOD, shell.read()).await {
                Ok(Ok(message)) => break message,
                _ if !vramscope_system::is_alive(process.id) => bail!("PID {} has exited.", process.pid),
                Ok(Err(error)) => bail!("The kernel closed the connection: {error}. Try again."),
                Err(_) => {
                    if on_busy.take().is_some_and(|load| load()) {
                        return Ok(String::new());
                    }
                }
            }
        };
        let JupyterMessageContent::ExecuteReply(reply) = message.content else {
            bail!("The kernel's reply is incomplete.")
        };
        // When a cell fails, the kernel aborts whatever was queued behind it.
        if reply.status != ReplyStatus::Aborted {
            return Ok(value_of(reply));
        }
        tokio::time::sleep(POLL_PERIOD / 4).await;
    }
}

/// The string that the expression gave, or else what went wrong.
fn value_of(reply: ExecuteReply) -> String {
    match reply.user_expressions.unwrap_or_default().remove(RESULT_NAME) {
        Some(ExpressionResult::Ok { data, .. }) => {
            let shown = &serde_json::json!(data)["text/plain"];
            shown.as_str().unwrap_or("The kernel's reply has no text.").trim_matches(['\'', '"']).into()
        }
        Some(ExpressionResult::Error { ename, evalue, .. }) => format!("The kernel raised {ename}: {evalue}"),
        None => "The kernel did not evaluate the request.".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connection_files_are_found_as_each_launcher_names_them() {
        for given in
            [&["-f", "/a b/k.json"][..], &["--f=\"/a b/k.json\""], &["--IPKernelApp.connection_file=/a b/k.json"]]
        {
            let arguments: Vec<String> =
                ["python", "-m", "ipykernel"].iter().chain(given).map(|word| word.to_string()).collect();
            assert_eq!(connection_file(&arguments), Some("/a b/k.json"));
        }
    }
}
