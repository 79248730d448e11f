//! The sizes by which PyTorch's caching allocator works, as in `c10/core/AllocatorConfig.h`.

use crate::MIB;

/// Every request is rounded up to a multiple of this.
pub const BLOCK_ROUNDING: u64 = 512;
/// Requests up to this size share small segments, in a pool of their own. In the large pool, a remainder up to this
/// size stays with its block.
pub const MAX_SMALL_REQUEST: u64 = MIB;
pub const SMALL_SEGMENT: u64 = 2 * MIB;
/// Requests from this size on get a segment of their own.
const MIN_UNSHARED_REQUEST: u64 = 10 * MIB;
/// Such a segment is rounded up to a multiple of this.
pub const SEGMENT_ROUNDING: u64 = 2 * MIB;
/// The size of the segments that the other requests share, unless `large_segment_size_mb` sets another.
pub const DEFAULT_LARGE_SEGMENT: u64 = 20 * MIB;

/// The size of the segments that large blocks share, given the text of the allocator's settings.
pub fn large_segment_bytes(settings: &str) -> u64 {
    let value = settings.rsplit_once("large_segment_size_mb").and_then(|(_, rest)| rest.split(',').next());
    let mebibytes = value.and_then(|value| value.trim_matches([':', ' ']).parse::<u32>().ok());
    mebibytes.filter(|size| *size > 0).map_or(DEFAULT_LARGE_SEGMENT, |size| u64::from(size) * MIB)
}

/// The size of the segment that is taken for a request which fits no free block.
pub fn new_segment_bytes(request_bytes: u64, large_segment_bytes: u64) -> u64 {
    match request_bytes {
        ..=MAX_SMALL_REQUEST => SMALL_SEGMENT,
        MIN_UNSHARED_REQUEST.. => request_bytes.next_multiple_of(SEGMENT_ROUNDING),
        _ => large_segment_bytes,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_requests_between_one_and_ten_mebibytes_follow_the_setting() {
        let large = large_segment_bytes("max_split_size_mb:128,large_segment_size_mb: 64");
        let requests = [MIB, MIB + 512, 10 * MIB - 512, 10 * MIB, 11 * MIB];
        assert_eq!(requests.map(|request| new_segment_bytes(request, large) / MIB), [2, 64, 64, 10, 12]);
    }
}
