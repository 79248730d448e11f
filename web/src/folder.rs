//! Lists the files in a folder that was dropped or chosen.

use js_sys::{Array, Function, Promise, Reflect};
use vramscope_analysis::ranks::folder::{MAX_DEPTH, MAX_FILES, too_many_files};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;
use web_sys::{DataTransfer, File, FileSystemDirectoryEntry, FileSystemEntry, FileSystemFileEntry};

/// Each file with its path, which starts with the folder's name.
pub type Listing = Vec<(String, File)>;

/// All that was dropped, if that includes a folder. The browser gives it only while the drop is being handled.
pub fn dropped_with_folder(data: &DataTransfer) -> Option<Vec<FileSystemEntry>> {
    let items = data.items();
    let entries: Vec<_> = (0..items.length()).filter_map(|at| items.get(at)?.webkit_get_as_entry().ok()?).collect();
    entries.iter().any(FileSystemEntry::is_directory).then_some(entries)
}

pub fn of_chosen(files: Vec<File>) -> Listing {
    let path = |file: &File| Reflect::get(file, &"webkitRelativePath".into()).ok()?.as_string();
    files.into_iter().map(|file| (path(&file).unwrap_or_else(|| file.name()), file)).collect()
}

/// `ask` is given the callbacks for success and for failure.
async fn answer<T: JsCast>(path: &str, ask: impl Fn(&Function, &Function)) -> Result<T, String> {
    let answered = JsFuture::from(Promise::new(&mut |succeed, fail| ask(&succeed, &fail))).await;
    answered.map(JsCast::unchecked_into).map_err(|_| format!("The browser cannot read {path}. Check its permissions."))
}

pub async fn list(mut entries: Vec<FileSystemEntry>) -> Result<Listing, String> {
    let mut found = Listing::new();
    while let Some(entry) = entries.pop() {
        let path = entry.full_path().trim_start_matches('/').to_owned();
        if entry.is_file() {
            let entry: FileSystemFileEntry = entry.unchecked_into();
            let file = answer(&path, |succeed, fail| entry.file_with_callback_and_callback(succeed, fail)).await?;
            found.push((path, file));
            continue;
        }
        if path.matches('/').count() >= MAX_DEPTH {
            return Err(format!("{path} is {MAX_DEPTH} folders deep. Drop the folder of one job."));
        }
        let reader = entry.unchecked_into::<FileSystemDirectoryEntry>().create_reader();
        // A folder's entries come a hundred at a time.
        loop {
            let read =
                |succeed: &Function, fail: &Function| _ = reader.read_entries_with_callback_and_callback(succeed, fail);
            let batch: Array = answer(&path, read).await?;
            if batch.length() == 0 {
                break;
            }
            entries.extend(batch.iter().map(JsCast::unchecked_into));
            if found.len() + entries.len() > MAX_FILES {
                return Err(too_many_files());
            }
        }
    }
    Ok(found)
}
