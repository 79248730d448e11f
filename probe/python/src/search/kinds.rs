//! Sorts objects by their type, and tells the many that cannot lead to an array from the few that may.

use std::{
    cell::Cell,
    ffi::{c_int, c_void},
};

use pyo3::ffi;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    addresses::{AddressKind, Addresses},
    raw::{Object, Traversal, prefetch},
};

/// How many references are followed to show that an object leads nowhere. It covers a record of a few small lists.
const LEAF_CHECK_STEPS: u32 = 32;
/// An object with more references, the walk's own included, gets a place. Otherwise each of them would cost a look.
const MAX_LEAF_REFERENCES: isize = 4;
/// Every reference costs a look at its type, and nearly all are to a few dozen types.
const RECENT_TYPES: usize = 256;
/// So many of an object's references are loaded side by side.
const BATCH: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Plain,
    Class,
    Tensor,
    Storage,
    AutogradNode,
    Ndarray,
    Foreign,
}

/// What a confirmation names, if it would go.
#[derive(Clone, Copy, PartialEq)]
pub enum Notable {
    Finalizer,
    Module,
    Parameter,
    Queue,
}

/// What is known of a type.
#[derive(Clone, Copy)]
pub struct Kind {
    pub role: Role,
    pub traversal: Option<Traversal>,
    pub has_finalizer: bool,
    pub notable: Option<Notable>,
    /// A later stage looks at each of its objects: functions, generators, tasks and the insides of resources.
    pub is_examined: bool,
    /// Each of its objects gets a place in the graph, whatever it leads to.
    pub is_always_placed: bool,
    /// Set if its objects may be addresses, and those are wanted.
    pub address: Option<AddressKind>,
}

impl Kind {
    /// As numbers and strings do.
    pub fn refers_to_nothing(self) -> bool {
        self.traversal.is_none() && !self.is_always_placed
    }
}

/// What the check for a leaf does with an object of one type.
#[derive(Clone, Copy)]
enum Look {
    Leaf,
    Address(AddressKind),
    Inside(Traversal),
    Class,
    NoLeaf,
}

pub struct Kinds {
    /// By the type's address.
    known: FxHashMap<usize, Kind>,
    recent: [Cell<(usize, Look)>; RECENT_TYPES],
    /// The addresses of the classes at which paths stop.
    pub dead_ends: FxHashSet<usize>,
    pub addresses: Option<Addresses>,
    steps_left: Cell<u32>,
}

/// The references of one object that need a place in the graph.
#[derive(Default)]
pub struct Branches {
    pub found: Vec<*mut ffi::PyObject>,
    /// Those that are on their way into the processor's cache, and have not been looked at.
    waiting: Vec<*mut ffi::PyObject>,
    /// With the leaves.
    pub reference_count: usize,
}

impl Default for Kinds {
    fn default() -> Self {
        Self {
            known: FxHashMap::default(),
            recent: [const { Cell::new((0, Look::NoLeaf)) }; RECENT_TYPES],
            dead_ends: FxHashSet::default(),
            addresses: None,
            steps_left: Cell::new(0),
        }
    }
}

impl Kinds {
    pub fn get(&self, kind: usize) -> Option<Kind> {
        self.known.get(&kind).copied()
    }

    pub fn set(&mut self, address: usize, kind: Kind) {
        self.known.insert(address, kind);
        self.slot(address).set((0, Look::NoLeaf));
    }

    fn slot(&self, kind: usize) -> &Cell<(usize, Look)> {
        &self.recent[(kind >> 4) % RECENT_TYPES]
    }

    #[cold]
    fn recall(&self, address: usize) -> Look {
        let look = match self.get(address) {
            Some(Kind { role: Role::Class, .. }) => Look::Class,
            None | Some(Kind { is_always_placed: true, .. }) => Look::NoLeaf,
            Some(Kind { address: Some(kind), traversal: None, .. }) => Look::Address(kind),
            Some(Kind { address: Some(_), .. }) => Look::NoLeaf,
            Some(kind) => kind.traversal.map_or(Look::Leaf, Look::Inside),
        };
        self.slot(address).set((address, look));
        look
    }

    /// Whether a short look shows that the object, which must be alive, leads only to numbers and strings.
    ///
    /// Most of a large heap is such records. Looking at one is far cheaper than giving it a place in the graph.
    pub unsafe fn is_leaf(&self, object: *mut ffi::PyObject) -> bool {
        self.steps_left.set(LEAF_CHECK_STEPS);
        // SAFETY: the caller vouches for the object, and `self` outlives the call.
        unsafe { Self::look(object, std::ptr::from_ref(self).cast_mut().cast()) == 0 }
    }

    /// A visitor for `tp_traverse`, which stops at the first result that is not zero.
    unsafe extern "C" fn look(object: *mut ffi::PyObject, this: *mut c_void) -> c_int {
        // SAFETY: `this` is the `Kinds` of `is_leaf`, and a traversal gives only living objects.
        unsafe {
            let kinds = &*this.cast::<Self>();
            let Some(steps_left) = kinds.steps_left.get().checked_sub(1) else { return 1 };
            kinds.steps_left.set(steps_left);
            let kind = (*object).ob_type as usize;
            let (recent, look) = kinds.slot(kind).get();
            match if recent == kind { look } else { kinds.recall(kind) } {
                Look::Leaf => 0,
                Look::Address(kind) => {
                    kinds.addresses.iter().for_each(|all| all.note(object, kind));
                    0
                }
                Look::Inside(traversal) if ffi::Py_REFCNT(object) <= MAX_LEAF_REFERENCES => {
                    traversal.run(object, Self::look, this)
                }
                Look::Class => c_int::from(!kinds.dead_ends.contains(&(object as usize))),
                Look::Inside(_) | Look::NoLeaf => 1,
            }
        }
    }

    /// Fills `branches` in for `object`, whose type has this traversal. False if there was no memory for all of them.
    pub fn find_branches(&self, object: &Object, traversal: Traversal, branches: &mut Branches) -> bool {
        unsafe extern "C" fn keep(referent: *mut ffi::PyObject, state: *mut c_void) -> c_int {
            // SAFETY: `state` is the pair that was passed below.
            let (kinds, branches) = unsafe { &mut *state.cast::<(&Kinds, &mut Branches)>() };
            branches.reference_count += 1;
            if !referent.is_null() {
                prefetch(referent);
                branches.waiting.push(referent);
            }
            c_int::from(branches.waiting.len() == BATCH && !kinds.sort_out(branches))
        }
        branches.found.clear();
        branches.reference_count = 0;
        // SAFETY: the object is alive and of this type, and no Python code runs.
        let failure =
            unsafe { traversal.run(object.as_ptr(), keep, std::ptr::from_mut(&mut (self, &mut *branches)).cast()) };
        self.sort_out(branches) && failure == 0
    }

    fn sort_out(&self, Branches { found, waiting, .. }: &mut Branches) -> bool {
        let has_room = found.try_reserve(waiting.len()).is_ok();
        // SAFETY: the object that is being traversed keeps them alive.
        found.extend(waiting.drain(..).filter(|referent| has_room && !unsafe { self.is_leaf(*referent) }));
        has_room
    }
}
