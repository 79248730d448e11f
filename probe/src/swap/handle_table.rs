//! Finds where PyTorch keeps the handle of each page of an expandable segment.
//!
//! PyTorch releases that handle when it unmaps the page, so a page that gets other memory needs the new handle there. No
//! layout is taken on trust: the place is the one that has the handle which the driver reports for that very page.

use vramscope_gpu::{Handle, Mapper};

use crate::{
    own_memory::{WORD, read_words, words_from},
    program::CountersAddress,
};

/// How far past its counters a device's allocator is searched for its list of expandable segments.
const ALLOCATOR_PAGES: u64 = 3;
/// There is one for each stream and pool.
const MAX_SEGMENTS: u64 = 4096;
const SEGMENT_WORDS: usize = 16;
/// The sizes that an entry may have. It is a handle, a flag and, in newer versions, what was exported of the handle.
const ENTRY_BYTES: std::ops::RangeInclusive<u64> = 16..=128;

/// The entries of one reservation, which stay where they are until PyTorch next maps or unmaps a page.
#[derive(Clone, Copy)]
pub struct HandleTable {
    reservation: u64,
    /// Of the first page's handle.
    first: u64,
    end: u64,
    entry_bytes: u64,
}

impl HandleTable {
    /// The table of the segment that has this page.
    pub fn find(mapper: &dyn Mapper, (counters, _): CountersAddress, page: u64, page_bytes: u64) -> Option<Self> {
        let (reservation, (handle, _)) = (mapper.reservation_of(page)?, mapper.mapped_at(page)?);
        let words = words_from(counters, ALLOCATOR_PAGES);
        let lists =
            words.windows(2).filter(|ends| (WORD..=MAX_SEGMENTS * WORD).contains(&ends[1].wrapping_sub(ends[0])));
        let pointers = lists.flat_map(|ends| (ends[0]..ends[1]).step_by(WORD as usize).map_while(read_words::<1>));
        let segments = pointers.filter_map(|[pointer]| read_words::<SEGMENT_WORDS>(pointer));
        segments.filter(|fields| fields.contains(&reservation) && fields.contains(&page_bytes)).find_map(|fields| {
            let vectors = fields.windows(2).filter(|ends| ends[0] < ends[1]);
            let mut tables = vectors.flat_map(|ends| Self::candidates(reservation, ends[0], ends[1]));
            tables.find(|table| table.slot(page, page_bytes, handle).is_some() && table.ends_well(mapper, page_bytes))
        })
    }

    /// PyTorch keeps no entries past its last mapped page. The smallest size of entry for which this holds is the true one,
    /// even where an unused entry still has a handle that the driver has given out again.
    fn ends_well(self, mapper: &dyn Mapper, page_bytes: u64) -> bool {
        let last = self.reservation + (self.end - self.first - 1) / self.entry_bytes * page_bytes;
        mapper.mapped_at(last).is_some_and(|(handle, _)| self.slot(last, page_bytes, handle).is_some())
    }

    /// The smallest first. An entry has its flag before the handle in old versions, and after it in new ones.
    fn candidates(reservation: u64, start: u64, end: u64) -> impl Iterator<Item = Self> {
        let sizes = ENTRY_BYTES.step_by(WORD as usize).filter(move |bytes| (end - start).is_multiple_of(*bytes));
        sizes.flat_map(move |entry_bytes| {
            [start, start + WORD].map(|first| Self { reservation, first, end, entry_bytes })
        })
    }

    /// The page's entry, if that has this handle.
    pub fn slot(self, page: u64, page_bytes: u64, handle: Handle) -> Option<Slot> {
        let at = self.first.checked_add(page.checked_sub(self.reservation)? / page_bytes * self.entry_bytes)?;
        (at < self.end && read_words(at)? == [handle.0]).then_some(Slot(at))
    }
}

pub struct Slot(u64);

impl Slot {
    /// # Safety
    /// No thread may have entered PyTorch's allocator since the slot was found.
    pub unsafe fn set(self, handle: Handle) {
        // SAFETY: the caller vouches for it.
        unsafe { (self.0 as *mut u64).write_volatile(handle.0) }
    }
}
