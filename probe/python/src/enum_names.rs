//! The names by which Python knows Rust's enums.

/// The name that a variant has in JSON.
pub fn wire_name(variant: impl serde::Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().into()
}
