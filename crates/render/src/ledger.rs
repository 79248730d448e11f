//! The ledger's rows, which have the same names and colours everywhere.

use vramscope_protocol::{
    ledger::{Ledger, Row},
    text::size,
};

/// A chart's rows from the bottom up. What never moves goes lowest, so that the top edge is the cache's.
pub const STACK: [Row; 5] = [Row::Context, Row::Unclaimed, Row::InUse, Row::Stranded, Row::Cached];
/// For a total whose rows are unknown.
pub const WHOLE_COLOUR: [u8; 3] = [0x7c, 0x83, 0xdb];

/// The label and the tooltip of the figure that stands beside the rows.
pub const SWAPPED: (&str, &str) = ("Swapped", "Host RAM that holds swapped tensors. It is not part of the total");

/// For a front end with no place for that figure.
pub fn swapped_sentence(ledger: &Ledger) -> Option<String> {
    Some(format!("{} more from GPU {} is swapped to host RAM.", size(ledger.swapped_bytes?), ledger.device))
}

/// The name to show for a segment's `library`.
pub fn library_label(library: &str) -> &str {
    if library == "unclaimed" { "outside allocators" } else { library }
}

/// A row's name, colour and tooltip.
pub trait RowStyle {
    fn label(self) -> &'static str;
    /// From Okabe and Ito's palette, which colour-blind readers can tell apart. They are the same in both themes.
    fn colour(self) -> [u8; 3];
    fn meaning(self) -> &'static str;
}

impl RowStyle for Row {
    fn label(self) -> &'static str {
        ["In use", "Cached", "Stranded", "Outside allocators", "Context"][self as usize]
    }

    fn colour(self) -> [u8; 3] {
        match self {
            Row::InUse => [0x2b, 0x7f, 0xd0],
            Row::Cached => [0x4c, 0xc9, 0xa6],
            Row::Stranded => [0xe6, 0x9f, 0x00],
            Row::Unclaimed => [0xcc, 0x79, 0xa7],
            Row::Context => [0x98, 0xa2, 0xb3],
        }
    }

    fn meaning(self) -> &'static str {
        match self {
            Row::InUse => "Live tensors and arrays",
            Row::Cached => "Free, and can be returned now",
            Row::Stranded => "Free, but its allocator cannot return it now",
            Row::Unclaimed => "Memory from the driver that no library's allocator reports",
            Row::Context => "The CUDA context and loaded code",
        }
    }
}
