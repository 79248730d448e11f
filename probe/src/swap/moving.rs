//! The two moves. Each first gets all the memory that it needs, so that a lack of room changes nothing.

use std::collections::BTreeMap;

use vramscope_analysis::plans::swap::Move;
use vramscope_gpu::{GRANULE_BYTES, HostMemorySign};
use vramscope_protocol::{
    MIB,
    action::StepKind,
    problem::{Problem, Result},
    pytorch::BLOCK_ROUNDING,
    text::size,
};

use super::{
    Chunk, Device, HostPage, Swapped, SwappedBlock,
    memory::{Mapping, Physical},
};
use crate::{
    program::{Program, Storages},
    storage::{DataPointer, Deleter},
};

/// Host RAM that a swap leaves untouched, for the program to go on with.
const HOST_MARGIN_BYTES: u64 = 256 * MIB;

pub const UNABLE: &str = "This GPU could not read host RAM when that was tested.";
const CHANGED: &str = "A tensor was resized or shared just before the move, so nothing was moved. Try again.";
const COPY_FAILED: &str = "The driver could not copy the memory, so nothing was moved.";
const PAGE_FAILED: &str =
    "The driver could not move a page, so the memory was moved only in part, or not at all. Every tensor is intact.";

/// Small blocks share a chunk, which is freed with the last of them. Returns the chunks' sizes, and each block's chunk
/// and offset.
fn pack(sizes: impl Iterator<Item = u64>) -> (Vec<u64>, Vec<(usize, u64)>) {
    let (mut chunks, mut places, mut shared) = (Vec::new(), Vec::new(), None);
    for size_bytes in sizes.map(|bytes| bytes.next_multiple_of(BLOCK_ROUNDING)) {
        let is_small = size_bytes <= GRANULE_BYTES / 2;
        let room = shared.filter(|(_, used)| is_small && used + size_bytes <= GRANULE_BYTES);
        let (chunk, offset) = room.unwrap_or_else(|| {
            chunks.push(size_bytes.next_multiple_of(GRANULE_BYTES));
            (chunks.len() - 1, 0)
        });
        shared = if is_small { Some((chunk, offset + size_bytes)) } else { shared };
        places.push((chunk, offset));
    }
    (chunks, places)
}

fn relocated_sizes<'a>(moves: &'a [&Move]) -> impl Iterator<Item = u64> + 'a {
    moves.iter().filter(|one| one.pages.is_empty()).map(|one| one.size_bytes)
}

/// Each page once, with its size.
fn pages_of(moves: &[&Move]) -> BTreeMap<u64, u64> {
    moves.iter().flat_map(|one| one.pages.iter().copied()).collect()
}

/// Fails unless the host has room for these moves, within the process's cgroup limits too.
pub fn check_host_ram(moves: &[&Move]) -> Result<()> {
    let ((chunks, _), pages) = (pack(relocated_sizes(moves)), pages_of(moves));
    let needed = chunks.iter().chain(pages.values()).sum::<u64>();
    match vramscope_system::host_ram::available_bytes(std::process::id(), 0.0) {
        Some(available) if needed > 0 && needed + HOST_MARGIN_BYTES > available => Err(Problem::refused(format!(
            "This needs {} of host RAM, and {} is available, of which {} must stay free. Nothing was moved. Free some \
             RAM, or swap a smaller part.",
            size(needed),
            size(available),
            size(HOST_MARGIN_BYTES)
        ))),
        _ => Ok(()),
    }
}

pub fn no_room(needed_bytes: u64) -> Problem {
    Problem::refused(format!(
        "The GPU has no room for {}, so nothing was moved. Free some GPU memory, or name a smaller part.",
        size(needed_bytes)
    ))
}

/// Each storage with its deleter, if all of them still have their data at these addresses.
fn pointers(storages: &Storages, addresses: impl Iterator<Item = u64>) -> Result<Vec<(DataPointer, Deleter)>> {
    let one = |address| storages.by_address.get(&address).and_then(|it| Some((*it, it.deleter_of(address)?)));
    addresses.map(one).collect::<Option<_>>().ok_or_else(|| Problem::refused(CHANGED))
}

/// Each is a destination, a source and a size.
fn copy_all(device: Device, mut copies: impl Iterator<Item = (u64, u64, u64)>) -> Result<()> {
    let started = copies.try_for_each(|(to, from, size_bytes)| device.mapper.copy(to, from, size_bytes));
    device.mapper.synchronize().and(started).ok_or_else(|| Problem::refused(COPY_FAILED))
}

