//! Parts of holders: reading a typed path, finding its references, and what cutting them frees.

mod remedies;
mod resolve;
mod separate;
mod syntax;

pub(super) use remedies::RemedyFinder;
pub use resolve::{Found, Resolver};
pub use separate::{separate, without_edges};
pub use syntax::{Accessor, parse, split_word, tidy};
