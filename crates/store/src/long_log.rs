//! Reads a log of any size in bounded memory. Of a long one it keeps the pieces around errors, and the end.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, BufRead, BufReader, Read},
    rc::Rc,
};

use vramscope_analysis::findings::oom::message::{Relevance, relevance};

/// A log up to this size is kept whole.
const WHOLE_BYTES: u64 = 4 << 20;
/// Each piece is kept with the one before and the one after, which have the rest of a traceback.
const PIECE_BYTES: u64 = 16 << 10;
/// So much of a piece is looked at again with the next, in case a message was cut.
const OVERLAP_BYTES: usize = 512;
/// Of each kind, the first so many pieces are kept, and twice as many of the last. With their neighbours, that stays
/// under what `explain` takes.
const KEPT_PIECES: usize = 48;

pub struct Log {
    pub text: String,
    /// Why the end could not be read, as with a compressed log that is still being written.
    pub fault: Option<io::Error>,
}

type Piece = (usize, Rc<[u8]>);

#[derive(Default)]
struct Kept {
    first: Vec<Piece>,
    last: VecDeque<Piece>,
}

impl Kept {
    fn add(&mut self, pieces: impl Iterator<Item = Piece>) {
        for piece in pieces {
            if self.last.back().or(self.first.last()).is_some_and(|newest| newest.0 >= piece.0) {
                continue;
            } else if self.first.len() < 3 * KEPT_PIECES {
                self.first.push(piece);
                continue;
            }
            self.last.push_back(piece);
            if self.last.len() > 6 * KEPT_PIECES {
                self.last.pop_front();
            }
        }
    }
}

/// A checkpoint beside the logs may have a hundred gigabytes.
fn is_binary(start: &[u8]) -> bool {
    start.utf8_chunks().map(|chunk| chunk.invalid().len()).sum::<usize>() > start.len() / 5
}

/// `None` for a long file that is not text.
pub fn read(mut source: impl Read) -> Option<Log> {
    let mut start = Vec::new();
    let fault = source.by_ref().take(WHOLE_BYTES).read_to_end(&mut start).err();
    if fault.is_some() || (start.len() as u64) < WHOLE_BYTES {
        return Some(Log { text: String::from_utf8_lossy(&start).into(), fault });
    } else if is_binary(&start) {
        return None;
    }
    let mut source = BufReader::new(io::Cursor::new(start).chain(source));
    let (mut memory, mut other) = (Kept::default(), Kept::default());
    let (mut before, mut found_before, mut fault) = (None::<Piece>, None, None);
    let mut end = VecDeque::new();
    for number in 0.. {
        let mut bytes = Vec::new();
        let read = source.by_ref().take(PIECE_BYTES - 2048).read_to_end(&mut bytes);
        fault = read.and_then(|_| source.by_ref().take(2048).read_until(b'\n', &mut bytes)).err();
        if bytes.is_empty() {
            break;
        }
        let overlap = before.as_ref().map_or(&[][..], |(_, last)| &last[last.len().saturating_sub(OVERLAP_BYTES)..]);
        let (found, piece) = (relevance(&[overlap, &bytes].concat()), (number, Rc::from(bytes)));
        for (kept, kind) in [(&mut memory, Relevance::GpuMemory), (&mut other, Relevance::OtherError)] {
            if [found, found_before].contains(&Some(kind)) {
                kept.add(before.iter().chain([&piece]).cloned());
            }
        }
        end.push_back(piece.clone());
        end.drain(..end.len().saturating_sub(4));
        (before, found_before) = (Some(piece), found);
        if fault.is_some() {
            break;
        }
    }
    let pieces = [memory, other].into_iter().flat_map(|kept| kept.first.into_iter().chain(kept.last)).chain(end);
    let (mut bytes, mut next) = (Vec::new(), 0);
    for (number, piece) in BTreeMap::from_iter(pieces) {
        bytes.extend((number != next).then_some(b'\n'));
        bytes.extend(&*piece);
        next = number + 1;
    }
    // Not `from_utf8_lossy`, whose replacements are longer than the bytes that they stand for.
    Some(Log { text: bytes.utf8_chunks().map(|chunk| chunk.valid()).collect(), fault })
}
