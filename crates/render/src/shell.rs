//! Words for a shell's command line.

use std::path::Path;

/// A file's name, as it must be typed in a command.
pub fn as_argument(path: &Path) -> String {
    let text = path.to_string_lossy();
    let text = if text.starts_with('-') { format!("./{text}").into() } else { text };
    shlex::try_quote(&text).unwrap_or_default().into()
}
