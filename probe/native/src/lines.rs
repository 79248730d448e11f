//! Finds the user's line in a native backtrace, from the symbols and the debugging information of the program's files.

use std::{borrow::Cow, collections::HashMap};

use addr2line::{Loader, demangle_auto};
use vramscope_analysis::{
    ledger::lines::{Frame, is_native_library, own_line},
    owners::is_known_library,
};
use vramscope_gpu::CodePlace;

/// A file is read once, and only its frames are kept, since its tables can take much of the program's RAM.
#[derive(Default)]
pub struct Lines(HashMap<(String, u64), Vec<Frame<String>>>);

/// With what was inlined there, innermost first.
fn frames_at(loader: Option<&Loader>, place: &CodePlace) -> Vec<Frame<String>> {
    let symbol = loader.and_then(|loader| loader.find_symbol(place.file_address)).or(place.symbol.as_deref());
    let symbol = symbol.map(|name| demangle_auto(Cow::from(name), None).into_owned()).unwrap_or_default();
    let (mut found, mut inlined) = (Vec::new(), loader.and_then(|loader| loader.find_frames(place.file_address).ok()));
    while let Some(frame) = inlined.as_mut().and_then(|frames| frames.next().ok()?) {
        let function =
            frame.function.and_then(|name| Some(name.demangle().ok()?.into_owned())).unwrap_or(symbol.clone());
        let source = frame.location.and_then(|source| source.file.zip(source.line));
        found.extend(source.map(|(file, line)| Frame { file: file.into(), line: line.into(), function }));
    }
    if found.is_empty() { vec![Frame { file: place.file.clone(), line: 0, function: symbol }] } else { found }
}

impl Lines {
    pub fn own_line(&mut self, places: &[CodePlace]) -> Option<String> {
        let mut loaders = HashMap::new();
        let own = places.iter().filter(|place| !is_native_library(&place.file) && !is_known_library(&place.file));
        own_line(own.flat_map(|place| {
            let known = self.0.entry((place.file.clone(), place.file_address)).or_insert_with(|| {
                frames_at(loaders.entry(&place.file).or_insert_with(|| Loader::new(&place.file).ok()).as_ref(), place)
            });
            known.clone()
        }))
    }
}
