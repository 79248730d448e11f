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

impl Physical {
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// The caller must release it.
    pub fn into_handle(self) -> Handle {
        std::mem::ManuallyDrop::new(self).handle
    }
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

    /// Puts other memory behind pages of expandable segments, with their values, and hands that memory to PyTorch. `done`
    /// gets each page with its size and the properties of what was there. A page that fails is as it was, like all after it.
    ///
    /// # Safety
    /// No thread or kernel may use the pages or PyTorch's allocator.
    pub unsafe fn replace_pages(
        self,
        pages: Vec<(u64, Physical)>,
        mut done: impl FnMut(u64, u64, Properties),
    ) -> Option<()> {
        let (mapper, mut table) = (self.mapper, None::<HandleTable>);
        let aside: Vec<Mapping> = pages.iter().map(|(_, memory)| self.map(memory)).collect::<Option<_>>()?;
        let started =
            pages.iter().zip(&aside).try_for_each(|((page, _), to)| mapper.copy(to.address, *page, to.size_bytes));
        mapper.synchronize().and(started)?;
        drop(aside);
        for (page, memory) in pages {
            let (size_bytes, (old, properties)) = (memory.size_bytes, mapper.mapped_at(page)?);
            let slot = table.and_then(|known| known.slot(page, size_bytes, old)).or_else(|| {
                table = self.table_of(page, size_bytes);
                table?.slot(page, size_bytes, old)
            })?;
            mapper.unmap(page, size_bytes)?;
            if mapper.map(page, size_bytes, memory.handle, self.gpu).is_none() {
                // PyTorch's handle has kept the old memory alive.
                mapper.map(page, size_bytes, old, self.gpu);
                return None;
            }
            // SAFETY: the caller vouches for it.
            unsafe { slot.set(memory.into_handle()) };
            mapper.release(old);
            done(page, size_bytes, properties);
        }
        Some(())
    }
}
