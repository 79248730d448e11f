//! Calls a C++ function that may throw. An exception that reached Rust would abort the program, and a handler written in
//! C++ would bring a second C++ runtime into it.

#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use std::ffi::{c_int, c_void};

    use libloading::os::unix::Library;

    const SEARCHING: c_int = 1;
    const HANDLER_FOUND: c_int = 6;
    const INSTALL_CONTEXT: c_int = 7;
    const CONTINUE: c_int = 8;
    const RAX: c_int = 0;

    unsafe extern "C" {
        pub fn vramscope_call_catching(first: usize, second: usize, third: usize, function: usize) -> bool;
        fn vramscope_caught();
    }

    type SetRegister = unsafe extern "C" fn(context: *mut c_void, register: c_int, value: usize);
    type SetAddress = unsafe extern "C" fn(context: *mut c_void, address: usize);

    /// The functions of the unwinder that C++ throws with, which alone knows its contexts. Linking to these names would
    /// give those of another: the wheel has LLVM's unwinder inside it, and the program nearly always has GCC's.
    fn unwinder() -> Option<(SetRegister, SetAddress)> {
        // SAFETY: with RTLD_NOLOAD nothing is loaded, and the types are the Itanium ABI's.
        unsafe {
            let own = Library::open(Some("libgcc_s.so.1"), libc::RTLD_NOLOAD | libc::RTLD_LAZY).ok();
            let both = |from: Library| Some((*from.get("_Unwind_SetGR").ok()?, *from.get("_Unwind_SetIP").ok()?));
            [Some(Library::this()), own].into_iter().flatten().find_map(both)
        }
    }

    /// The unwinder asks it about the frame below, which handles everything.
    unsafe extern "C" fn personality(_: c_int, phase: c_int, _: u64, exception: usize, context: *mut c_void) -> c_int {
        let Some((set_register, set_address)) = unwinder() else { return CONTINUE };
        if phase & SEARCHING != 0 {
            return HANDLER_FOUND;
        }
        // SAFETY: the context is that frame's, and the code there expects the exception in this register.
        unsafe {
            set_register(context, RAX, exception);
            set_address(context, vramscope_caught as *const () as usize);
        }
        INSTALL_CONTEXT
    }

    std::arch::global_asm!(
        ".globl vramscope_call_catching, vramscope_caught",
        ".hidden vramscope_call_catching, vramscope_caught",
        "vramscope_call_catching:",
        ".cfi_startproc",
        ".cfi_personality 0x1b, {personality}",
        "push rax",
        ".cfi_def_cfa_offset 16",
        "call rcx",
        "mov eax, 1",
        "jmp 2f",
        "vramscope_caught:",
        "mov rdi, rax",
        "call _Unwind_DeleteException@PLT",
        "xor eax, eax",
        "2:",
        "pop rcx",
        ".cfi_def_cfa_offset 8",
        "ret",
        ".cfi_endproc",
        personality = sym personality,
    );
}

/// False if it threw, or if this is no x86-64, where it is not called.
///
/// # Safety
/// `function` must take these arguments, or the first of them.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub unsafe fn call_catching(function: usize, [first, second, third]: [usize; 3]) -> bool {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller vouches for the function.
    return unsafe { x86_64::vramscope_call_catching(first, second, third, function) };
    #[cfg(not(target_arch = "x86_64"))]
    false
}
