//! The exception that the probe raises.

use pyo3::{create_exception, exceptions::PyRuntimeError};

create_exception!(
    vramscope,
    VramscopeError,
    PyRuntimeError,
    "A vramscope error. The message gives the cause and the fix."
);
