//! Sizes as people type them.

use vramscope_protocol::MIB;

pub fn size(typed: &str) -> Result<u64, &'static str> {
    match parse_size::parse_size(typed.trim()) {
        // Taken as bytes, it would be met at once.
        Ok(1..MIB) if typed.trim().parse::<f64>().is_ok() => Err("the size has no unit. Write it as 40GiB or 500MiB"),
        parsed => parsed.map_err(|_| "this is not a size. Write it as 40GiB, 1.5GB or 500MiB"),
    }
}
