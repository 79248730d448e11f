//! A set of small numbers that finds a number's neighbours without a search through a tree of keys.

/// The first level has a bit for each number. Each other has a bit for each word below it that is not zero.
pub struct Places(Vec<Vec<u64>>);

impl Places {
    /// An empty set, for the numbers below `limit`.
    pub fn below(limit: usize) -> Self {
        let lengths = std::iter::successors(Some(limit.div_ceil(64)), |words| (*words > 1).then(|| words.div_ceil(64)));
        Self(lengths.map(|words| vec![0; words]).collect())
    }

    pub fn insert(&mut self, mut at: usize) {
        for level in &mut self.0 {
            level[at / 64] |= 1 << (at % 64);
            at /= 64;
        }
    }

    /// Whether it was there.
    pub fn remove(&mut self, mut at: usize) -> bool {
        let was_there = self.0[0][at / 64] >> (at % 64) & 1 == 1;
        for level in &mut self.0 {
            level[at / 64] &= !(1 << (at % 64));
            if level[at / 64] != 0 {
                break;
            }
            at /= 64;
        }
        was_there
    }

    pub fn after(&self, at: usize) -> Option<usize> {
        self.nearest(at, |bit| !1 << bit, u64::trailing_zeros)
    }

    pub fn before(&self, at: usize) -> Option<usize> {
        self.nearest(at, |bit| (1 << bit) - 1, u64::ilog2)
    }

    /// `beyond` masks the bits on one side of a bit, and `closest` picks the one of a word's bits that is met first.
    fn nearest(&self, mut at: usize, beyond: impl Fn(usize) -> u64, closest: impl Fn(u64) -> u32) -> Option<usize> {
        for (height, level) in self.0.iter().enumerate() {
            let word = level[at / 64] & beyond(at % 64);
            at /= 64;
            if word != 0 {
                let descend = |at: usize, lower: &Vec<u64>| at * 64 + closest(lower[at]) as usize;
                return Some(self.0[..height].iter().rev().fold(at * 64 + closest(word) as usize, descend));
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn agrees_with_a_sorted_set_at_every_height() {
        for limit in [1, 64, 65, 4096, 4097, 300_000] {
            let (mut places, mut sorted) = (Places::below(limit), BTreeSet::new());
            for turn in 0..5000_usize {
                let at = turn * turn * 7919 % limit;
                assert_eq!(places.after(at), sorted.range(at + 1..).next().copied());
                assert_eq!(places.before(at), sorted.range(..at).next_back().copied());
                // Few enough stay that most words are empty.
                let gone = sorted.range(at..).next().copied().filter(|_| sorted.len() > 20).unwrap_or(at);
                assert_eq!(places.remove(gone), sorted.remove(&gone));
                if turn % 3 > 0 {
                    places.insert(at);
                    sorted.insert(at);
                }
            }
        }
    }
}
