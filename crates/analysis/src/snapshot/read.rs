//! Turns a snapshot's pickle into segments and steps. Nearly every key is optional, since versions differ.

use std::{
    collections::{BTreeMap, HashMap},
    hash::{Hash, Hasher},
    io::Read,
};

use rustc_hash::{FxHashMap, FxHasher};
use vramscope_protocol::{
    map::{BlockState, Segment},
    pytorch,
    text::{clip, count, size},
};

use super::{
    Annotation, DeviceSnapshot, Move, Pool, Snapshot, TraceEntry, Work,
    pickle::{self, Fault, Heap, Key, Value},
};
use crate::ledger::lines::{Frame, own_line};

/// No machine has more, and no allocation is larger. Both keep sums from overflowing.
const MAX_DEVICES: u64 = 1024;
const MAX_SIZE: u64 = 1 << 42;
const MAX_RESERVED: u64 = 1 << 50;
/// An event takes some 50 bytes, and may share a stack of a thousand frames with others.
const SHARING: u64 = 20;
/// The last so many are read.
const MAX_ANNOTATIONS: usize = 200_000;
const MAX_NAME: usize = 100;
/// A model's call loops over its layers.
const CALLS: [&str; 2] = ["_call_impl", "forward"];
/// Libraries' functions that loop over parameters.
const SETTING_UP: [&str; 10] = [
    "__init__",
    "_apply",
    "_init_group",
    "_use_grad",
    "load_state_dict",
    "from_pretrained",
    "load",
    "load_file",
    "deepcopy",
    "__deepcopy__",
];

/// What a stack comes to. See `TraceEntry`.
#[derive(Clone, Copy, Default)]
struct Origin {
    line: Option<u32>,
    is_nested: bool,
    site: u16,
    work: Work,
}

/// What one frame tells. The outermost that tells anything counts, as a backward pass may call a model again.
fn work_in(frame: &Frame<&str>) -> Option<Work> {
    let is_in = |place| frame.file.contains(place);
    match frame.function {
        "_call_impl" => Some(Work::Forward),
        "backward" | "grad" | "unpack_hook" if is_in("torch/autograd/") || is_in("torch/utils/checkpoint") => {
            Some(Work::Backward)
        }
        "step" | "_init_group" if is_in("optim") && frame.is_installed() => Some(Work::Update),
        "_apply" | "from_pretrained" | "load_state_dict" if frame.is_installed() => Some(Work::Weights),
        "__init__" if is_in("torch/nn/") => Some(Work::Weights),
        name => name.contains("torch::autograd::Engine").then_some(Work::Backward),
    }
}

struct Reader<'a> {
    heap: &'a Heap,
    snapshot: Snapshot,
    /// By frames, which many events share, and by text.
    origins: FxHashMap<&'a [Value], Origin>,
    line_places: FxHashMap<String, u32>,
    /// Lists can be shared through the memo, so a small file could ask for endless work.
    items_left: u64,
    /// The segments whose blocks do not add up, and by how many bytes.
    uneven: (usize, u64),
    large_segment_bytes: u64,
}

pub fn read(mut source: impl Read) -> Result<Snapshot, Fault> {
    read_any(&mut source)
}

