//! `vramscope._native`: the probe as a CPython extension.

mod adapter_records;
mod allocator;
mod enum_names;
mod error;
mod exports;
mod gc_pause;
mod gil_request;
mod magic;
mod moments;
mod own_stack;
mod program;
mod search;
mod standstill;
mod steps;
mod thread_hooks;
