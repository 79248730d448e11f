//! Reads what a newer version may have written with values that this one does not know.

use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;

/// An unknown value reads as unknown, and does not fail the message around it.
pub fn or_none<'de, D: Deserializer<'de>, T: DeserializeOwned>(from: D) -> Result<Option<T>, D::Error> {
    Ok(T::deserialize(Value::deserialize(from)?).ok())
}

/// Unknown items are left out.
pub fn known_items<'de, D: Deserializer<'de>, T: DeserializeOwned>(from: D) -> Result<Vec<T>, D::Error> {
    Ok(Vec::<Value>::deserialize(from)?.into_iter().filter_map(|item| T::deserialize(item).ok()).collect())
}
