//! `vramscope explain`.

use std::{
    fs::File,
    io::{IsTerminal, Read, stdin},
    path::Path,
};

use anyhow::{Context, Result};
use vramscope_analysis::advice::ANY_SHELL;
use vramscope_analysis::findings::oom::message;

use crate::output::{self, remark, say};

pub fn explain(file: Option<&Path>, json: bool) -> Result<()> {
    let (mut pasted, most) = (Vec::new(), message::MAX_BYTES as u64 + 1);
    if let Some(path) = file.filter(|path| *path != "-") {
        let read = File::open(path).and_then(|file| file.take(most).read_to_end(&mut pasted));
        read.with_context(|| {
            format!("Cannot read {}. Give a log file, or send the message to standard input", path.display())
        })?;
    } else {
        if stdin().is_terminal() {
            remark("Paste the message, then press Enter and Ctrl-D.");
        }
        stdin().take(most).read_to_end(&mut pasted)?;
    }
    let finding = message::explain(&String::from_utf8_lossy(&pasted))?;
    if json {
        output::json(&finding)
    } else {
        vramscope_render::finding::lines(&finding, &[], &ANY_SHELL).into_iter().for_each(say)
    }
    Ok(())
}
