//! Opens what people have: a snapshot or a recording, plain, gzipped or in xz, under any name.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::Result;
use flate2::bufread::MultiGzDecoder;
use liblzma::{
    bufread::XzDecoder,
    stream::{CONCATENATED, Stream},
};
use vramscope_analysis::{
    report::snapshot_report,
    snapshot::{self, Trace, pickle::Fault},
};
use vramscope_protocol::report::Report;

use crate::recording::{self, Recording};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const XZ_MAGIC: &[u8] = b"\xfd7zXZ\0";
/// Of protocol 2 and later.
const PICKLE_MAGIC: &[u8] = b"\x80";
/// Four times what `xz -9` needs.
const XZ_MEMORY_BYTES: u64 = 256 << 20;

pub struct Analysed {
    pub report: Report,
    pub traces: Vec<Trace>,
}

pub enum Contents {
    Snapshot(Analysed),
    Recording(Recording),
}

/// The first bytes, and a reader that still has them.
fn peek<R: Read>(mut source: R) -> io::Result<(Vec<u8>, impl BufRead)> {
    let mut head = Vec::new();
    source.by_ref().take(XZ_MAGIC.len() as u64).read_to_end(&mut head)?;
    Ok((head.clone(), BufReader::with_capacity(64 << 10, io::Cursor::new(head).chain(source))))
}

/// An error's text goes on from the file's name.
pub fn read(name: &str, source: impl Read) -> Result<Contents> {
    let (head, source) = peek(source).map_err(Fault::Unreadable)?;
    let unpacked: Box<dyn Read> = match () {
        _ if head.starts_with(GZIP_MAGIC) => Box::new(MultiGzDecoder::new(source)),
        _ if head.starts_with(XZ_MAGIC) => {
            Box::new(XzDecoder::new_stream(source, Stream::new_stream_decoder(XZ_MEMORY_BYTES, CONCATENATED)?))
        }
        _ => Box::new(source),
    };
    let (head, unpacked) = peek(unpacked).map_err(Fault::Unreadable)?;
    if !head.starts_with(PICKLE_MAGIC) {
        return recording::read(unpacked).map(Contents::Recording);
    }
    let mut snapshot = snapshot::read(unpacked)?;
    let (notes, traces) = (std::mem::take(&mut snapshot.notes), Trace::all(snapshot));
    Ok(Contents::Snapshot(Analysed { report: snapshot_report(name.into(), &traces, notes), traces }))
}
