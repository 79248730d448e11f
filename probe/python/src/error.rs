//! The exception that the probe raises.

use pyo3::{create_exception, exceptions::PyRuntimeError};

create_exception!(vramscope, VramscopeError, PyRuntimeError, "What went wrong, and the fix.");
