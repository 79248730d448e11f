//! Reads a pickle as data. It knows no opcode that names or calls anything, and it does not recurse.
//!
//! The libraries for this format build a tree with a string for every key, which takes more time and memory than
//! Python does. This builds a [`Heap`].

use std::{
    collections::HashMap,
    io::{ErrorKind, Read},
};

use rustc_hash::FxHashMap;

use super::heap::Kind;
pub use super::{
    fault::{Fault, MAX_BYTES, MAX_DEPTH},
    heap::{Heap, Key, Value},
};

const MAX_STRING_BYTES: usize = 16 << 20;
/// What may be built: this much, and so many times what was read. A real snapshot takes about its own size.
const ALLOWANCE: (u64, u64) = (64 << 20, 3);
const CHUNK_BYTES: usize = 256 << 10;
/// Once so many bytes are read, the tables get room for so many values. Room that stays empty takes no RAM, and a table
/// that grows by steps misses out on huge pages.
const LARGE_FILE: (u64, usize) = (2 << 20, 8 << 20);

struct Input<R> {
    source: R,
    buffer: Vec<u8>,
    at: usize,
    /// The bytes before the buffer.
    passed: u64,
}

impl<R: Read> Input<R> {
    fn position(&self) -> u64 {
        self.passed + self.at as u64
    }

    #[inline(always)]
    fn take(&mut self, count: usize) -> Result<&[u8], Fault> {
        if self.buffer.len() - self.at < count {
            self.refill(count)?;
        }
        self.at += count;
        Ok(&self.buffer[self.at - count..self.at])
    }

    /// An unsigned number of `N` bytes.
    #[inline(always)]
    fn number<const N: usize>(&mut self) -> Result<u64, Fault> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(self.take(N)?);
        Ok(u64::from_le_bytes(bytes))
    }

    #[cold]
    fn refill(&mut self, count: usize) -> Result<(), Fault> {
        self.passed += self.buffer.drain(..self.at).len() as u64;
        self.at = 0;
        let read = self.source.by_ref().take(count.max(CHUNK_BYTES) as u64).read_to_end(&mut self.buffer);
        let end = self.passed + self.buffer.len() as u64;
        match read {
            _ if end > MAX_BYTES => Err(Fault::TooLarge),
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(Fault::Unreadable(error)),
            Ok(_) if end == 0 => Err(Fault::Empty),
            _ if self.buffer.len() < count => Err(Fault::Truncated(end)),
            _ => Ok(()),
        }
    }
}

struct Machine<R> {
    input: Input<R>,
    heap: Heap,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
    interned: FxHashMap<Box<[u8]>, Value>,
    /// The last string of up to seven bytes, after its length. PyTorch writes "N/A" anew for every event.
    short_string: Option<(u64, Value)>,
    /// Bytes in strings and in lists' items, which no table's length tells.
    loose_bytes: u64,
}

pub fn load(source: impl Read) -> Result<Heap, Fault> {
    let mut input = Input { source, buffer: Vec::new(), at: 0, passed: 0 };
    if input.number::<1>()? != 0x80 || !(2..=5).contains(&input.number::<1>()?) {
        return Err(Fault::Foreign);
    }
    let mut machine = Machine {
        input,
        heap: Heap::default(),
        stack: Vec::default(),
        marks: Vec::default(),
        memo: Vec::default(),
        interned: HashMap::default(),
        short_string: None,
        loose_bytes: 0,
    };
    let mut has_room = false;
    loop {
        for _ in 0..8 {
            machine.skim();
            if let Some(root) = machine.step()? {
                // A compressed file's checksum comes after the pickle's end.
                std::io::copy(&mut machine.input.source.by_ref().take(CHUNK_BYTES as u64), &mut std::io::sink())
                    .map_err(Fault::Unreadable)?;
                (machine.heap.root, machine.heap.length) = (root, machine.input.position());
                return Ok(machine.heap);
            }
        }
        machine.check_footprint()?;
        if !has_room && machine.input.position() > LARGE_FILE.0 {
            has_room = true;
            machine.heap.reserve(LARGE_FILE.1);
            machine.memo.reserve(LARGE_FILE.1 / 2);
        }
    }
}

impl<R: Read> Machine<R> {
    fn damaged(&self) -> Fault {
        Fault::Damaged(self.input.position())
    }

    fn check_footprint(&self) -> Result<(), Fault> {
        let tables = self.heap.table_bytes() + size_of::<Value>() * (self.stack.len() + self.memo.len());
        let is_modest = tables as u64 + self.loose_bytes <= ALLOWANCE.0 + ALLOWANCE.1 * self.input.position();
        if is_modest { Ok(()) } else { Err(Fault::Inflated) }
    }

