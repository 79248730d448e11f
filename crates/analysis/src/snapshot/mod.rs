//! PyTorch's memory snapshots, from any version: the segments at one moment, and the events that led there.

mod anatomy;
mod fault;
mod findings;
mod heap;
mod leaks;
pub mod pickle;
mod places;
mod read;
mod replay;
mod runs;
mod trace;

pub use read::read;
pub use trace::Trace;
use vramscope_protocol::map::Segment;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Move {
    Alloc,
    /// The program let go of a block.
    Free,
    /// The allocator can use it again.
    Release,
    /// The allocator took a segment from the driver, or pages of an expandable one.
    Reserve,
    Map,
    /// It gave either back.
    Return,
    Unmap,
    /// A request failed. The address is the device's free bytes.
    Oom,
}

#[derive(Clone, Copy, Debug)]
pub struct TraceEntry {
    pub kind: Move,
    /// Microseconds since the epoch, or 0 where the version that wrote it kept no times.
    pub time: u64,
    pub address: u64,
    /// As it was asked for, before the allocator rounded it up.
    pub size_bytes: u64,
    /// Places in the snapshot's `lines` and `streams`.
    pub line: Option<u32>,
    pub stream: u16,
    pub is_private: bool,
    /// It is inside a call that has loops of its own, such as a model's forward pass.
    pub is_nested: bool,
    /// A hash of the whole stack, which tells apart the kinds of work that one line starts.
    pub site: u16,
    pub work: Work,
}

/// What the program was doing when it allocated, by the stack.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Work {
    #[default]
    Unknown,
    /// It has no Python frames. So it is on autograd's threads, and everywhere if no stacks were recorded.
    NoStack,
    Weights,
    Forward,
    Backward,
    Update,
}

/// A start or an end of a `record_function`.
pub struct Annotation {
    pub name: String,
    pub is_start: bool,
    pub time: u64,
}

/// What a segment is for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pool {
    pub stream: u64,
    pub is_small: bool,
    pub is_expandable: bool,
    pub private: Option<u64>,
    /// The page of a large expandable segment.
    pub large_page_bytes: u64,
}

impl Pool {
    fn segment(self, address: u64) -> Segment {
        let usual = Segment::of_pytorch(self.is_small, self.private, self.is_expandable);
        let page_bytes = usual.page_bytes.map(|page| if self.is_small { page } else { self.large_page_bytes });
        Segment { address, stream: self.stream, page_bytes, ..usual }
    }
}

#[derive(Default)]
pub struct DeviceSnapshot {
    /// CUDA's number for it.
    pub device: u32,
    pub segments: Vec<Segment>,
    /// One for each segment.
    pools: Vec<Pool>,
    pub steps: Vec<TraceEntry>,
    annotations: Vec<Annotation>,
    /// The file has only traces, so nothing says what there was at the end.
    lacks_segments: bool,
    /// What the allocator's settings make it.
    large_segment_bytes: u64,
}

#[derive(Default)]
pub struct Snapshot {
    pub devices: Vec<DeviceSnapshot>,
    pub lines: Vec<String>,
    pub streams: Vec<u64>,
    /// Blocks of this size or more are never split.
    pub max_split_bytes: Option<u64>,
    /// What is odd about the file.
    pub notes: Vec<String>,
}
