//! Reads tensors' storages where they lie in memory, once a heap has shown that it has many.
//!
//! Asking a tensor for its storage makes a Python object that PyTorch keeps for as long as the storage: about a
//! microsecond and a hundred bytes of the program's RAM for each. No layout is taken on trust. The places are those that
//! hold what PyTorch has just reported, and the first storage of each kind is read both ways.

use rustc_hash::FxHashMap;
use vramscope_probe::read_words;

/// So many tensors are asked in the ordinary way.
const ASKED_FIRST: usize = 2000;
const MAX_KINDS: usize = 64;
const MAX_TRIES: usize = 100;
/// In words from a storage's address of its data. A deleter, its context and the device come between.
const DELETER: usize = 1;
const DEVICE: usize = 3;
const SIZE: usize = 4;
const FLAGS: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub struct Storage {
    /// Of the C++ object.
    pub object: u64,
    pub address: u64,
    pub size_bytes: u64,
    /// None for the CPU.
    pub ordinal: Option<u32>,
    pub is_resizable: bool,
}

/// Each C++ class is known by the address of its table of functions, which is an object's first word.
#[derive(Clone, Copy)]
struct Layout {
    tensor_class: u64,
    storage_class: u64,
    /// In words, within a tensor and within a storage.
    storage_at: usize,
    data_at: usize,
}

/// A storage's deleter, device and flags.
type Kind = (u64, u16, u16);

#[derive(Default)]
pub struct Storages {
    asked: usize,
    tries: usize,
    layout: Option<Layout>,
    /// The first storage of each kind, if both ways of reading it agreed.
    kinds: FxHashMap<Kind, Option<Storage>>,
}

/// # Safety
/// `object` must be alive, and have that many words.
unsafe fn word(object: u64, at: usize) -> u64 {
    // SAFETY: the caller vouches for it.
    unsafe { (object as *const u64).add(at).read_volatile() }
}

/// How many references C++ has to a tensor or a storage, which must be alive. The count follows the class.
pub unsafe fn use_count(object: u64) -> usize {
    // SAFETY: the caller vouches for it. Where the word also has the weak count, that is its upper half.
    unsafe { word(object, 1) as u32 as usize }
}

impl Storages {
    /// The storage's object, address, size and kind. `tensor` is the C++ object of a living tensor.
    unsafe fn raw(&self, tensor: u64) -> Option<(u64, u64, u64, Kind)> {
        let Layout { tensor_class, storage_class, storage_at, data_at } = self.layout?;
        // SAFETY: each object's class is checked before any other word of it is read, and those were found in that class.
        unsafe {
            let storage = (word(tensor, 0) == tensor_class).then(|| word(tensor, storage_at))?;
            if storage == 0 || word(storage, 0) != storage_class {
                return None;
            }
            let field = |at| word(storage, data_at + at);
            Some((storage, field(0), field(SIZE), (field(DELETER), field(DEVICE) as u16, field(FLAGS) as u16)))
        }
    }

    /// `None` where PyTorch has to be asked.
    ///
    /// # Safety
    /// `tensor` must be the C++ object of a living tensor.
    pub unsafe fn read(&self, tensor: u64) -> Option<Storage> {
        // SAFETY: the caller vouches for it.
        let (object, address, size_bytes, kind) = unsafe { self.raw(tensor) }?;
        let like = (*self.kinds.get(&kind)?)?;
        (address != 0 && size_bytes as i64 > 0).then_some(Storage { object, address, size_bytes, ..like })
    }

    /// Where the storage, which must be alive, has the address of its data.
    pub fn data_place(&self, storage: Storage) -> Option<u64> {
        // SAFETY: a living object's first word is its class.
        let known = self.layout.filter(|layout| unsafe { word(storage.object, 0) } == layout.storage_class);
        let data_at = known.map(|layout| layout.data_at).or_else(|| Some(find_data(storage)?.1))?;
        Some(storage.object + (data_at * size_of::<u64>()) as u64)
    }

    /// Takes note of what PyTorch said of this tensor's storage. `is_plain` says that it is an ordinary dense one.
    ///
    /// # Safety
    /// As for `read`.
    pub unsafe fn learn(&mut self, tensor: u64, said: Storage, is_plain: impl FnOnce() -> bool) {
        self.asked += 1;
        if self.asked > ASKED_FIRST && self.layout.is_none() && self.tries < MAX_TRIES && is_plain() {
            self.tries += 1;
            self.layout = find_layout(tensor, said);
        }
        // SAFETY: the caller vouches for it.
        if let Some((object, address, size_bytes, kind)) = unsafe { self.raw(tensor) }
            && self.kinds.len() < MAX_KINDS
        {
            let agrees = said == Storage { object, address, size_bytes, ..said };
            self.kinds.entry(kind).or_insert(agrees.then_some(said));
        }
    }
}

fn find_layout(tensor: u64, said: Storage) -> Option<Layout> {
    let (of_tensor, (of_storage, data_at)) = (read_words::<6>(tensor)?, find_data(said)?);
    Some(Layout {
        tensor_class: of_tensor[0],
        storage_class: of_storage[0],
        storage_at: of_tensor.iter().position(|word| *word == said.object)?,
        data_at,
    })
}

/// The storage's first words, and which of them is the address of its data.
fn find_data(said: Storage) -> Option<([u64; 10], usize)> {
    let words = read_words(said.object)?;
    let is_data = |from: &[u64]| (from[0], from[SIZE]) == (said.address, said.size_bytes);
    Some((words, words.windows(FLAGS + 1).position(is_data)?))
}

/// The oldest versions do not tell this. It is their second flag.
pub fn read_resizable(said: Storage) -> bool {
    find_data(said).is_some_and(|(words, data_at)| words[data_at + FLAGS].to_ne_bytes()[1] == 1)
}