    /// Where the last `count` values start or, with no count, those after the last mark.
    fn operands(&mut self, count: Option<usize>) -> Result<usize, Fault> {
        let start = count.map_or_else(|| self.marks.pop(), |count| self.stack.len().checked_sub(count));
        start.filter(|start| *start <= self.stack.len()).ok_or_else(|| self.damaged())
    }

    /// Moves the operands into the container below them.
    fn fill(&mut self, kind: Kind, count: Option<usize>) -> Result<(), Fault> {
        let start = self.operands(count)?;
        let target = start.checked_sub(1).and_then(|below| self.stack[below].payload(kind));
        let (at, items) = (target.ok_or_else(|| self.damaged())?, &self.stack[start..]);
        if kind == Kind::Dict {
            self.heap.set(at, items)?;
        } else {
            self.heap.append(at, items)?;
            self.loose_bytes += 8 * items.len() as u64;
        }
        self.stack.truncate(start);
        Ok(())
    }

    fn list(&mut self, count: Option<usize>) -> Result<Value, Fault> {
        let (start, list) = (self.operands(count)?, self.heap.new_list());
        self.stack.insert(start, list);
        self.fill(Kind::List, Some(self.stack.len() - start - 1))?;
        self.stack.truncate(start);
        Ok(list)
    }

    fn string(&mut self, length: u64) -> Result<Value, Fault> {
        let length =
            usize::try_from(length).ok().filter(|length| *length <= MAX_STRING_BYTES).ok_or_else(|| self.damaged())?;
        let bytes = self.input.take(length)?;
        if let Some(known) = self.interned.get(bytes) {
            return Ok(*known);
        }
        let value = self.heap.new_string(String::from_utf8_lossy(bytes).into());
        self.interned.insert(bytes.into(), value);
        self.loose_bytes += 2 * length as u64 + 64;
        Ok(value)
    }

    fn long(&mut self, length: u64) -> Result<Value, Fault> {
        let bytes = self.input.take(length as usize)?;
        let is_plain = bytes.len() <= 8 && bytes.last().is_none_or(|top| *top < 0x80);
        let number = bytes.iter().rev().fold(0_u64, |number, byte| number << 8 | u64::from(*byte));
        Ok(if is_plain { Value::new(Kind::Int, number) } else { Value::default() })
    }

    fn remember(&mut self, at: u64) -> Result<(), Fault> {
        // Picklers number what they remember in order.
        let top =
            self.stack.last().copied().filter(|_| at <= self.memo.len() as u64 + 256).ok_or_else(|| self.damaged())?;
        self.memo.resize(self.memo.len().max(at as usize + 1), Value::default());
        self.memo[at as usize] = top;
        Ok(())
    }

    fn recall(&self, at: u64) -> Result<Value, Fault> {
        self.memo.get(at as usize).copied().ok_or_else(|| self.damaged())
    }

    /// Runs the opcodes that are short and read little from the stack. Nine in ten are such, and here they are spared
    /// the checks for the buffer's end.
    #[inline(always)]
    fn skim(&mut self) {
        let mut rest = &self.input.buffer[self.input.at..];
        while let Some([opcode, operand @ ..]) = rest.first_chunk::<9>() {
            let word = u64::from_le_bytes(*operand);
            let int = |number| Some(Value::new(Kind::Int, number));
            let (value, width) = match opcode {
                b'j' => (self.memo.get(word as u32 as usize).copied(), 4),
                b'h' => (self.memo.get(word as u8 as usize).copied(), 1),
                b'K' => (int(word & 0xff), 1),
                b'M' => (int(word & 0xffff), 2),
                b'J' => (int(word as i32 as u64), 4),
                // Addresses and times.
                0x8a if matches!(operand[0], 1..=7) && operand[usize::from(operand[0])] < 0x80 => {
                    (int(word >> 8 & ((1 << (8 * operand[0])) - 1)), 1 + usize::from(operand[0]))
                }
                0x8c if operand[0] <= 7 => {
                    let (own, width) = (word << (56 - 8 * operand[0]), 1 + usize::from(operand[0]));
                    if self.short_string.is_none_or(|(last, _)| last != own) {
                        self.short_string = self.interned.get(&operand[1..width]).map(|value| (own, *value));
                    }
                    (self.short_string.map(|(_, value)| value), width)
                }
                b'}' => (Some(self.heap.new_dict()), 0),
                b']' => (Some(self.heap.new_list()), 0),
                0x94 if !self.stack.is_empty() => {
                    self.memo.push(self.stack[self.stack.len() - 1]);
                    rest = &rest[1..];
                    continue;
                }
                b'(' if self.marks.len() < usize::from(MAX_DEPTH) => {
                    self.marks.push(self.stack.len());
                    rest = &rest[1..];
                    continue;
                }
                _ => break,
            };
            let Some(value) = value else { break };
            self.stack.push(value);
            rest = &rest[1 + width..];
        }
        self.input.at = self.input.buffer.len() - rest.len();
    }

