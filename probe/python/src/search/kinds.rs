//! Sorts objects by their type, and tells the many that cannot lead to an array from the few that may.

use std::{
    cell::Cell,
    ffi::{c_int, c_void},
};

use pyo3::ffi;
use rustc_hash::{FxHashMap, FxHashSet};

use super::raw::{Object, Traversal};

/// How many references are followed to show that an object leads nowhere. It covers a record of a few small lists.
const LEAF_CHECK_STEPS: u32 = 32;
/// An object with more references, the walk's own included, gets a place. Otherwise each of them would cost a look.
const MAX_LEAF_REFERENCES: isize = 4;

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

/// What is known of a type. `None` for one whose objects refer to nothing, such as numbers and strings.
pub type Kind = Option<(Role, Option<Traversal>)>;

#[derive(Default)]
pub struct Kinds {
    /// By the type's address.
    pub known: FxHashMap<usize, Kind>,
    /// The addresses of the classes at which paths stop.
    pub dead_ends: FxHashSet<usize>,
    steps_left: Cell<u32>,
}

impl Kinds {
    /// Whether a short look shows that the object leads only to numbers and strings.
    ///
    /// Most of a large heap is such records. Looking at one is far cheaper than giving it a place in the graph.
    pub fn is_leaf(&self, object: &Object) -> bool {
        self.steps_left.set(LEAF_CHECK_STEPS);
        // SAFETY: the object is alive, and `self` outlives the call.
        unsafe { Self::look(object.as_ptr(), std::ptr::from_ref(self).cast_mut().cast()) == 0 }
    }

    /// A visitor for `tp_traverse`, which stops at the first result that is not zero.
    unsafe extern "C" fn look(object: *mut ffi::PyObject, this: *mut c_void) -> c_int {
        // SAFETY: `this` is the `Kinds` of `is_leaf`, and a traversal gives only living objects.
        unsafe {
            let kinds = &*this.cast::<Self>();
            let Some(steps_left) = kinds.steps_left.get().checked_sub(1) else { return 1 };
            kinds.steps_left.set(steps_left);
            match kinds.known.get(&(ffi::Py_TYPE(object) as usize)) {
                Some(None) => 0,
                Some(Some((Role::Plain, Some(traversal)))) if ffi::Py_REFCNT(object) <= MAX_LEAF_REFERENCES => {
                    traversal.run(object, Self::look, this)
                }
                Some(Some((Role::Class, _))) => c_int::from(!kinds.dead_ends.contains(&(object as usize))),
                _ => 1,
            }
        }
    }
}
