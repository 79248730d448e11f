//! What the readers of each library's objects give to the walk.

use std::sync::Arc;

use vramscope_analysis::heap::{Form, path::Hop};

use super::raw::Object;

/// An array's memory.
#[derive(Clone)]
pub struct Found {
    /// CUDA's number for its device, or none for the CPU.
    pub ordinal: Option<u32>,
    pub address: u64,
    pub form: Arc<Form>,
}

/// A reference that CPython does not report. There may be millions, so it is far smaller than its hop.
#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    TensorBase,
    ArrayBase,
    Gradient,
    Graph,
    Element(u32),
    Part,
}

impl Link {
    pub fn hop(self) -> Hop {
        match self {
            Self::TensorBase => Hop::Attribute("_base".into()),
            Self::ArrayBase => Hop::Attribute("base".into()),
            Self::Gradient => Hop::Attribute("grad".into()),
            Self::Graph => Hop::Graph,
            Self::Element(at) => Hop::Index(at.into()),
            Self::Part => Hop::Hidden,
        }
    }
}

/// What a library's object has that CPython does not report.
#[derive(Default)]
pub struct HiddenParts<'py> {
    pub found: Option<Found>,
    pub links: Vec<(Link, Object<'py>)>,
    pub needs_adapter: bool,
}
