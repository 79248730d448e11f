//! What the readers of each library's objects give to the walk.

use vramscope_analysis::heap::{Array, path::Hop};

use super::raw::Object;

/// An array, and CUDA's number for its device, or none for the CPU.
#[derive(Clone)]
pub struct Found {
    pub ordinal: Option<u32>,
    pub array: Array,
}

/// What a library's object has that CPython does not report.
#[derive(Default)]
pub struct HiddenParts<'py> {
    pub found: Option<Found>,
    pub links: Vec<(Hop, Object<'py>)>,
    pub needs_adapter: bool,
}
