//! `vramscope attach`: one silent request on a kernel's shell channel, which loads the probe by path.
//!
//! The control channel would not wait for a running cell, but a request there can get a busy kernel culled.

use std::{fs, io::ErrorKind, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use hmac::{Hmac, KeyInit, Mac};
use serde::Deserialize;
use serde_json::{Value, json};
use vramscope_host::package;
use vramscope_protocol::{problem::Problem, process::Process};
use vramscope_render::process::ProcessText;
use vramscope_system::names;
use zeromq::{DealerSocket, Socket, SocketRecv, SocketSend, ZmqMessage};

use crate::{
    output,
    output::{remark, say},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_PERIOD: Duration = Duration::from_secs(1);
const DELIMITER: &str = "<IDS|MSG>";

#[derive(Deserialize)]
struct Connection {
    transport: String,
    ip: String,
    shell_port: u16,
    key: String,
    curve_publickey: Option<String>,
}

pub fn attach(pid: u32, as_json: bool) -> Result<()> {
    let mut target = super::find(pid)?;
    let was_attached = target.process.attached;
    if !was_attached {
        target.check_permission()?;
        let package = package::folder()?;
        let by_hand = format!("Run this in a cell instead: {}", package::load(&package));
        let connection = connection(&target.process).map_err(|error| match error.is::<Problem>() {
            true => error,
            false => anyhow!("{error:#}. {by_hand}"),
        })?;
        let unreadable = json!(format!("It cannot read {package}. Install vramscope where it can."));
        let expression = package::loader(&package, &unreadable.to_string());
        let failure = super::runtime()?.block_on(evaluate(&connection, &expression, &target.process))?;
        if !failure.is_empty() {
            bail!("The kernel could not load the probe. {failure}");
        }
        target = super::find(pid)?;
        if !target.process.attached {
            bail!(
                "The kernel has a probe, but in another run directory. Give vramscope the kernel's VRAMSCOPE_RUN_DIR."
            );
        }
    }
    match as_json {
        true => output::json(&target.process),
        false => say(format!(
            "PID {pid} ({}) has a probe{}.",
            target.process.name,
            if was_attached { " already" } else { " now" }
        )),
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
    if !names::is_kernel(&arguments) {
        bail!(Problem::refused(format!(
            "PID {pid} is not a Jupyter kernel, so it cannot be attached to. {}",
            process.how_to_attach()
        )));
    }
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
async fn evaluate(connection: &Connection, expression: &str, process: &Process) -> Result<String> {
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
            "The kernel does not answer at {endpoint}. It may be stopped, or in a container: attach from inside that."
        )
    })?;
    let mut has_told = false;
    loop {
        socket.send(request(&connection.key, expression)?).await?;
        let reply = loop {
            match tokio::time::timeout(POLL_PERIOD, socket.recv()).await {
                Ok(Ok(reply)) => break reply,
                _ if vramscope_system::identify(process.pid) != Some(process.id) => {
                    bail!("PID {} has exited.", process.pid)
                }
                Ok(Err(error)) => bail!("The kernel hung up: {error}. Try again."),
                Err(_) if !std::mem::replace(&mut has_told, true) => remark("Waiting for the running cell to finish."),
                Err(_) => {}
            }
        };
        let content = reply
            .iter()
            .skip_while(|frame| **frame != DELIMITER)
            .nth(5)
            .context("The kernel's reply is incomplete.")?;
        let content: Value = serde_json::from_slice(content)?;
        // When a cell fails, the kernel aborts whatever was queued behind it.
        if content["status"] == "aborted" {
            tokio::time::sleep(POLL_PERIOD / 10).await;
            continue;
        }
        let result = &content["user_expressions"]["probe"];
        let shown = result["data"]["text/plain"].as_str().map(|text| text.trim_matches(['\'', '"']).to_owned());
        return Ok(shown.unwrap_or_else(|| format!("It said {}: {}", result["ename"], result["evalue"])));
    }
}

fn request(key: &str, expression: &str) -> Result<ZmqMessage> {
    let id = uuid::Uuid::new_v4().to_string();
    let date = humantime::format_rfc3339(std::time::SystemTime::now()).to_string();
    let header = json!({"msg_id": id, "session": id, "username": "vramscope", "date": date, "msg_type": "execute_request", "version": "5.3"});
    let content = json!({
        "code": "", "silent": true, "store_history": false, "allow_stdin": false, "stop_on_error": false,
        "user_expressions": {"probe": expression},
    });
    let parts = [header, json!({}), json!({}), content].map(|part| part.to_string());
    let digest = Hmac::<sha2::Sha256>::new_from_slice(key.as_bytes())?.chain_update(parts.concat()).finalize();
    let signature = if key.is_empty() { String::new() } else { hex::encode(digest.into_bytes()) };
    let mut message = ZmqMessage::from(DELIMITER);
    [signature].into_iter().chain(parts).for_each(|frame| message.push_back(frame.into()));
    Ok(message)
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
