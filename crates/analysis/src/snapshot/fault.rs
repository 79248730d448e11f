//! Why a file cannot be read as a snapshot, and the limits that it is held to.

use vramscope_protocol::text::size;

/// Unpacked.
pub const MAX_BYTES: u64 = 4 << 30;
/// A snapshot is nested eight deep.
pub const MAX_DEPTH: u8 = 32;

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("is empty. Write a snapshot with torch.cuda.memory._dump_snapshot(FILE).")]
    Empty,
    #[error("is not a pickle of protocol 2 to 5. Write a snapshot with torch.cuda.memory._dump_snapshot(FILE).")]
    Foreign,
    #[error("ends too early, after {}. Copy it again, or let its writer finish.", size(*.0))]
    Truncated(u64),
    #[error(
        "names a class or a function at byte {0}, and a snapshot is only data. Nothing was run. Do not unpickle it."
    )]
    Callable(u64),
    #[error("is damaged at byte {0}. Copy it again.")]
    Damaged(u64),
    #[error("is nested more than {MAX_DEPTH} deep, which no snapshot is. Check that it is the right file.")]
    TooDeep,
    #[error("is over the limit of {} unpacked. Record fewer events, with max_entries.", size(MAX_BYTES))]
    TooLarge,
    #[error("expands to far more than its size, which no snapshot does. Check that it is the right file.")]
    Inflated,
    #[error("is a pickle, but has no segments in it. Write a snapshot with torch.cuda.memory._dump_snapshot(FILE).")]
    NoSegments,
    #[error("cannot be read: {0}. Copy it again.")]
    Unreadable(std::io::Error),
}
