//! Tells the language of a program that has no Python, so that advice can be given in it.

use vramscope_analysis::findings::leak::Language;
use vramscope_system::{maps_file, memory_maps};

const FORTRAN_LIBRARIES: [&str; 5] = ["/libftorch", "/libgfortran", "/libifcore", "/libflang", "/libnvf."];

/// `lines` are some of the program's own, the most telling first. They decide, as a C++ program may load Fortran's
/// libraries for BLAS. `None` for a program that has Python.
pub fn language<'a>(pid: u32, mut lines: impl Iterator<Item = &'a str>) -> Option<Language> {
    let by_ending = |line: &str| match &*line.split_once(':')?.0.rsplit_once('.')?.1.to_lowercase() {
        "f" | "f90" | "f95" | "f03" | "f08" => Some(Language::Fortran),
        "c" | "cc" | "cpp" | "cxx" | "cu" | "h" | "hpp" => Some(Language::Cpp),
        _ => None,
    };
    let maps = memory_maps(pid).unwrap_or_default();
    if maps_file(&maps, "/_native.abi3.so") {
        return None;
    } else if maps_file(&maps, "/libjulia") {
        return Some(Language::Julia);
    }
    let is_fortran = || FORTRAN_LIBRARIES.iter().any(|name| maps_file(&maps, name));
    Some(lines.find_map(by_ending).unwrap_or_else(|| if is_fortran() { Language::Fortran } else { Language::Cpp }))
}
