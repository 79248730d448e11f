//! The list of actions. What each one does is in its own file, in the analysis crate's `actions`.

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{Error, value::StrDeserializer},
};
use strum::{VariantArray, VariantNames};
use utoipa::ToSchema;

/// A route, a command and a button follow from each variant.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema, VariantArray, VariantNames,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum ActionKind {
    #[default]
    #[serde(alias = "empty-cache")]
    EmptyCache,
    Reclaim,
    Compact,
    Swap,
    SwapBack,
    Drop,
    Clear,
    Offload,
    Reset,
    Park,
    Wake,
    Kill,
    /// Only in the log. It cannot be requested, and follows those that can.
    Rescue,
    /// From a newer version. It is shown, and cannot be requested. It must be the last variant.
    #[serde(other)]
    Unknown,
}

impl ActionKind {
    /// Those that can be requested.
    pub const ALL: [Self; Self::Rescue as usize] = *<Self as VariantArray>::VARIANTS.first_chunk().unwrap();

    /// Reads a request's action, which must be one that this version can do.
    pub(crate) fn known<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let name = String::deserialize(from)?;
        match Self::deserialize(StrDeserializer::<D::Error>::new(&name))? {
            Self::Rescue | Self::Unknown => {
                Err(D::Error::unknown_variant(&name, &<Self as VariantNames>::VARIANTS[..Self::ALL.len()]))
            }
            known => Ok(known),
        }
    }
}
