//! Turns what the Python adapters report into the probe's own types.

use pyo3::{
    prelude::*,
    types::{PyDict, PyList},
};
use vramscope_analysis::{
    heap::{ReleasedBy, Resource},
    ledger::lines::{Frame, own_line},
    plans::Conditions,
};
use vramscope_probe::{CountersAddress, LibraryUsage};
use vramscope_protocol::{
    ledger::{Row, Unknown},
    lines::Stacks,
    map::{BlockState, Segment},
};

use crate::search;

/// These follow their namesakes in `vramscope._adapters.base`.
#[derive(FromPyObject)]
pub struct PyUsage {
    library: String,
    reserved: u64,
    in_use: u64,
    stranded: u64,
    activity: u64,
    pooled: bool,
    arena: Option<String>,
    peak: Option<u64>,
    taken: Option<u64>,
    limit: Option<u64>,
    stacks: Option<usize>,
    counters_address: Option<CountersAddress>,
    unknown: Option<String>,
    is_fixed: bool,
}

type PyBlock<'py> = (u64, usize, Option<Bound<'py, PyList>>);
pub type PySegment<'py> = (String, u64, u64, u64, Option<u64>, bool, Vec<PyBlock<'py>>);

#[derive(FromPyObject)]
pub struct PyConditions {
    graphs: bool,
    process_group: bool,
    hidden_caches: bool,
    workspace_sizes: Vec<u64>,
    orphans: Vec<u64>,
    cache_doubts: Vec<String>,
    cache_notes: Vec<String>,
    lock_hazard: Option<String>,
    thread_bound: Option<String>,
    no_segments: Option<String>,
    large_segment_bytes: Option<u64>,
    resources: Vec<PyResource>,
    releasable_pools: Vec<String>,
    binds_addresses: Option<String>,
    no_swap: Option<String>,
}

#[derive(FromPyObject)]
struct PyResource {
    id: String,
    name: String,
    why: String,
    prevention: Option<String>,
    loss: String,
    released_by: usize,
    in_use: u64,
    outside: u64,
    gain: Option<u64>,
    is_in_use: bool,
}

fn resource(read: PyResource) -> Resource {
    let PyResource { id, name, why, prevention, loss, released_by, in_use, outside, gain, is_in_use } = read;
    let released_by =
        [ReleasedBy::Reclaim, ReleasedBy::Reset, ReleasedBy::Drop, ReleasedBy::Nothing][released_by.min(3)];
    Resource {
        id: id.into(),
        name,
        why,
        prevention,
        loss,
        released_by,
        in_use_bytes: in_use,
        outside_bytes: outside,
        gain_bytes: gain,
        is_in_use,
    }
}

/// The user's line in a list of PyTorch's frames. `cells` has the number of each file that is a notebook's cell.
pub fn line_of(frames: &Bound<PyList>, cells: &Bound<PyDict>) -> Option<String> {
    let frame = |frame: Bound<PyAny>| {
        let field = |name| frame.get_item(name).ok();
        let file = field("filename")?;
        let cell = cells.get_item(&file).ok().flatten().and_then(|number| number.extract::<u64>().ok());
        let file = cell.map(|number| format!("In [{number}]")).or_else(|| search::raw::text(&file))?;
        let line = field("line")?.extract().unwrap_or(0);
        Some(Frame { file, line, function: search::raw::text(&field("name")?)? })
    };
    own_line(frames.iter().filter_map(frame))
}

pub fn usage(read: PyUsage) -> LibraryUsage {
    // The counters alone cannot tell which free blocks could be returned.
    let rows = read.counters_address.map_or(Row::ALL.into(), |_| vec![Row::Cached, Row::Stranded]);
    LibraryUsage {
        unknown: read.unknown.map(|reason| Unknown { rows, reason }),
        library: read.library,
        reserved_bytes: read.reserved,
        in_use_bytes: read.in_use,
        stranded_bytes: read.stranded,
        activity: read.activity,
        pooled: read.pooled,
        arena: read.arena,
        peak_bytes: read.peak,
        taken_bytes: read.taken,
        limit_bytes: read.limit,
        stacks: read.stacks.and_then(|at| [Stacks::Off, Stacks::On, Stacks::Program].get(at).copied()),
        counters_address: read.counters_address,
        is_fixed: read.is_fixed,
    }
}

pub fn segment(library: &str, cells: &Bound<PyDict>, parts: PySegment) -> Segment {
    let (pool, stream, address, size_bytes, page_bytes, pinned, blocks) = parts;
    let mut segment = Segment {
        library: library.into(),
        pool,
        stream,
        address,
        size_bytes,
        page_bytes,
        pinned,
        ..Segment::default()
    };
    for (bytes, state, frames) in blocks {
        let state = [BlockState::Free, BlockState::InUse, BlockState::Pending][state.min(2)];
        let line = frames.filter(|_| state == BlockState::InUse).and_then(|frames| line_of(&frames, cells));
        segment.push(bytes, state, line.as_deref());
    }
    segment
}

pub fn conditions(read: PyConditions) -> Conditions {
    let PyConditions {
        graphs,
        process_group,
        hidden_caches,
        workspace_sizes,
        orphans,
        cache_doubts,
        cache_notes,
        lock_hazard,
        thread_bound,
        no_segments,
        large_segment_bytes,
        resources,
        releasable_pools,
        binds_addresses,
        no_swap,
    } = read;
    Conditions {
        graphs,
        process_group,
        hidden_caches,
        workspace_sizes,
        orphans,
        cache_doubts,
        cache_notes,
        lock_hazard,
        thread_bound,
        no_segments,
        large_segment_bytes,
        resources: resources.into_iter().map(resource).collect(),
        releasable_pools,
        binds_addresses,
        no_swap,
        ..Conditions::default()
    }
}
