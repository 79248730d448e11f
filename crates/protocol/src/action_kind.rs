//! The list of actions. What each one does is in its own file, in the analysis crate's `actions`.

use serde::{Deserialize, Serialize};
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
        }

        impl ActionKind {
            pub const ALL: [Self; [$(stringify!($variant)),*].len()] = [$(Self::$variant),*];
        }
    };
}

for_each_action!(declare_action_kind);