impl Swapped {
    /// Returns the new addresses of the blocks that got one, in their order.
    pub fn move_out(
        &mut self,
        program: &dyn Program,
        device: Device,
        moves: &[&Move],
        storages: &mut Storages,
    ) -> Result<Vec<u64>> {
        let no_sign =
            || Problem::refused("The process could not open a file, so nothing was moved. Raise `ulimit -n`.");
        self.sign = Some(self.sign.take().or_else(HostMemorySign::new).ok_or_else(no_sign)?);
        if !*self.is_able.get_or_insert_with(|| device.can_use_host_ram()) {
            return Err(Problem::refused(format!("Nothing was swapped. {UNABLE}")));
        }
        check_host_ram(moves)?;
        let ((chunks, places), pages) = (pack(relocated_sizes(moves)), pages_of(moves));
        let chunks: Option<Vec<Mapping>> =
            chunks.iter().map(|size| device.map(&device.create_on_host(*size)?)).collect();
        let pages = pages.into_iter().map(|(page, size)| Some((page, device.create_on_host(size)?)));
        let refused =
            || Problem::refused("The driver could not pin enough host RAM, so nothing was moved. Free some RAM.");
        let (mut chunks, mut pages) =
            (chunks.ok_or_else(refused)?, pages.collect::<Option<Vec<_>>>().ok_or_else(refused)?);
        let (relocated, in_place): (Vec<&Move>, Vec<&Move>) = moves.iter().partition(|one| one.pages.is_empty());
        let targets: Vec<_> =
            places.iter().map(|(at, offset)| (chunks[*at].address, chunks[*at].address + offset)).collect();

        let mut old_blocks = Vec::new();
        let outcome = program.while_still(&mut || {
            let found = pointers(storages, relocated.iter().chain(&in_place).map(|one| one.address))?;
            copy_all(device, relocated.iter().zip(&targets).map(|(one, (_, to))| (*to, one.address, one.size_bytes)))?;
            self.chunks.extend(chunks.drain(..).map(|mapping| (mapping.address, Chunk { mapping, block_count: 0 })));
            for (at, (one, (pointer, deleter))) in relocated.iter().chain(&in_place).zip(found).enumerate() {
                let (chunk, address) = targets.get(at).map_or((None, one.address), |(chunk, to)| (Some(*chunk), *to));
                // SAFETY: the program stands still, and the copy is done.
                unsafe { pointer.set(address, Deleter::of_swapped()) };
                // The release of a neighbour may have left it on the GPU with the probe's deleter.
                let deleter = self.remove(one.address).map_or(deleter, |earlier| earlier.deleter);
                storages.by_address.remove(&one.address);
                storages.by_address.insert(address, pointer);
                let block =
                    SwappedBlock { size_bytes: one.size_bytes, stream: one.stream, deleter, chunk, is_freed: false };
                self.blocks.insert(address, block);
                if let Some(chunk) = chunk.and_then(|start| self.chunks.get_mut(&start)) {
                    chunk.block_count += 1;
                    old_blocks.push((deleter, one.address));
                }
            }
            let note = |page, size_bytes, properties| _ = self.pages.insert(page, HostPage { size_bytes, properties });
            // SAFETY: the program stands still.
            unsafe {
                let outcome = device.replace_pages(std::mem::take(&mut pages), note);
                self.restore_deleters(storages);
                outcome.ok_or_else(|| Problem::refused(PAGE_FAILED))
            }
        });
        // SAFETY: their storages have other memory now.
        old_blocks.into_iter().for_each(|(deleter, address)| unsafe { deleter.free(address) });
        outcome.map(|()| targets.into_iter().map(|(_, address)| address).collect())
    }

    /// Gives PyTorch's deleter back to each block that has kept its address and has no host page. A neighbour's return
    /// can bring that about too.
    ///
    /// # Safety
    /// The program must stand still.
    unsafe fn restore_deleters(&mut self, storages: &Storages) -> Vec<DataPointer> {
        let is_on_gpu = |at: &u64| self.pages_of(*at).next().is_none();
        let addresses: Vec<_> = self.addresses_kept().filter(is_on_gpu).collect();
        let restore = |address| {
            let pointer = storages.by_address.get(&address).filter(|it| it.deleter_of(address).is_some())?;
            // SAFETY: the caller vouches for it, and the data has not moved.
            unsafe { pointer.set(address, self.remove(address)?.deleter) };
            Some(*pointer)
        };
        addresses.into_iter().filter_map(restore).collect()
    }

