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
    #[error("ends too early, after {}. Copy it again, or wait until it is completely written.", size(*.0))]
    Truncated(u64),
    #[error(
        "refers to a class or a function at byte {0}, but a snapshot contains only data. Nothing was run. Do not \
         unpickle this file."
    )]
    Callable(u64),
    #[error("is damaged at byte {0}. Copy it again.")]
    Damaged(u64),
    #[error("is nested more than {MAX_DEPTH} deep, which is too deep for a snapshot. Check that it is the right file.")]
    TooDeep,
    #[error("is over the limit of {} unpacked. Record fewer events, with max_entries.", size(MAX_BYTES))]
    TooLarge,
    #[error("expands to far more than its size, which is not normal for a snapshot. Check that it is the right file.")]
    Inflated,
    #[error("is a pickle, but contains no segments. Write a snapshot with torch.cuda.memory._dump_snapshot(FILE).")]
    NoSegments,
    #[error("cannot be read: {0}. Copy it again.")]
    Unreadable(std::io::Error),
}
