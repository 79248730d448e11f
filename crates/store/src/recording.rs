//! Recordings: the record stream as JSON lines, plain or gzipped.

use std::{
    fs::OpenOptions,
    io::{self, BufReader, BufWriter, ErrorKind, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use anyhow::{Result, anyhow, bail};
use flate2::{Compression, write::GzEncoder};
use vramscope_protocol::{
    record::{FORMAT_VERSION, Record},
    text::size,
};

/// Unpacked. The page holds all of a recording, and a browser tab holds little more than this.
const MAX_BYTES: u64 = 512 << 20;
pub const HOW: &str = "Make one with `vramscope record FILE`, or with torch.cuda.memory._dump_snapshot(FILE).";

pub struct Recording {
    pub records: Vec<Record>,
    /// It ends in the middle of a record, as when its recorder was killed.
    pub is_cut_short: bool,
}

/// A session on a real GPU, for machines that have none.
pub fn demo() -> Result<Recording> {
    read(flate2::read::GzDecoder::new(&include_bytes!("../demo/story.jsonl.gz")[..]))
}

/// Whether a file that starts so is for `read`. A container's log is JSON lines too.
pub fn is_start(head: &[u8]) -> bool {
    let first = serde_json::Deserializer::from_slice(head).into_iter().next();
    matches!(first, None | Some(Ok(Record::Hello(_))))
}

/// An error's text goes on from the file's name.
pub fn read(unpacked: impl Read) -> Result<Recording> {
    let mut limited = BufReader::new(unpacked.take(MAX_BYTES + 1));
    let mut recording = Recording { records: Vec::new(), is_cut_short: false };
    let mut stream = serde_json::Deserializer::from_reader(&mut limited).into_iter::<Record>();
    match stream.next() {
        Some(Ok(Record::Hello(hello))) if (1..=FORMAT_VERSION).contains(&hello.format_version) => {
            recording.records.push(Record::Hello(hello));
        }
        Some(Ok(Record::Hello(hello))) => {
            bail!(
                "has format version {}, but this vramscope reads up to {FORMAT_VERSION}. Upgrade vramscope.",
                hello.format_version
            )
        }
        None => bail!("is empty, and should be a recording or a snapshot. {HOW}"),
        _ => bail!("does not start like a recording. {HOW}"),
    }
    for record in stream {
        match record {
            Ok(record) => recording.records.push(record),
            Err(error) if error.is_eof() || error.io_error_kind() == Some(ErrorKind::UnexpectedEof) => {
                recording.is_cut_short = true;
                break;
            }
            Err(error) => bail!(
                "is damaged after record {}: {error}. Remove that line to open the rest.",
                recording.records.len()
            ),
        }
    }
    if limited.get_ref().limit() == 0 {
        bail!(
            "is over the limit of {} unpacked. Cut the file with `head -c`, and open the first part.",
            size(MAX_BYTES)
        );
    }
    if !recording.records.iter().any(|record| matches!(record, Record::State(_))) {
        bail!("ends before its first sample. Record again.");
    }
    Ok(recording)
}

pub struct Writer {
    sink: Box<dyn Write>,
    bytes: u64,
}

impl Writer {
    pub fn create(path: &Path) -> Result<Self> {
        // Command lines and variables' names are in it.
        let file =
            OpenOptions::new().write(true).create_new(true).mode(0o600).open(path).map_err(|error| {
                match error.kind() {
                    ErrorKind::AlreadyExists => {
                        anyhow!("{} exists already. Remove it, or choose another name.", path.display())
                    }
                    _ => anyhow!("Cannot write {}: {error}. Choose another path.", path.display()),
                }
            })?;
        let sink: Box<dyn Write> = match path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gz")) {
            true => Box::new(GzEncoder::new(file, Compression::default())),
            false => Box::new(BufWriter::new(file)),
        };
        Ok(Self { sink, bytes: 0 })
    }

    /// Fails with `FileTooLarge` before the recording outgrows what can be opened.
    pub fn write(&mut self, record: &Record) -> io::Result<()> {
        let line = record.to_json();
        self.bytes += line.len() as u64 + 1;
        if self.bytes > MAX_BYTES {
            return Err(io::Error::new(
                ErrorKind::FileTooLarge,
                format!("a recording can be at most {}", size(MAX_BYTES)),
            ));
        }
        writeln!(self.sink, "{line}")
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}