    /// Device memory for each of these host pages, or none.
    pub(super) fn device_pages(
        &self,
        device: Device,
        pages: impl Iterator<Item = u64>,
    ) -> Option<Vec<(u64, Physical)>> {
        let create = |address| self.pages.get(&address).and_then(|it| device.create(it.size_bytes, &it.properties));
        pages.map(|address| Some((address, create(address)?))).collect()
    }

    /// # Safety
    /// The program must stand still.
    pub(super) unsafe fn return_pages(&mut self, device: Device, pages: &mut Vec<(u64, Physical)>) -> Result<()> {
        // SAFETY: the caller vouches for it.
        let outcome = unsafe { device.replace_pages(std::mem::take(pages), |page, _, _| _ = self.pages.remove(&page)) };
        outcome.ok_or_else(|| Problem::refused(PAGE_FAILED))
    }

    /// Addresses of other devices are ignored. Blocks get their new places in the order given.
    pub fn move_back(
        &mut self,
        program: &dyn Program,
        device: Device,
        addresses: &[u64],
        storages: &Storages,
    ) -> Result<()> {
        let own = addresses.iter().filter_map(|address| Some((*address, self.blocks.get(address)?)));
        let (relocated, in_place): (Vec<_>, Vec<_>) = own.partition(|(_, block)| block.chunk.is_some());
        let pages: BTreeMap<_, _> =
            in_place.iter().flat_map(|(at, it)| self.pages_in(*at, at + it.size_bytes)).collect();
        let requests: Vec<_> = relocated.iter().map(|(_, block)| (block.size_bytes, block.stream)).collect();
        let needed = pages.values().chain(requests.iter().map(|(bytes, _)| bytes)).sum();
        let sources: Vec<_> = relocated.iter().chain(&in_place).map(|(at, block)| (*at, block.deleter)).collect();
        let mut pages = self.device_pages(device, pages.into_keys()).ok_or_else(|| no_room(needed))?;
        let targets = program.allocate(device.gpu, &requests)?;

        let mut has_moved = false;
        let mut restored = Vec::new();
        let mut work = || {
            let found = pointers(storages, sources.iter().map(|(address, _)| *address))?;
            let copies = targets.iter().zip(&sources).zip(&requests);
            copy_all(device, copies.map(|((to, (from, _)), (size_bytes, _))| (*to, *from, *size_bytes)))?;
            has_moved = true;
            for (((pointer, _), (address, deleter)), to) in found.into_iter().zip(&sources).zip(&targets) {
                // SAFETY: the program stands still, and the copy is done.
                unsafe { pointer.set(*to, *deleter) };
                self.remove(*address);
                restored.push(pointer);
            }
            // SAFETY: the program stands still.
            let outcome = unsafe { self.return_pages(device, &mut pages) };
            // SAFETY: the same.
            restored.extend(unsafe { self.restore_deleters(storages) });
            outcome
        };
        let outcome =
            if targets.len() == requests.len() { program.while_still(&mut work) } else { Err(no_room(needed)) };
        if !has_moved {
            // SAFETY: no storage has these blocks.
            targets.iter().zip(&sources).for_each(|(address, (_, deleter))| unsafe { deleter.free(*address) });
            program.perform_on(device.gpu, StepKind::EmptyCache)?;
        }
        outcome.and(program.record_streams(storages, &restored))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_with_no_room_is_refused() {
        let block = |size_bytes| Move { size_bytes, ..Move::default() };
        assert_eq!(check_host_ram(&[&block(MIB)]), Ok(()));
        assert!(check_host_ram(&[&block(MIB), &block(1 << 50)]).unwrap_err().detail.contains("Free some RAM"));
    }

    #[test]
    fn small_blocks_share_a_chunk_and_large_ones_do_not() {
        let (chunks, places) = pack([MIB, 3 * MIB, 512, MIB, 100].into_iter());
        assert_eq!(chunks, [2 * MIB, 4 * MIB, 2 * MIB]);
        assert_eq!(places, [(0, 0), (1, 0), (0, MIB), (2, 0), (2, MIB)]);
    }
}