/// Not generic, so that it is compiled here, for speed, and not in a caller that is built for size.
#[inline(never)]
fn read_any(source: &mut dyn Read) -> Result<Snapshot, Fault> {
    let heap = pickle::load(source)?;
    let settings = heap.text(heap.get(heap.get(heap.root, Key::Settings), Key::Conf)).unwrap_or_default();
    let large_segment_bytes = pytorch::large_segment_bytes(settings);
    let mut reader = Reader {
        heap: &heap,
        snapshot: Snapshot::default(),
        origins: HashMap::default(),
        line_places: HashMap::default(),
        items_left: SHARING * heap.length,
        uneven: Default::default(),
        large_segment_bytes,
    };
    let listed = heap.get(heap.root, Key::Segments);
    let traces = heap.get(heap.root, Key::Traces);
    let listed = if heap.list(heap.root).is_some() { heap.root } else { listed };
    heap.list(listed).or(heap.list(traces)).ok_or(Fault::NoSegments)?;

    let (mut devices, mut reserved) = (BTreeMap::<u32, DeviceSnapshot>::new(), 0);
    for segment in reader.items(listed)? {
        let device = heap.get(*segment, Key::Device).int().unwrap_or(0).min(MAX_DEVICES) as u32;
        let part = devices.entry(device).or_default();
        let (segment, pool) = reader.segment(*segment)?;
        reserved = Some(reserved + segment.size_bytes).filter(|bytes| *bytes <= MAX_RESERVED).ok_or(Fault::Inflated)?;
        part.segments.push(segment);
        part.pools.push(pool);
    }
    for (device, trace) in (0..MAX_DEVICES as u32).zip(reader.items(traces)?) {
        let events = reader.items(*trace)?;
        let mut steps = Vec::with_capacity(events.len());
        for event in events {
            steps.extend(reader.step(*event)?);
        }
        if !steps.is_empty() {
            devices.entry(device).or_default().steps = steps;
        }
    }
    let annotations = reader.items(heap.get(heap.root, Key::Annotations))?;
    for annotation in &annotations[annotations.len().saturating_sub(MAX_ANNOTATIONS)..] {
        let (text, number) = (|key| heap.text(heap.get(*annotation, key)), |key| heap.get(*annotation, key).int());
        if let Some(((name, time), part)) =
            text(Key::Name).zip(number(Key::Time)).zip(devices.get_mut(&(number(Key::Device).unwrap_or(0) as u32)))
        {
            part.annotations.push(Annotation {
                name: clip(name, MAX_NAME),
                is_start: text(Key::Stage) == Some("START"),
                time,
            });
        }
    }
    let Reader { mut snapshot, uneven: (segments, bytes), .. } = reader;
    let lacks_segments = heap.list(listed).is_none();
    snapshot.devices = devices
        .into_iter()
        .map(|(device, part)| DeviceSnapshot { device, lacks_segments, large_segment_bytes, ..part })
        .collect();
    let is_unplaced = |part: &DeviceSnapshot| {
        !part.steps.is_empty() && part.segments.iter().filter(|one| one.address == 0).count() > 1
    };
    if lacks_segments {
        snapshot.notes.push(
            "The snapshot has no segments, so memory that was allocated before the trace and never freed is \
                   missing."
                .into(),
        );
    }
    if snapshot.devices.iter().any(is_unplaced) {
        snapshot.notes.push({
            "The snapshot's segments have no addresses, so figures before the end, such as the peak, are too high."
                .into()
        });
    }
    snapshot.max_split_bytes = heap.get(heap.get(heap.root, Key::Settings), Key::MaxSplit).int();
    if settings.contains("roundup_power2") {
        snapshot.notes.push({
            "Under roundup_power2_divisions the trace does not record block sizes, so figures before the end are too \
             low."
                .into()
        });
    }
    if segments > 0 {
        snapshot.notes.push({
            let (segments, bytes) = (count(segments, "segment"), size(bytes));
            format!(
                "In {segments}, the blocks do not add up to the segment's size: they are {bytes} off. The figures \
                 are based on the blocks."
            )
        });
    }
    Ok(snapshot)
}

