//! Physical memory that is given back unless someone takes it over, and the two ways in which it comes into use.

use vramscope_gpu::{GRANULE_BYTES, Gpu, Handle, Mapper, Properties};

use super::handle_table::HandleTable;
use crate::program::CountersAddress;

/// A GPU, which must be bound.
#[derive(Clone, Copy)]
pub struct Device<'a> {
    pub mapper: &'static dyn Mapper,
    pub gpu: &'a Gpu,
    pub counters: Option<CountersAddress>,
}

pub struct Physical {
    mapper: &'static dyn Mapper,
    handle: Handle,
    size_bytes: u64,
}

impl Drop for Physical {
    fn drop(&mut self) {
        self.mapper.release(self.handle);
    }
}

/// Memory at an address of its own. It is unmapped when this is dropped, so no kernel may be using it then.
pub struct Mapping {
    mapper: &'static dyn Mapper,
    pub address: u64,
    pub size_bytes: u64,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.mapper.unmap(self.address, self.size_bytes);
        self.mapper.unreserve(self.address, self.size_bytes);
    }
}

impl Device<'_> {
    pub fn create(self, size_bytes: u64, properties: &Properties) -> Option<Physical> {
        Some(Physical { mapper: self.mapper, handle: self.mapper.create(size_bytes, properties)?, size_bytes })
    }

    pub fn create_on_host(self, size_bytes: u64) -> Option<Physical> {
        self.create(size_bytes.next_multiple_of(GRANULE_BYTES), &self.mapper.host_properties(self.gpu))
    }

    /// The mapping keeps the memory alive.
    pub fn map(self, memory: &Physical) -> Option<Mapping> {
        let (mapper, size_bytes) = (self.mapper, memory.size_bytes);
        let address = mapper.reserve(size_bytes)?;
        if mapper.map(address, size_bytes, memory.handle, self.gpu).is_none() {
            mapper.unreserve(address, size_bytes);
            return None;
        }
        Some(Mapping { mapper, address, size_bytes })
    }

    pub fn can_use_host_ram(self) -> bool {
        let mapping = self.create_on_host(GRANULE_BYTES).and_then(|memory| self.map(&memory));
        mapping.is_some_and(|mapping| self.mapper.can_use(mapping.address))
    }

    pub fn table_of(self, page: u64, page_bytes: u64) -> Option<HandleTable> {
        HandleTable::find(self.mapper, self.counters?, page, page_bytes)
    }

    /// Puts `memory` behind a page of an expandable segment, with the page's values, and hands it to PyTorch. Returns the
    /// properties of what was there. After a failure the page is as it was. `table` remembers the last page's.
    ///
    /// # Safety
    /// No thread or kernel may use the page or PyTorch's allocator, and none may have since `table` was found.
    pub unsafe fn replace_page(
        self,
        page: u64,
        memory: Physical,
        table: &mut Option<HandleTable>,
    ) -> Option<Properties> {
        let (mapper, size_bytes) = (self.mapper, memory.size_bytes);
        let (old, properties) = mapper.mapped_at(page)?;
        let slot = table.and_then(|known| known.slot(page, size_bytes, old)).or_else(|| {
            *table = self.table_of(page, size_bytes);
            (*table)?.slot(page, size_bytes, old)
        })?;
        let aside = self.map(&memory)?;
        mapper.copy(aside.address, page, size_bytes).and(mapper.synchronize())?;
        drop(aside);
        mapper.unmap(page, size_bytes)?;
        if mapper.map(page, size_bytes, memory.handle, self.gpu).is_none() {
            // PyTorch's handle has kept the old memory alive.
            mapper.map(page, size_bytes, old, self.gpu);
            return None;
        }
        // SAFETY: the caller vouches for it.
        unsafe { slot.set(memory.handle) };
        std::mem::forget(memory);
        mapper.release(old);
        Some(properties)
    }
}
