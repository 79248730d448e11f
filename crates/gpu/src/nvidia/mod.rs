//! NVIDIA's NVML and CUDA driver.

pub mod calls;
mod card;
pub mod checkpoint;
pub mod cuda;
mod mapping;
pub mod nvml;
pub mod processes;
pub mod signs;
