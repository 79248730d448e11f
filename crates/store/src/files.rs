//! Opens what people have: a snapshot, PyTorch's page of one, a recording or a log, plain or compressed, under any name.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result};
use base64::{prelude::BASE64_STANDARD, read::DecoderReader};
use bzip2::bufread::MultiBzDecoder;
use flate2::{CrcReader, bufread::MultiGzDecoder};
use liblzma::{
    bufread::XzDecoder,
    stream::{CONCATENATED, Stream},
};
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};
use vramscope_analysis::{
    findings::oom::message,
    report::snapshot_report,
    snapshot::{self, Trace, pickle::Fault},
};
use vramscope_protocol::{finding::Finding, report::Report};

use crate::{
    long_log::{self, Log},
    recording::{self, Recording},
};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const XZ_MAGIC: &[u8] = b"\xfd7zXZ\0";
const BZIP2_MAGIC: &[u8] = b"BZh";
const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";
/// Of protocol 2 and later.
const PICKLE_MAGIC: &[u8] = b"\x80";
/// In the HTML that `torch.cuda._memory_viz` writes, the pickle comes after this, and ends at the next quotation mark.
const EMBEDDED_MAGIC: &[u8] = br#""base64": ""#;
/// Enough to have the first record of a recording, or all that comes before a page's pickle.
const HEAD_BYTES: usize = 64 << 10;
/// After a pickle's end. No more than this counts towards its checksum.
const MAX_TRAILING_BYTES: u64 = 16 << 20;
/// Four times what `xz -9` needs.
const XZ_MEMORY_BYTES: u64 = 256 << 20;

pub struct Analysed {
    pub checksum: String,
    pub report: Report,
    pub traces: Vec<Trace>,
}

pub enum Contents {
    Snapshot(Analysed),
    Recording(Recording),
    /// A text with an error in it: the verdict, and all that matters of the text.
    Log(Box<Finding>, String),
}

/// The first bytes, and a reader that still has them. A fault is met where it lies, since a cut recording opens up to there.
fn peek<R: Read>(mut source: R) -> (Vec<u8>, impl BufRead) {
    let mut head = Vec::new();
    let fault = FaultOnce(source.by_ref().take(HEAD_BYTES as u64).read_to_end(&mut head).err());
    (head.clone(), BufReader::with_capacity(64 << 10, io::Cursor::new(head).chain(fault).chain(source)))
}

struct FaultOnce(Option<io::Error>);

impl Read for FaultOnce {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.take().map_or(Ok(0), Err)
    }
}

pub fn unpack<'a>(source: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let (head, source) = peek(source);
    Ok(if head.starts_with(GZIP_MAGIC) {
        Box::new(MultiGzDecoder::new(source))
    } else if head.starts_with(XZ_MAGIC) {
        Box::new(XzDecoder::new_stream(source, Stream::new_stream_decoder(XZ_MEMORY_BYTES, CONCATENATED)?))
    } else if head.starts_with(BZIP2_MAGIC) {
        Box::new(MultiBzDecoder::new(source))
    } else if head.starts_with(ZSTD_MAGIC) {
        Box::new(ZstdFrames(Some(StreamingDecoder::new(source)?)))
    } else {
        Box::new(source)
    })
}

/// An error's text goes on from the file's name.
pub fn read(name: &str, source: impl Read) -> Result<Contents> {
    let (head, mut unpacked) = peek(unpack(source)?);
    if head.is_empty() {
        unpacked.fill_buf().map_err(Fault::Unreadable)?;
    }
    if head.starts_with(PICKLE_MAGIC) {
        read_snapshot(name, unpacked)
    } else if recording::is_start(&head) {
        recording::read(unpacked).map(Contents::Recording)
    } else if let Some(at) = head.windows(EMBEDDED_MAGIC.len()).position(|bytes| bytes == EMBEDDED_MAGIC) {
        unpacked.read_exact(&mut vec![0; at + EMBEDDED_MAGIC.len()])?;
        read_snapshot(name, DecoderReader::new(UpToQuote(unpacked), &BASE64_STANDARD))
    } else {
        read_log(unpacked)
    }
}

fn read_snapshot(name: &str, pickle: impl Read) -> Result<Contents> {
    let mut counted = CrcReader::new(pickle);
    let mut snapshot = snapshot::read(&mut counted)?;
    // How far the reader went past the pickle's end depends on the pieces in which the file came.
    let _ = io::copy(&mut counted.by_ref().take(MAX_TRAILING_BYTES), &mut io::sink());
    let checksum = format!("{:08x}{:08x}", counted.crc().sum(), counted.crc().amount());
    let (notes, traces) = (std::mem::take(&mut snapshot.notes), Trace::all(snapshot));
    Ok(Contents::Snapshot(Analysed { checksum, report: snapshot_report(name.into(), &traces, notes), traces }))
}

fn read_log(source: impl Read) -> Result<Contents> {
    let neither = format!("is not a recording or a snapshot (a pickle of protocol 2 to 5). {}", recording::HOW);
    let Some(Log { text, fault }) = long_log::read(source) else { return Err(NotText).context(neither) };
    match (message::explain(&text), fault) {
        (Ok(finding), _) => Ok(Contents::Log(finding.into(), text)),
        (Err(_), Some(fault)) => Err(Fault::Unreadable(fault).into()),
        (Err(_), None) if text.contains("<html") => Err(NoSnapshotInPage.into()),
        (Err(problem), None) => Err(anyhow::Error::new(problem).context(format!("{neither} If it is a log"))),
    }
}

/// Whether `read` failed on a file that was meant to be read, and not on a file of another kind.
pub fn is_damage(error: &anyhow::Error) -> bool {
    let is_foreign =
        |fault: &Fault| matches!(fault, Fault::Callable(_) | Fault::NoSegments | Fault::Foreign | Fault::TooDeep);
    error.downcast_ref().map_or_else(|| !error.is::<NoSnapshotInPage>(), |fault| !is_foreign(fault))
}

#[derive(Debug, thiserror::Error)]
#[error(
    "is a web page with no snapshot in it. PyTorch's `trace_plot` and `segment_plot` contain a snapshot, but its \
     profiler's memory timeline is only a picture. Make a snapshot with torch.cuda.memory._dump_snapshot(FILE)."
)]
struct NoSnapshotInPage;

#[derive(Debug, thiserror::Error)]
#[error("It is not text either.")]
pub struct NotText;

/// The library reads one frame, and a log that was appended to has several.
struct ZstdFrames<R: BufRead>(Option<StreamingDecoder<R, FrameDecoder>>);

impl<R: BufRead> Read for ZstdFrames<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while let Some(frame) = self.0.as_mut().filter(|_| !into.is_empty()) {
            match frame.read(into)? {
                0 if frame.get_mut().fill_buf()?.is_empty() => break,
                0 => {
                    let next = self.0.take().map(|frame| StreamingDecoder::new(frame.into_inner()));
                    self.0 = next.transpose().map_err(io::Error::other)?;
                }
                length => return Ok(length),
            }
        }
        Ok(0)
    }
}

/// Ends where a JSON string does.
struct UpToQuote<R>(R);

impl<R: BufRead> Read for UpToQuote<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let ready = self.0.fill_buf()?;
        let length = ready.iter().take(into.len()).take_while(|byte| **byte != b'"').count();
        self.0.read(&mut into[..length])
    }
}
