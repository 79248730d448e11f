//! Kernel stacks that a launch has grown, and how far they may shrink.

use vramscope_analysis::heap::Resource;
use vramscope_gpu::{Gpu, KernelStacks, loaded_driver, watched_allocations};
use vramscope_protocol::{MIB, holder_id::HolderId, owner::Purpose, text::size};

use super::naming::{is_uuid_of, seen_bytes};

pub fn id() -> HolderId {
    HolderId::Resource("kernel-stacks".into())
}

/// Less is not worth waiting for the GPU, or a row.
const WORTH_SHRINKING: u64 = 16 * MIB;

const LIMIT_UNKNOWN: &str =
    "The probe did not see CUDA start, so it cannot tell whether the program set that limit itself.";
const BESIDE_GRAPH: &str = "A CUDA graph was created, and its kernels may need these stacks.";

pub struct Growth {
    pub size_bytes: u64,
    /// For each thread: the limit now, and the one to go back to.
    pub limit_bytes: u64,
    pub needed_bytes: u64,
    /// Why only the user can decide that they may shrink.
    pub doubt: Option<&'static str>,
}

pub fn read(gpu: &Gpu) -> Option<KernelStacks> {
    let driver = loaded_driver()?;
    driver.bound(gpu, |gpu| driver.kernel_stacks(gpu))
}

/// `has_graphs` is what the libraries know.
pub fn growth(gpu: &Gpu, has_graphs: bool) -> Option<Growth> {
    let stacks = read(gpu)?;
    let histories = watched_allocations().filter(|seen| seen.is_confirmed).map(|seen| seen.stack_histories);
    let own = histories.into_iter().flatten().find(|(uuid, _)| is_uuid_of(gpu, uuid.as_deref()));
    let history = own.map(|(_, history)| history).filter(|history| history.initial_bytes > 0);
    let needed_bytes = stacks.needed_limit(history);
    let size_bytes = Some(stacks.bytes_above(needed_bytes)).filter(|bytes| *bytes >= WORTH_SHRINKING)?;
    let doubt = match history {
        None => Some(LIMIT_UNKNOWN),
        Some(_) if has_graphs || seen_bytes(gpu.ordinal, None, Purpose::Graphs, "") > Some(0) => Some(BESIDE_GRAPH),
        Some(_) => None,
    };
    Some(Growth { size_bytes, limit_bytes: stacks.limit_bytes, needed_bytes, doubt })
}

/// The holder for the growth that is in doubt, if any is.
pub fn resource(all: &[Growth]) -> Option<Resource> {
    let doubtful = || all.iter().filter(|growth| growth.doubt.is_some());
    let (largest, size_bytes) =
        (doubtful().max_by_key(|growth| growth.size_bytes)?, doubtful().map(|it| it.size_bytes).sum());
    let (limit, needed) = (size(largest.limit_bytes), size(largest.needed_bytes));
    Some(Resource {
        id: id(),
        name: "kernel stacks".into(),
        why: format!(
            "The driver keeps a stack of {limit} for every thread that the GPU can run, and large local arrays in a \
             kernel make the stacks grow. {}",
            largest.doubt?
        ),
        loss: format!(
            "the stack limit of {limit}, which becomes {needed}: a recursive kernel that needs more would crash"
        ),
        outside_bytes: size_bytes,
        gain_bytes: Some(size_bytes),
        ..Resource::default()
    })
}
