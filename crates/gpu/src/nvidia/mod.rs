//! NVIDIA's NVML and CUDA driver.

mod card;
pub mod checkpoint;
pub mod cuda;
pub mod nvml;
pub mod processes;
pub mod signs;
