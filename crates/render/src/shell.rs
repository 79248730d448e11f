//! Quotes words for the commands that messages suggest.

use std::path::Path;

/// The word as it must be typed in a shell.
pub fn quote(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into()
}

/// A file's name as it must be typed in a command, which must not take the name for an option.
pub fn quote_path(path: &Path) -> String {
    let text = path.to_string_lossy();
    quote(&if text.starts_with('-') { format!("./{text}").into() } else { text })
}
