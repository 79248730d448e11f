//! What library adapters cannot do safely in Python.

use pyo3::{
    prelude::*,
    types::{PyDict, PyList, PyTuple},
};
use vramscope_gpu::loaded_driver;
use vramscope_probe::Counters;
use vramscope_protocol::{owner::Purpose, pytorch};

use crate::gc_pause;

/// What `library` has taken on a GPU for buffers of its own, when it was called through a file with `through` in its path.
#[pyfunction]
pub fn buffer_bytes(py: Python, ordinal: u32, library: &str, through: &str) -> Option<u64> {
    py.detach(|| vramscope_probe::seen_bytes(ordinal, Some(library), Purpose::Buffers, through))
}

#[pyfunction]
pub fn allocations_version() -> u64 {
    vramscope_gpu::allocations_version()
}

/// The objects of exactly that class. Python code must not hold the list of all objects, which has tuples that other
/// threads are still building.
#[pyfunction]
pub fn objects_of<'py>(class: Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let all = gc_pause::gc(class.py())?.call_method0("get_objects")?.cast_into::<PyList>()?;
    Ok(all.iter().filter(|object| object.get_type().is(&class)).collect())
}

/// `None` unless all of them can be read.
#[pyfunction]
pub fn read_words(address: u64, count: usize) -> Option<Vec<u64>> {
    let mut words = vec![0; count];
    vramscope_probe::read_scattered([(address, 8 * count)], &mut words).map(|()| words)
}

/// Calls a native function while `namespace` has None under `name`, unless it has that name. No bytecode runs
/// meanwhile, so no other thread sees it.
#[pyfunction]
pub fn call_masking<'py>(
    namespace: Bound<PyDict>,
    name: &str,
    function: Bound<'py, PyAny>,
    arguments: Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    let is_masked = !namespace.contains(name)? && namespace.set_item(name, None::<bool>).is_ok();
    let result = function.call1(arguments);
    if is_masked && namespace.get_item(name)?.is_some_and(|value| value.is_none()) {
        namespace.del_item(name)?;
    }
    result
}

/// Calls a native function, unless `obstacles` has an item. No other thread can add one between the look and the call.
#[pyfunction]
#[pyo3(signature = (obstacles, function, *arguments))]
pub fn call_unless<'py>(
    obstacles: Bound<PyList>,
    function: Bound<'py, PyAny>,
    arguments: Bound<'py, PyTuple>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    obstacles.is_empty().then(|| function.call1(arguments)).transpose()
}

#[pyfunction]
pub fn find_counters(py: Python, ordinal: u32, values: Option<Counters>) -> Option<vramscope_probe::CountersAddress> {
    py.detach(|| vramscope_probe::find_counters(ordinal, values.as_ref()))
}

#[pyfunction]
pub fn read_counters(address: vramscope_probe::CountersAddress) -> Option<Counters> {
    vramscope_probe::read_counters(address)
}

/// The sizes of the segments that PyTorch's small and large blocks share.
#[pyfunction]
pub fn segment_bytes(settings: &str) -> (u64, u64) {
    (pytorch::SMALL_SEGMENT, pytorch::large_segment_bytes(settings))
}

#[pyfunction]
pub fn driver_in_use(py: Python) -> bool {
    py.detach(|| loaded_driver().is_some())
}

/// (ordinal, bytes, buffer id) of the driver allocation at each address.
#[pyfunction]
pub fn allocations(py: Python, addresses: Vec<u64>) -> Vec<Option<(u32, u64, u64)>> {
    py.detach(|| {
        let driver = loaded_driver();
        let found = |address| driver?.pointer(address).map(|at| (at.ordinal, at.size_bytes, at.buffer_id));
        addresses.into_iter().map(found).collect()
    })
}

#[pyfunction]
pub fn free_orphan(py: Python, address: u64, buffer_id: u64) -> bool {
    py.detach(|| loaded_driver().is_some_and(|driver| driver.free_orphan(address, buffer_id)))
}

/// The host RAM that can be taken without swapping or meeting a cgroup's limit.
#[pyfunction]
pub fn available_host_ram(py: Python) -> Option<u64> {
    py.detach(|| vramscope_system::host_ram::available_bytes(std::process::id(), 0.0))
}

/// Whether any thread runs code from that folder. Python code could yield the GIL while it holds a frame, and the frame
/// would then keep the program's variables alive.
#[pyfunction]
pub fn is_running_in(py: Python, folder: &str) -> PyResult<bool> {
    use crate::search::frames::{code_text, running};
    Ok(running(py)?.iter().any(|one| code_text(&one.frame, "co_filename").contains(folder)))
}
