//! Lists what is registered with `atexit`, which has no call for that.
//!
//! No layout is taken on trust. The table is the one that has the probe's own exit function, and as many entries as
//! `atexit` reports.

use std::sync::OnceLock;

use pyo3::{
    ffi,
    prelude::*,
    types::{PyList, PyTuple},
};
use vramscope_probe::{read_scattered, read_words};

use super::raw::{self, Object};

/// The table's address lies within so many bytes of the start of the interpreter's state.
const STATE_BYTES: u64 = 256 << 10;
const MAX_ENTRIES: usize = 100_000;

unsafe extern "C" {
    fn PyInterpreterState_Get() -> *mut std::ffi::c_void;
}

/// A function, the tuple of its arguments, and the dictionary of its keyword arguments. Only the function must be there.
pub type Entry<'py> = [Option<Object<'py>>; 3];

/// Up to 3.13, the state has the address of an array of addresses, and then the number of entries in 32 bits.
fn read_table(place: u64, count: usize, own: u64) -> Option<Vec<[u64; 3]>> {
    let [table, counts] = read_words(place)?;
    if counts as u32 as usize != count || count > (counts >> 32) as usize {
        return None;
    }
    let mut addresses = vec![0; count];
    read_scattered([(table, 8 * count)], &mut addresses)?;
    let entries: Vec<[u64; 3]> = addresses.into_iter().filter(|at| *at != 0).map(read_words).collect::<Option<_>>()?;
    entries.iter().any(|entry| entry[0] == own).then_some(entries)
}

fn find_table(count: usize, own: u64) -> Option<u64> {
    // SAFETY: the GIL is held.
    let state = unsafe { PyInterpreterState_Get() } as u64;
    let blocks = (state..state + STATE_BYTES).step_by(512).map_while(|at| Some((at, read_words::<65>(at)?)));
    let places = blocks.flat_map(|(at, words)| {
        (0..64).filter(move |word| words[word + 1] as u32 as usize == count).map(move |word| at + 8 * word as u64)
    });
    places.into_iter().find(|place| read_table(*place, count, own).is_some())
}

/// `own` is the probe's exit function, `count` is `atexit._ncallbacks`, and `everything` is what the collector tracks.
/// With the entries comes their table, where that is an object.
pub fn entries<'py>(
    own: &Object<'py>,
    count: &Object<'py>,
    everything: &Bound<'py, PyList>,
) -> Option<(Vec<Entry<'py>>, Option<Object<'py>>)> {
    static PLACE: OnceLock<Option<u64>> = OnceLock::new();
    let (py, address) = (own.py(), raw::address(own) as u64);
    let count = count.call0().ok()?.extract().ok().filter(|count| (2..MAX_ENTRIES).contains(count))?;
    if py.version_info().minor >= 14 {
        // From then on it is an ordinary list of tuples.
        let is_own = |entry: Object| {
            entry.is_exact_instance_of::<PyTuple>() && raw::items(&entry).next().is_some_and(|it| it.is(own))
        };
        let mut lists = everything.iter().filter(|it| it.cast_exact::<PyList>().is_ok_and(|list| list.len() == count));
        let table = lists.find(|list| raw::items(list).any(is_own))?;
        let entry = |tuple: Object<'py>| {
            let mut items = raw::items(&tuple);
            [items.next(), items.next(), items.next()]
        };
        let entries = raw::items(&table).filter(|it| it.is_exact_instance_of::<PyTuple>()).map(entry).collect();
        return Some((entries, Some(table)));
    }
    let place = (*PLACE.get_or_init(|| find_table(count, address)))?;
    // SAFETY: `atexit` owns a reference to each of these that is not null, and the GIL is held.
    let object = |at: u64| unsafe { Bound::from_borrowed_ptr_or_opt(py, at as *mut ffi::PyObject) };
    Some((read_table(place, count, address)?.into_iter().map(|entry| entry.map(object)).collect(), None))
}
