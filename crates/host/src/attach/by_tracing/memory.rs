//! Another process's memory. After an `exec` there, every access fails.

use std::{fs::File, io, os::unix::fs::FileExt};

use bytemuck::Pod;

pub struct Memory(File);

impl Memory {
    pub fn open(pid: u32) -> io::Result<Self> {
        File::options().read(true).write(true).open(format!("/proc/{pid}/mem")).map(Self)
    }

    pub fn read<T: Pod>(&self, address: u64) -> io::Result<T> {
        Ok(self.read_many(address, 1)?[0])
    }

    pub fn read_many<T: Pod>(&self, address: u64, count: usize) -> io::Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        self.0.read_exact_at(bytemuck::cast_slice_mut(&mut values), address).map(|()| values)
    }

    /// The text up to a zero byte, or the first `limit` bytes of it.
    pub fn text(&self, address: u64, limit: usize) -> io::Result<String> {
        let mut bytes = vec![0; limit];
        self.0.read_at(&mut bytes, address)?;
        Ok(String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into())
    }

    /// It also writes to code, of which the process then has its own copy.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, address)
    }
}
