//! Tells which library called the driver, from the files on the stack.

use vramscope_protocol::{owner::Purpose, text::clip};

pub const NCCL: &str = "NCCL";
const MAX_NAME: usize = 60;

/// A piece of a file's path, the library's name, and whether all that it allocates goes to an allocator of its own.
/// The first that matches counts, so a library comes before any package that may bundle it.
const LIBRARIES: [(&str, &str, bool); 39] = [
    ("/libnccl", NCCL, false),
    ("/libnvshmem", "NVSHMEM", false),
    ("/libcublas", "cuBLAS", false),
    ("/libcudnn", "cuDNN", false),
    ("/libcufft", "cuFFT", false),
    ("/libcusolver", "cuSOLVER", false),
    ("/libcusparse", "cuSPARSE", false),
    ("/libcurand", "cuRAND", false),
    ("/libcutensor", "cuTENSOR", false),
    ("/libcufile", "cuFile", false),
    ("/libcupti", "CUPTI", false),
    ("/libnvinfer", "TensorRT", false),
    ("/libtensorrt", "TensorRT", false),
    ("/libnvjpeg", "nvJPEG", false),
    ("/libnvcuvid", "NVDEC", false),
    ("/libnvidia-encode", "NVENC", false),
    ("/libonnxruntime", "ONNX Runtime", true),
    ("/libggml", "llama.cpp", false),
    ("/libctranslate2", "CTranslate2", false),
    ("/libxgboost", "XGBoost", false),
    ("/libfaiss", "Faiss", false),
    ("/libdali", "DALI", true),
    ("/libbitsandbytes", "bitsandbytes", false),
    ("/libc10_cuda", "PyTorch", true),
    ("/libtorch", "PyTorch", false),
    ("/libtensorflow", "TensorFlow", true),
    ("/tensorflow/", "TensorFlow", true),
    ("/xla_cuda_plugin", "JAX", true),
    ("/jaxlib/", "JAX", true),
    ("/librmm", "RMM", true),
    ("/rmm/", "RMM", true),
    ("/cupy_backends/", "CuPy", true),
    ("/cupy/", "CuPy", true),
    ("/numba_cuda/", "Numba", true),
    ("/numba/", "Numba", true),
    ("/pycuda/", "PyCUDA", true),
    ("/warp/", "Warp", false),
    ("/triton/", "Triton", false),
    ("/.triton/", "Triton", false),
];

/// Bindings, which call the driver for whatever Python code calls them.
const BINDINGS: [&str; 6] = ["/libffi", "/_ctypes.", "/_cffi_backend", "/ctypes/", "/cuda/bindings/", "/cuda/core/"];

fn known(file: &str) -> Option<(&'static str, bool)> {
    LIBRARIES.iter().find(|(piece, ..)| file.contains(piece)).map(|(_, name, is_allocator)| (*name, *is_allocator))
}

/// The name of the library that the ledger calls so.
pub fn named(share: &str) -> &str {
    LIBRARIES.iter().map(|(_, name, _)| *name).find(|name| name.eq_ignore_ascii_case(share)).unwrap_or(share)
}

pub fn is_known_library(file: &str) -> bool {
    file.contains(".so") && known(file).is_some()
}

fn is_binding(file: &str) -> bool {
    BINDINGS.iter().any(|piece| file.contains(piece))
}

/// The library's name, and the purpose made more exact by it.
///
/// `native` is the innermost frame outside the driver, as its file and its symbol. `scripts` are the files of the Python
/// frames, innermost first.
pub fn identify<'a>(
    native: Option<(&'a str, Option<&str>)>,
    mut scripts: impl Iterator<Item = &'a str>,
    purpose: Purpose,
) -> (String, Purpose) {
    let file = match native {
        // NCCL is often linked into another library.
        Some((_, Some(symbol))) if symbol.starts_with("nccl") => return (NCCL.into(), purpose),
        Some((file, _)) if !is_binding(file) => file,
        _ => scripts.find(|file| !is_binding(file)).or(native.map(|(file, _)| file)).unwrap_or("the program"),
    };
    match known(file) {
        Some((name, true)) if purpose == Purpose::Buffers => (name.into(), Purpose::Allocator),
        Some((name, _)) => (name.into(), purpose),
        None if file.contains("/ipykernel_") || file.starts_with('<') => ("the program".into(), purpose),
        None => (clip(file.rsplit('/').next().unwrap_or(file), MAX_NAME), purpose),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_is_named_through_bindings_and_inside_a_bundle() {
        let name = |native, scripts: &[&str]| identify(Some((native, None)), scripts.iter().copied(), Purpose::Buffers);
        assert_eq!(name("/x/torch/lib/libcudnn_graph.so.9", &[]), ("cuDNN".into(), Purpose::Buffers));
        assert_eq!(name("/x/torch/lib/libc10_cuda.so", &[]), ("PyTorch".into(), Purpose::Allocator));
        assert_eq!(name("/x/tensorrt_libs/libnvinfer.so.10", &[]).0, "TensorRT");
        assert_eq!(name("/x/cuda/bindings/cydriver.so", &["/x/numba_cuda/driver.py", "/a.py"]).0, "Numba");
        assert_eq!(name("/lib/libffi.so.8", &["/home/a/solve.py"]).0, "solve.py");
        assert_eq!(name("/opt/libweather.so.2", &["/x/cupy/a.py"]).0, "libweather.so.2");
    }
}
