//! CUDA's virtual memory management.

use std::ffi::c_int;

use cudarc::driver::sys::{CUdevice, CUdevice_attribute, CUpointer_attribute};

use super::cuda::CudaDriver;
use crate::{
    driver::{Driver, Gpu},
    mapper::{Handle, Mapper, Properties},
};

const PINNED: u32 = 1;
const ON_DEVICE: u32 = 1;
const ON_HOST_NODE: u32 = 3;
const READ_WRITE: u32 = 3;
/// CUDA 12.2, of driver 535, is the first that creates such memory on the host.
const FIRST_VERSION: c_int = 12_020;
const TEST_WORD: u32 = 0x5652_414d;

impl CudaDriver {
    fn attribute(&self, name: CUdevice_attribute, gpu: &Gpu) -> Option<c_int> {
        let mut value = 0;
        // SAFETY: it writes one int.
        unsafe { self.cuDeviceGetAttribute(&mut value, name, gpu.ordinal as CUdevice) }.map(|()| value)
    }
}

impl Mapper for CudaDriver {
    fn host_obstacle(&self, gpu: &Gpu) -> Option<&'static str> {
        use CUdevice_attribute::*;
        let mut version = 0;
        // SAFETY: it writes one int.
        unsafe { self.cuDriverGetVersion(&mut version) };
        if self.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED, gpu) == Some(1) {
            Some("This GPU has unified memory, so its memory is host RAM already.")
        } else if version < FIRST_VERSION {
            Some("The NVIDIA driver is too old. Version 535 or newer is needed.")
        } else if self.attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED, gpu) != Some(1) {
            Some("This GPU does not support CUDA's virtual memory management.")
        } else {
            None
        }
    }

    fn host_properties(&self, gpu: &Gpu) -> Properties {
        // A host without NUMA reports -1, and takes 0.
        let node = self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, gpu).unwrap_or(0).max(0);
        Properties { kind: PINNED, location: [ON_HOST_NODE, node as u32], ..Properties::default() }
    }

    fn device_properties(&self, gpu: &Gpu) -> Properties {
        Properties { kind: PINNED, location: [ON_DEVICE, gpu.ordinal], ..Properties::default() }
    }

    fn current_device(&self) -> Option<u32> {
        let mut device = 0;
        // SAFETY: it writes one int.
        unsafe { self.cuCtxGetDevice(&mut device) }.map(|()| device as u32)
    }

    fn is_host(&self, properties: &Properties) -> bool {
        properties.location[0] != ON_DEVICE
    }

    fn create(&self, size_bytes: u64, properties: &Properties) -> Option<Handle> {
        let mut handle = 0;
        // SAFETY: it reads the properties, and writes one handle.
        unsafe { self.cuMemCreate(&mut handle, size_bytes, properties, 0) }.map(|()| Handle(handle))
    }

    fn release(&self, handle: Handle) {
        // SAFETY: memory that is still mapped outlives its handle.
        unsafe { self.cuMemRelease(handle.0) };
    }

    fn mapped_at(&self, address: u64) -> Option<(Handle, Properties)> {
        let (mut handle, mut properties) = (0, Properties::default());
        // SAFETY: each writes one value, and the release pairs with the retain.
        unsafe {
            self.cuMemRetainAllocationHandle(&mut handle, address)?;
            let is_known = self.cuMemGetAllocationPropertiesFromHandle(&mut properties, handle);
            self.cuMemRelease(handle);
            is_known.map(|()| (Handle(handle), properties))
        }
    }

    fn reservation_of(&self, address: u64) -> Option<u64> {
        let (name, mut start) = (CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 0_u64);
        // SAFETY: the attribute is 64 bits wide.
        unsafe { self.cuPointerGetAttributes(1, &name, &(&raw mut start).cast(), address) }?;
        (start != 0).then_some(start)
    }

    fn reserve(&self, size_bytes: u64) -> Option<u64> {
        let mut address = 0;
        // SAFETY: it writes one address.
        unsafe { self.cuMemAddressReserve(&mut address, size_bytes, 0, 0, 0) }.map(|()| address)
    }

    fn unreserve(&self, address: u64, size_bytes: u64) {
        // SAFETY: the driver refuses a range that is not one whole reservation.
        unsafe { self.cuMemAddressFree(address, size_bytes) };
    }

    fn map(&self, address: u64, size_bytes: u64, handle: Handle, gpu: &Gpu) -> Option<()> {
        // SAFETY: it reads one description.
        let allow = |ordinal| unsafe { self.cuMemSetAccess(address, size_bytes, &[ON_DEVICE, ordinal, READ_WRITE], 1) };
        // SAFETY: the driver refuses a range that is mapped already.
        unsafe { self.cuMemMap(address, size_bytes, 0, handle.0, 0) }?;
        if allow(gpu.ordinal).is_none() {
            self.unmap(address, size_bytes);
            return None;
        }
        for other in self.gpus().iter().filter(|other| other.has_context && other.ordinal != gpu.ordinal) {
            allow(other.ordinal);
        }
        Some(())
    }

    fn unmap(&self, address: u64, size_bytes: u64) -> Option<()> {
        // SAFETY: it takes no pointer into this process's own memory.
        unsafe { self.cuMemUnmap(address, size_bytes) }
    }

    fn copy(&self, to: u64, from: u64, size_bytes: u64) -> Option<()> {
        // SAFETY: the driver checks both ranges.
        unsafe { self.cuMemcpyDtoD_v2(to, from, size_bytes) }
    }

    fn synchronize(&self) -> Option<()> {
        // SAFETY: it takes nothing.
        unsafe { self.cuCtxSynchronize() }
    }

    fn can_use(&self, address: u64) -> bool {
        const HALF: u64 = 4096;
        let mut word = 0_u32;
        // SAFETY: the driver checks the ranges, and the last call writes one word.
        let mut round_trip = || unsafe {
            self.cuMemsetD32_v2(address, TEST_WORD, HALF / 4)?;
            self.copy(address + HALF, address, HALF)?;
            self.synchronize()?;
            self.cuMemcpyDtoH_v2(&mut word, address + HALF, 4)
        };
        round_trip().is_some() && word == TEST_WORD
    }

    fn is_capturing(&self, stream: u64) -> bool {
        let mut status = 0;
        // SAFETY: it writes one int.
        unsafe { self.cuStreamIsCapturing(stream, &mut status) }.is_some() && status != 0
    }

    fn free_bytes(&self) -> Option<u64> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two sizes.
        unsafe { self.cuMemGetInfo_v2(&mut free, &mut total) }.map(|()| free)
    }
}
