//! The list of actions. What each one does is in its own file, in the analysis crate's `actions`.

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{Error, value::StrDeserializer},
};
use utoipa::ToSchema;

/// Calls the macro `$then` with every action, as `Variant => module`. A new action is registered here and nowhere else.
#[macro_export]
macro_rules! for_each_action {
    ($then:ident) => {
        $then! {
            #[default]
            #[serde(alias = "empty-cache")]
            EmptyCache => empty_cache,
            Reclaim => reclaim,
            Compact => compact,
            Drop => drop,
            Clear => clear,
            Offload => offload,
            Reset => reset,
            Park => park,
            Wake => wake,
            Kill => kill,
        }
    };
}

macro_rules! declare_action_kind {
    ($($(#[$attribute:meta])* $variant:ident => $module:ident,)*) => {
        /// A route, a command and a button follow from each variant.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
        #[serde(rename_all = "snake_case")]
        pub enum ActionKind {
            $($(#[$attribute])* $variant,)*
            /// From a newer version. It is shown, and cannot be asked for.
            #[serde(other)]
            Unknown,
        }

        impl ActionKind {
            pub const ALL: [Self; [$(stringify!($variant)),*].len()] = [$(Self::$variant),*];
            const NAMES: &[&str] = &[$(stringify!($module)),*];
        }
    };
}

for_each_action!(declare_action_kind);

impl ActionKind {
    /// Reads a request's action, which must be one that this version can do.
    pub(crate) fn known<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let name = String::deserialize(from)?;
        match Self::deserialize(StrDeserializer::<D::Error>::new(&name))? {
            Self::Unknown => Err(D::Error::unknown_variant(&name, Self::NAMES)),
            known => Ok(known),
        }
    }
}
