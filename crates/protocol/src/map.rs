//! The fragmentation map: segments and their blocks.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    Time,
    pytorch::{DEFAULT_LARGE_SEGMENT, SMALL_SEGMENT},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BlockState {
    InUse,
    Free,
    /// Freed by the program, but a stream may still use it. Emptying the cache waits for that stream.
    Pending,
    Unclaimed,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Block {
    pub address: u64,
    pub size_bytes: u64,
    pub state: BlockState,
    /// The place, in its segment's `lines`, of the line that allocated it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
}

impl Block {
    pub fn new(address: u64, size_bytes: u64, state: BlockState) -> Self {
        Self { address, size_bytes, state, line: None }
    }

    pub fn end(&self) -> u64 {
        self.address.saturating_add(self.size_bytes)
    }

    pub fn is_live(&self) -> bool {
        matches!(self.state, BlockState::InUse | BlockState::Unclaimed)
    }
}

/// One piece that an allocator took from the driver. Its blocks are in address order and cover it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Segment {
    pub library: String,
    /// Requests are served only from segments of the same library, pool and stream.
    pub pool: String,
    pub stream: u64,
    /// Zero for an arena whose layout its library does not report: the blocks then give only amounts.
    pub address: u64,
    pub size_bytes: u64,
    /// Set where free pages can be returned one by one, as in expandable segments and driver pools.
    pub page_bytes: Option<u64>,
    /// Nothing of it can be returned: it belongs to an arena, or to a private pool that has a living owner.
    pub pinned: bool,
    pub blocks: Vec<Block>,
    /// The user's lines of code that allocated its blocks, where stacks are recorded.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lines: Vec<String>,
}

impl Segment {
    /// An empty segment of PyTorch's. A private pool is taken to have a living owner.
    pub fn of_pytorch(is_small: bool, private_pool: Option<u64>, is_expandable: bool) -> Self {
        let (kind, page) = if is_small { ("small", SMALL_SEGMENT) } else { ("large", DEFAULT_LARGE_SEGMENT) };
        Self {
            library: "pytorch".into(),
            pool: private_pool.map_or(kind.into(), |id| format!("private {id}, {kind}")),
            page_bytes: is_expandable.then_some(page),
            pinned: private_pool.is_some(),
            ..Self::default()
        }
    }

    /// Adds a block after the last one.
    pub fn push(&mut self, size_bytes: u64, state: BlockState, line: Option<&str>) {
        let place = |line: &str| {
            let known = self.lines.iter().rposition(|known| known == line);
            if known.is_none() {
                self.lines.push(line.into());
            }
            known.unwrap_or(self.lines.len() - 1) as u32
        };
        let line = line.map(place);
        let address = self.blocks.last().map_or(self.address, Block::end);
        self.blocks.push(Block { address, size_bytes, state, line });
    }

    /// The part from `start` to `end`, with the blocks at its ends cut to fit.
    pub fn between(&self, start: u64, end: u64) -> Self {
        let inside = self.blocks[self.blocks.partition_point(|block| block.end() <= start)..].iter();
        let cut = |block: &Block| {
            let address = block.address.max(start);
            Block { address, size_bytes: block.end().min(end) - address, ..*block }
        };
        Self {
            library: self.library.clone(),
            pool: self.pool.clone(),
            lines: self.lines.clone(),
            address: start,
            size_bytes: end - start,
            blocks: inside.take_while(|block| block.address < end).map(cut).collect(),
            ..*self
        }
    }

    pub fn line_of(&self, block: &Block) -> Option<&str> {
        self.lines.get(block.line? as usize).map(String::as_str)
    }

    pub fn live_bytes(&self) -> u64 {
        self.blocks.iter().filter(|block| block.is_live()).map(|block| block.size_bytes).sum()
    }

    /// The largest request that fits without asking the driver for more.
    pub fn largest_free_bytes(&self) -> u64 {
        self.blocks.iter().filter(|block| block.state == BlockState::Free).map(|b| b.size_bytes).max().unwrap_or(0)
    }

    /// Fills in `blocks` from the live ones, given as (address, bytes) in address order. The gaps are free.
    pub fn with_live(mut self, live: impl IntoIterator<Item = (u64, u64)>) -> Self {
        let mut at = self.address;
        for (address, size_bytes) in live.into_iter().chain([(self.address + self.size_bytes, 0)]) {
            let gap = Block::new(at, address.saturating_sub(at), BlockState::Free);
            let block = Block::new(address, size_bytes, BlockState::InUse);
            self.blocks.extend([gap, block].into_iter().filter(|block| block.size_bytes > 0));
            at = block.end();
        }
        self
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct DeviceMap {
    pub device: u32,
    pub uuid: String,
    pub segments: Vec<Segment>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Map {
    /// When the oldest part of it was read. A large map of a busy process is read less often.
    pub time: Time,
    /// Set on a map that is behind the process. It changes when a library's segments are read again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<u64>,
    pub devices: Vec<DeviceMap>,
}
