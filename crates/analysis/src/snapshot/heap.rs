//! The values of a pickle. Each is one word, and a dictionary keeps only the keys that a snapshot's reader asks for.

use super::fault::{Fault, MAX_DEPTH};

macro_rules! keys {
    ($($variant:ident $name:literal)*) => {
        #[derive(Clone, Copy, PartialEq)]
        pub enum Key { $($variant),* }
        const KEYS: &[&str] = &[$($name),*];
    };
}

keys! {
    Segments "segments" Traces "device_traces" Settings "allocator_settings" MaxSplit "max_split_size"
    Device "device" Address "address" TotalSize "total_size" AllocatedSize "allocated_size" Stream "stream"
    SegmentType "segment_type" SegmentPool "segment_pool_id" IsExpandable "is_expandable" Blocks "blocks"
    Page "expandable_segment_size" Size "size" State "state" History "history" Frames "frames" File "filename" Line "line" Name "name"
    Action "action" Addr "addr" Time "time_us" DeviceFree "device_free" Pool "pool_id" Conf "PYTORCH_CUDA_ALLOC_CONF"
    Annotations "external_annotations" Stage "stage"
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// 0 is for whatever a snapshot's reader has no use for.
    Int = 1,
    Str,
    List,
    Dict,
}

/// Three bits of kind, six of a key, and a number or a place in a table. The key, counted from 1, is the one that it has
/// in a dictionary or, outside one, the one that it spells.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Value(u64);

impl Value {
    const SHIFT: u32 = 9;

    pub fn new(kind: Kind, payload: u64) -> Self {
        if payload >> (64 - Self::SHIFT) == 0 { Self(payload << Self::SHIFT | kind as u64) } else { Self::default() }
    }

    pub fn payload(self, kind: Kind) -> Option<usize> {
        (self.0 & 7 == kind as u64).then_some((self.0 >> Self::SHIFT) as usize)
    }

    fn key(self) -> u64 {
        self.0 >> 3 & 63
    }

    fn keyed(self, key: u64) -> Self {
        Self(self.0 & !(63 << 3) | key << 3)
    }

    /// A negative number, or one of more than 55 bits, is none.
    pub fn int(self) -> Option<u64> {
        (self.0 & 7 == Kind::Int as u64).then_some(self.0 >> Self::SHIFT)
    }
}

#[derive(Clone, Copy, Default)]
struct Dict {
    /// Its run of `entries`.
    start: u32,
    length: u8,
    depth: u8,
}

#[derive(Default)]
pub struct Heap {
    pub root: Value,
    /// The bytes that were read.
    pub length: u64,
    strings: Vec<Box<str>>,
    /// For each list, its place in `filled`, counted from 1. Most lists of frames are empty, and have none.
    lists: Vec<u32>,
    /// Each with its depth.
    filled: Vec<(Vec<Value>, u8)>,
    dicts: Vec<Dict>,
    entries: Vec<Value>,
}

impl Heap {
    pub fn text(&self, value: Value) -> Option<&str> {
        Some(&self.strings[value.payload(Kind::Str)?])
    }

    /// A tuple is a list too.
    pub fn list(&self, value: Value) -> Option<&[Value]> {
        Some(self.contents(value.payload(Kind::List)?).0)
    }

    /// A list's items and depth.
    fn contents(&self, at: usize) -> (&[Value], u8) {
        self.filled.get((self.lists[at] as usize).wrapping_sub(1)).map_or((&[], 0), |(items, depth)| (items, *depth))
    }

    pub fn new_list(&mut self) -> Value {
        self.lists.push(0);
        Value::new(Kind::List, self.lists.len() as u64 - 1)
    }

    pub fn new_dict(&mut self) -> Value {
        self.dicts.push(Dict::default());
        Value::new(Kind::Dict, self.dicts.len() as u64 - 1)
    }

    pub fn new_string(&mut self, text: Box<str>) -> Value {
        let key = KEYS.iter().position(|key| **key == *text).map_or(0, |at| at as u64 + 1);
        self.strings.push(text);
        Value::new(Kind::Str, self.strings.len() as u64 - 1).keyed(key)
    }

    /// Without what strings and lists hold.
    pub fn table_bytes(&self) -> usize {
        size_of_val(&*self.lists) + size_of_val(&*self.filled) + size_of_val(&*self.dicts) + size_of_val(&*self.entries)
    }

    pub fn append(&mut self, at: usize, items: &[Value]) -> Result<(), Fault> {
        let depth = self.depth_around(items)?;
        if self.lists[at] == 0 {
            self.filled.push((Vec::with_capacity(items.len()), 0));
            self.lists[at] = self.filled.len().try_into().map_err(|_| Fault::Inflated)?;
        }
        let list = &mut self.filled[self.lists[at] as usize - 1];
        list.0.extend_from_slice(items);
        list.1 = list.1.max(depth);
        Ok(())
    }

    fn entries_of(&self, dict: Value) -> &[Value] {
        let Dict { start, length, .. } = dict.payload(Kind::Dict).map_or(Dict::default(), |at| self.dicts[at]);
        &self.entries[start as usize..][..length.into()]
    }

    /// What is missing is a value of no kind.
    pub fn get(&self, dict: Value, key: Key) -> Value {
        let found = self.entries_of(dict).iter().find(|entry| entry.key() == key as u64 + 1);
        found.map_or(Value::default(), |entry| entry.keyed(0))
    }

    /// Quicker than `get`, for many keys of one dictionary.
    pub fn fields(&self, dict: Value) -> impl Fn(Key) -> Value {
        let mut fields = [Value::default(); KEYS.len() + 1];
        for entry in self.entries_of(dict) {
            fields[entry.key() as usize] = entry.keyed(0);
        }
        move |key| fields[key as usize + 1]
    }

    /// The depth of a container that has these in it.
    fn depth_around(&self, items: &[Value]) -> Result<u8, Fault> {
        let mut depth = 0;
        for item in items.iter().filter(|item| item.0 & 7 >= Kind::List as u64) {
            let at = (item.0 >> Value::SHIFT) as usize;
            depth =
                depth.max(1 + if item.0 & 7 == Kind::List as u64 { self.contents(at).1 } else { self.dicts[at].depth });
        }
        if depth < MAX_DEPTH { Ok(depth) } else { Err(Fault::TooDeep) }
    }

    pub fn set(&mut self, at: usize, pairs: &[Value]) -> Result<(), Fault> {
        let Dict { start, length, depth } = self.dicts[at];
        let depth = depth.max(self.depth_around(pairs)?);
        let old = start as usize..start as usize + usize::from(length);
        let start = if old.end == self.entries.len() { old.start } else { self.entries.len() };
        if start != old.start {
            self.entries.extend_from_within(old);
        }
        let mut present = self.entries[start..].iter().fold(0_u64, |present, entry| present | 1 << entry.key());
        for pair in pairs.chunks_exact(2).filter(|pair| pair[0].key() != 0) {
            let (key, entry) = (pair[0].key(), pair[1].keyed(pair[0].key()));
            match present >> key & 1 {
                0 => self.entries.push(entry),
                _ => {
                    for known in self.entries[start..].iter_mut().filter(|known| known.key() == key) {
                        *known = entry;
                    }
                }
            }
            present |= 1 << key;
        }
        let length = (self.entries.len() - start) as u8;
        self.dicts[at] = Dict { start: start.try_into().map_err(|_| Fault::Inflated)?, length, depth };
        Ok(())
    }
}
