//! Reads this process's memory through the kernel, so that a wrong address is an error and not a crash.

/// Fills `words` from these places, one after another, if all of them are mapped. A place is an address and a length.
pub fn read_scattered<const N: usize>(places: [(u64, usize); N], words: &mut [u64]) -> Option<()> {
    let length = size_of_val(words);
    let into = libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len: length };
    let from = places.map(|(address, iov_len)| libc::iovec { iov_base: address as *mut _, iov_len });
    // SAFETY: it writes only to `words`, and the kernel checks the other addresses.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), &into, 1, from.as_ptr(), N as _, 0) };
    (read == length as isize).then_some(())
}

pub fn read_words<const N: usize>(address: u64) -> Option<[u64; N]> {
    let mut words = [0; N];
    read_scattered([(address, size_of_val(&words))], &mut words).map(|()| words)
}
