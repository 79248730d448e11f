//! Reads this process's memory through the kernel, so that a wrong address is an error and not a crash.

pub const WORD: u64 = size_of::<u64>() as u64;
pub const PAGE_WORDS: usize = 512;
const PAGE: u64 = PAGE_WORDS as u64 * WORD;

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

/// The words from `address` to the end of that many pages, or of those that are mapped.
pub fn words_from(address: u64, pages: u64) -> Vec<u64> {
    let page = |at: u64| read_words::<PAGE_WORDS>((address / PAGE + at).checked_mul(PAGE)?);
    (0..pages).map_while(page).flatten().skip((address % PAGE / WORD) as usize).collect()
}
