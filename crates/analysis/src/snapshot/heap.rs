//! The values of a pickle. Each is one word, and a dictionary keeps only the keys that a snapshot's reader asks for.

use std::{collections::BTreeMap, ops::Range};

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
    /// Its run of `entries`. Of two with one key, the later counts.
    start: u32,
    length: u8,
    depth: u8,
}

/// Nearly every list is filled at once, and is spared an allocation of its own.
enum Items {
    /// A run of the heap's `items`.
    Run(Range<usize>),
    Grown(Vec<Value>),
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
    filled: Vec<(Items, u8)>,
    items: Vec<Value>,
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
        match self.filled.get((self.lists[at] as usize).wrapping_sub(1)) {
            None => (&[], 0),
            Some((Items::Run(run), depth)) => (&self.items[run.clone()], *depth),
            Some((Items::Grown(items), depth)) => (items, *depth),
        }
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

    /// Makes room for so many values in each table, of which a snapshot has fewer lists and dictionaries.
    pub fn reserve(&mut self, values: usize) {
        self.entries.reserve(values);
        self.items.reserve(values);
        self.lists.reserve(values / 2);
        self.dicts.reserve(values / 4);
        self.filled.reserve(values / 16);
    }

    /// Without what strings and lists hold.
    pub fn table_bytes(&self) -> usize {
        size_of_val(&*self.lists) + size_of_val(&*self.filled) + size_of_val(&*self.dicts) + size_of_val(&*self.entries)
    }

    pub fn append(&mut self, at: usize, items: &[Value]) -> Result<(), Fault> {
        let depth = self.depth_around(items.iter())?;
        let Some((list, deepest)) = self.filled.get_mut((self.lists[at] as usize).wrapping_sub(1)) else {
            self.filled.push((Items::Run(self.items.len()..self.items.len() + items.len()), depth));
            self.items.extend_from_slice(items);
            self.lists[at] = self.filled.len().try_into().map_err(|_| Fault::Inflated)?;
            return Ok(());
        };
        match list {
            Items::Run(run) => *list = Items::Grown([&self.items[run.clone()], items].concat()),
            Items::Grown(known) => known.extend_from_slice(items),
        }
        *deepest = depth.max(*deepest);
        Ok(())
    }

    fn entries_of(&self, dict: Value) -> &[Value] {
        let Dict { start, length, .. } = dict.payload(Kind::Dict).map_or(Dict::default(), |at| self.dicts[at]);
        &self.entries[start as usize..][..length.into()]
    }

    /// What is missing is a value of no kind.
    pub fn get(&self, dict: Value, key: Key) -> Value {
        let found = self.entries_of(dict).iter().rfind(|entry| entry.key() == key as u64 + 1);
        found.map_or(Value::default(), |entry| entry.keyed(0))
    }

    /// Quicker than `get`, for many keys of one dictionary.
    #[inline(always)]
    pub fn fields(&self, dict: Value) -> impl Fn(Key) -> Value {
        let mut fields = [Value::default(); KEYS.len() + 1];
        for entry in self.entries_of(dict) {
            fields[entry.key() as usize] = entry.keyed(0);
        }
        move |key| fields[key as usize + 1]
    }

    /// The depth of a container that has these in it.
    fn depth_around<'a>(&self, items: impl Iterator<Item = &'a Value>) -> Result<u8, Fault> {
        let mut depth = 0;
        for item in items.filter(|item| item.0 & 7 >= Kind::List as u64) {
            let at = (item.0 >> Value::SHIFT) as usize;
            depth =
                depth.max(1 + if item.0 & 7 == Kind::List as u64 { self.contents(at).1 } else { self.dicts[at].depth });
        }
        if depth < MAX_DEPTH { Ok(depth) } else { Err(Fault::TooDeep) }
    }

    pub fn set(&mut self, at: usize, pairs: &[Value]) -> Result<(), Fault> {
        let Dict { start, length, depth } = self.dicts[at];
        let (pairs, _) = pairs.as_chunks::<2>();
        let depth = depth.max(self.depth_around(pairs.iter().map(|[_, value]| value))?);
        let old = start as usize..start as usize + usize::from(length);
        let start = if old.end == self.entries.len() { old.start } else { self.entries.len() };
        if start != old.start {
            self.entries.extend_from_within(old);
        }
        for [key, value] in pairs.iter().filter(|[key, _]| key.key() != 0) {
            self.entries.push(value.keyed(key.key()));
        }
        if self.entries.len() - start > KEYS.len() {
            let latest: BTreeMap<_, _> = self.entries.drain(start..).map(|entry| (entry.key(), entry)).collect();
            self.entries.extend(latest.into_values());
        }
        let length = (self.entries.len() - start) as u8;
        self.dicts[at] = Dict { start: start.try_into().map_err(|_| Fault::Inflated)?, length, depth };
        Ok(())
    }
}
