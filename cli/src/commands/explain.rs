//! `vramscope explain`.

use std::{
    fs::File,
    io::{IsTerminal, Read, stdin},
    path::Path,
};

use anyhow::{Context, Result};
use vramscope_analysis::advice::ANY_SHELL;
use vramscope_analysis::findings::oom::message;
use vramscope_store::{
    files,
    long_log::{self, Log},
};

use crate::output::{self, remark, say};

pub fn explain(file: Option<&Path>, json: bool) -> Result<()> {
    let name = file.filter(|path| *path != "-");
    let unreadable = || {
        let name = name.map_or("standard input".into(), Path::to_string_lossy);
        format!("Cannot read {name}. Give a log file, or send the message to standard input")
    };
    let source: Box<dyn Read> = match name {
        Some(path) => Box::new(File::open(path).with_context(unreadable)?),
        None => {
            if stdin().is_terminal() {
                remark("Paste the message, then press Enter and Ctrl-D.");
            }
            Box::new(stdin())
        }
    };
    let log = long_log::read(files::unpack(source).with_context(unreadable)?);
    let Log { text, fault } = log.context("This is not text. For a snapshot, run `vramscope report`.")?;
    let finding = match (message::explain(&text), fault) {
        (Err(_), Some(fault)) => return Err(fault).with_context(unreadable),
        (verdict, _) => verdict?,
    };
    if json {
        output::json(&finding)
    } else {
        vramscope_render::finding::lines(&finding, &[], &ANY_SHELL).into_iter().for_each(say)
    }
    Ok(())
}
