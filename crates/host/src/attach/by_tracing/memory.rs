//! Another process's memory. After an `exec` there, every access fails.

use std::{
    fs::{File, TryLockError},
    io,
    os::unix::fs::FileExt,
};

use bytemuck::Pod;

pub struct Memory(File);

impl Memory {
    pub fn open(pid: u32) -> io::Result<Self> {
        File::open(format!("/proc/{pid}/mem")).map(Self)
    }

    pub fn read<T: Pod>(&self, address: u64) -> io::Result<T> {
        Ok(self.read_many(address, 1)?[0])
    }

    pub fn read_many<T: Pod>(&self, address: u64, count: usize) -> io::Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        self.0.read_exact_at(bytemuck::cast_slice_mut(&mut values), address).map(|()| values)
    }

    /// Fewer where the mapping ends.
    pub fn words_up_to(&self, address: u64, count: usize) -> Vec<u64> {
        let mut words = vec![0; count];
        let length = self.0.read_at(bytemuck::cast_slice_mut(&mut words), address).unwrap_or(0);
        words.truncate(length / size_of::<u64>());
        words
    }

    /// The text up to a zero byte, or the first `limit` bytes of it.
    pub fn text(&self, address: u64, limit: usize) -> io::Result<String> {
        let mut bytes = vec![0; limit];
        self.0.read_at(&mut bytes, address)?;
        Ok(String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into())
    }

    /// False while another `attach` has this process. Only someone who may trace it can open the file, and so lock it.
    pub fn try_lock(&self) -> bool {
        !matches!(self.0.try_lock(), Err(TryLockError::WouldBlock))
    }
}