impl<'a> Reader<'a> {
    fn items(&mut self, list: Value) -> Result<&'a [Value], Fault> {
        let items = self.heap.list(list).unwrap_or_default();
        self.items_left = self.items_left.checked_sub(items.len() as u64).ok_or(Fault::Inflated)?;
        Ok(items)
    }

    fn size(&self, dict: Value, key: Key) -> Option<u64> {
        self.heap.get(dict, key).int().filter(|bytes| *bytes <= MAX_SIZE)
    }

    fn origin(&mut self, frames: Value) -> Result<Origin, Fault> {
        let heap = self.heap;
        let stack = self.items(frames)?;
        if let Some(known) = self.origins.get(stack) {
            return Ok(*known);
        }
        let text = |frame: &Value, key| heap.text(heap.get(*frame, key)).unwrap_or_default();
        let frame = |frame: &Value| Frame {
            file: text(frame, Key::File),
            line: heap.get(*frame, Key::Line).int().unwrap_or(0),
            function: text(frame, Key::Name),
        };
        let (mut is_nested, mut is_innermost, mut site) = (false, true, FxHasher::default());
        let mut work = None;
        for frame in stack.iter().map(frame) {
            // Lightning runs the whole step inside the optimizer's.
            work = work_in(&frame).filter(|outer| *outer != Work::Update || work.is_none()).or(work);
            // The user's own constructor may make a layer's weights, or be far out, with the whole training inside it.
            let sets_up = frame.is_installed() || is_innermost && frame.function == "__init__";
            is_nested |= CALLS.contains(&frame.function) || SETTING_UP.contains(&frame.function) && sets_up;
            is_innermost &= !frame.is_python();
            frame.hash(&mut site);
        }
        let line = own_line(stack.iter().map(frame)).map(|line| {
            let lines = &mut self.snapshot.lines;
            *self
                .line_places
                .entry(line)
                .or_insert_with_key(|line| (lines.push(line.clone()), lines.len() as u32 - 1).1)
        });
        let work = work.unwrap_or(if is_innermost && line.is_none() { Work::NoStack } else { Work::Unknown });
        Ok(*self.origins.entry(stack).or_insert(Origin { line, is_nested, site: site.finish() as u16, work }))
    }

    /// The number of a private pool.
    fn pool(&self, id: Value) -> Option<u64> {
        self.heap.list(id)?.iter().take(2).filter_map(|part| part.int()).max().filter(|id| *id > 0)
    }

    fn segment(&mut self, dict: Value) -> Result<(Segment, Pool), Fault> {
        let heap = self.heap;
        let blocks = self.items(heap.get(dict, Key::Blocks))?;
        let stated = self.size(dict, Key::TotalSize);
        if blocks.is_empty() && stated.is_none() {
            return Err(Fault::NoSegments);
        }
        let is_small = heap
            .text(heap.get(dict, Key::SegmentType))
            .map_or(stated == Some(pytorch::SMALL_SEGMENT), |kind| kind == "small");
        let is_expandable = heap.get(dict, Key::IsExpandable).int() == Some(1);
        let number = |key| heap.get(dict, key).int().unwrap_or(0);
        let large_page_bytes = self.size(dict, Key::Page).filter(|page| *page > 0).unwrap_or(self.large_segment_bytes);
        let pool = Pool {
            stream: number(Key::Stream),
            is_small,
            is_expandable,
            large_page_bytes,
            private: self.pool(heap.get(dict, Key::SegmentPool)),
        };
        let mut segment = pool.segment(number(Key::Address));
        for block in blocks {
            let state = match heap.text(heap.get(*block, Key::State)) {
                Some("active_allocated") => BlockState::InUse,
                Some("active_pending_free" | "active_awaiting_free") => BlockState::Pending,
                _ => BlockState::Free,
            };
            // Before 2.1, a block's frames were in its history.
            let history = heap.list(heap.get(*block, Key::History)).and_then(<[Value]>::first);
            let line = if state == BlockState::InUse {
                self.origin(heap.get(*history.unwrap_or(block), Key::Frames))?.line
            } else {
                None
            };
            let size_bytes = self.size(*block, Key::Size).unwrap_or(0).min(MAX_SIZE - segment.size_bytes);
            segment.push(size_bytes, state, line.map(|at| &*self.snapshot.lines[at as usize]));
            segment.size_bytes += size_bytes;
        }
        let stated = stated.unwrap_or(segment.size_bytes);
        if blocks.is_empty() {
            segment.push(self.size(dict, Key::AllocatedSize).unwrap_or(0).min(stated), BlockState::InUse, None);
            segment.size_bytes = segment.live_bytes();
        } else if stated != segment.size_bytes {
            self.uneven = (self.uneven.0 + 1, self.uneven.1.saturating_add(stated.abs_diff(segment.size_bytes)));
        }
        if stated > segment.size_bytes {
            segment.push(stated - segment.size_bytes, BlockState::Free, None);
            segment.size_bytes = stated;
        }
        Ok((segment, pool))
    }

    fn step(&mut self, event: Value) -> Result<Option<TraceEntry>, Fault> {
        let heap = self.heap;
        let field = heap.fields(event);
        let number = |key| field(key).int().unwrap_or(0);
        let kind = match heap.text(field(Key::Action)) {
            Some("alloc") => Move::Alloc,
            Some("free_requested" | "free") => Move::Free,
            Some("free_completed") => Move::Release,
            Some("segment_alloc") => Move::Reserve,
            Some("segment_map") => Move::Map,
            Some("segment_free") => Move::Return,
            Some("segment_unmap") => Move::Unmap,
            Some("oom") => Move::Oom,
            _ => return Ok(None),
        };
        let (streams, stream) = (&mut self.snapshot.streams, number(Key::Stream));
        // PyTorch's pools have a few dozen streams. Any past these share a place.
        let known = streams.iter().position(|known| *known == stream).or((streams.len() > 255).then_some(255));
        let stream = known.unwrap_or_else(|| (streams.push(stream), streams.len() - 1).1) as u16;
        let Origin { line, is_nested, site, work } =
            if matches!(kind, Move::Alloc | Move::Oom) { self.origin(field(Key::Frames))? } else { Origin::default() };
        Ok(Some(TraceEntry {
            kind,
            time: number(Key::Time),
            address: number(if kind == Move::Oom { Key::DeviceFree } else { Key::Addr }),
            size_bytes: Some(number(Key::Size)).filter(|bytes| kind == Move::Oom || *bytes <= MAX_SIZE).unwrap_or(0),
            line,
            is_nested,
            site,
            work,
            stream,
            is_private: self.pool(field(Key::Pool)).is_some(),
        }))
    }
}
