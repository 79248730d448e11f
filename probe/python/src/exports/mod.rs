//! The functions that Python calls, with a module for each subject. `_native.pyi` has their types.
//!
//! Every function that may wait for the engine, the driver or the dynamic loader releases the GIL first, since whoever
//! has their lock may be waiting for it.

mod actions;
mod adapters;
mod call;
mod cells;
mod failures;
mod lifecycle;
mod peaks;
mod readings;
mod rescue;
mod safe_points;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        actions::{act, actions, run_action},
        adapters::{
            allocations, allocations_version, available_host_ram, buffer_bytes, call_masking, call_unless,
            driver_in_use, find_counters, free_orphan, is_running_in, objects_of, read_counters, read_words,
            segment_bytes,
        },
        cells::{announcements, cell_ended, cell_started, is_lost, is_parked, shell_state},
        failures::{explain, explain_caught, failed, input_of, oom_is_due},
        lifecycle::{adapters_changed, after_fork, keep_peak, set_rank, start, stop, watch_driver},
        peaks::{StepBlock, calibrate_operators, has_instances, phase_ended, phase_started, show_peak},
        readings::{format_size, holders, ledgers, owners, parse_device, parse_size, show_overview, show_owners},
        rescue::{rescue, rescue_line, set_cell_waiting, show_rescue, wake_command},
        safe_points::{after_optimizer_step, safe_point, wants_safe_point},
    };
    #[pymodule_export]
    use crate::error::VramscopeError;

    #[pymodule_init]
    fn init(_module: &Bound<PyModule>) -> PyResult<()> {
        vramscope_probe::init_diagnostics();
        Ok(())
    }
}