    /// Runs one opcode. The last one gives the root.
    #[inline(always)]
    fn step(&mut self) -> Result<Option<Value>, Fault> {
        let int = |number| Value::new(Kind::Int, number);
        macro_rules! with {
            ($method:ident, $width:literal) => {{
                let number = self.input.number::<$width>()?;
                self.$method(number)
            }};
        }
        let pushed = match self.input.number::<1>()? as u8 {
            b'h' => with!(recall, 1)?,
            b'j' => with!(recall, 4)?,
            b'K' => int(self.input.number::<1>()?),
            b'M' => int(self.input.number::<2>()?),
            b'J' => int(self.input.number::<4>()? as i32 as u64),
            0x8a => with!(long, 1)?,
            0x8c | b'U' | b'C' => with!(string, 1)?,
            b'X' | b'T' | b'B' => with!(string, 4)?,
            0x8d | 0x8e | 0x96 => with!(string, 8)?,
            0x88 => int(1),
            0x89 => int(0),
            b'N' => Value::default(),
            b'G' => self.input.take(8).map(|_| Value::default())?,
            b']' | b')' | 0x8f => self.heap.new_list(),
            tuple @ 0x85..=0x87 => self.list(Some(usize::from(tuple - 0x84)))?,
            b't' | b'l' | 0x91 => self.list(None)?,
            b'}' => self.heap.new_dict(),
            b'.' => return self.stack.pop().ok_or_else(|| self.damaged()).map(Some),
            other => {
                match other {
                    0x94 => self.memo.push(*self.stack.last().ok_or(Fault::Damaged(self.input.position()))?),
                    b'q' => with!(remember, 1)?,
                    b'r' => with!(remember, 4)?,
                    b'(' if self.marks.len() >= usize::from(MAX_DEPTH) => return Err(Fault::TooDeep),
                    b'(' => self.marks.push(self.stack.len()),
                    b'a' => self.fill(Kind::List, Some(1))?,
                    b'e' | 0x90 => self.fill(Kind::List, None)?,
                    b's' => self.fill(Kind::Dict, Some(2))?,
                    b'u' => self.fill(Kind::Dict, None)?,
                    0x95 => _ = self.input.take(8)?,
                    b'c' | b'i' | b'o' | b'R' | b'b' | b'P' | b'Q' | 0x81..=0x84 | 0x92 | 0x93 => {
                        return Err(Fault::Callable(self.input.position() - 1));
                    }
                    _ => return Err(self.damaged()),
                }
                return Ok(None);
            }
        };
        self.stack.push(pushed);
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With enough after it that all of it can be skimmed.
    fn loaded(opcodes: &[u8]) -> Heap {
        load(&*[b"\x80\x04", opcodes, b".........."].concat()).unwrap()
    }

    #[test]
    fn a_key_that_is_set_again_and_again_has_its_last_value() {
        for times in [2, 300] {
            let sets: Vec<u8> =
                (1..=times).flat_map(|n: u16| [&b"h\0M"[..], &n.to_le_bytes(), b"s"].concat()).collect();
            let heap = loaded(&[&b"}\x8c\x04lineK\x07s\x8c\x04size\x94K\0s"[..], &sets].concat());
            assert_eq!(heap.get(heap.root, Key::Size).int(), Some(times.into()));
            assert_eq!(heap.fields(heap.root)(Key::Size).int(), Some(times.into()));
            assert_eq!(heap.get(heap.root, Key::Line).int(), Some(7));
        }
    }

    #[test]
    fn a_list_that_is_filled_in_turn_with_another_keeps_its_items_and_short_strings_stay_apart() {
        let heap = loaded(b"](\x8c\x01a\x8c\x01a\x8c\x02a\0\x8c\0e]K\x05aa(\x8c\x01b\x8c\x01a\x8c\x01be");
        let items = heap.list(heap.root).unwrap();
        let texts: Vec<_> = items.iter().map(|item| heap.text(*item).unwrap_or("list")).collect();
        assert_eq!(texts, ["a", "a", "a\0", "", "list", "b", "a", "b"]);
        assert_eq!(heap.list(items[4]).unwrap().iter().map(|item| item.int()).collect::<Vec<_>>(), [Some(5)]);
    }
}
