//! The two pieces of code that are copied into the program. Neither is ever run here.
//!
//! The *stub* runs on the borrowed thread. It maps a copy of the loader, starts a thread on that, and then restores all
//! that it changed. The tracer does the last part itself if it is still there, as only it can have the kernel restart a
//! system call. The *loader* runs on the new thread: it loads the probe's library and jumps to its entry.

use std::{arch::global_asm, slice};

use vramscope_protocol::loading::{FAILED, LOADING, MESSAGE_BYTES, STARTING};

/// The loader's code and arguments are in one page, and its report in the next.
pub const PAGE: u64 = 4096;
/// Enough for `xsave` of all up to AVX-512, which is all that the C library touches.
pub const XSAVE_BYTES: u64 = 4096;
/// What compiled code may use below the stack pointer.
pub const RED_ZONE: u64 = 128;
/// The loader's arguments are four functions, the entry's name in this many bytes, and the library's path.
pub const ENTRY_NAME_BYTES: usize = 32;

// On entry to the stub, `rsp` is a zeroed area for `xsave`, `r12` is `pthread_create`, `r13` is `__errno_location`, `r14`
// and `rbp` are the loader's address and length, and `rbx` is the address of what is popped at the end.
// At the mark, `r15` is the address of the loader's copy, or a negative error number.
global_asm!(
    r#"
.pushsection .rodata
.globl vramscope_stub, vramscope_stub_mark, vramscope_loader, vramscope_loader_end
.hidden vramscope_stub, vramscope_stub_mark, vramscope_loader, vramscope_loader_end
vramscope_stub:
    mov eax, 0xff
    xor edx, edx
    xsave64 [rsp]
    fninit
    cld
    call r13
    mov r13, rax
    mov eax, [rax]
    push rax
    push rax

    mov eax, {mmap}
    xor edi, edi
    mov esi, 2 * {page}
    mov edx, {read_write}
    mov r10d, {private}
    or r8, -1
    xor r9d, r9d
    syscall
    mov r15, rax
    test rax, rax
    js 3f
    mov rdi, rax
    mov rsi, r14
    mov rcx, rbp
    rep movsb

    mov eax, {mprotect}
    mov rdi, r15
    mov esi, {page}
    mov edx, {read_execute}
    syscall
    test eax, eax
    js 2f

    mov rdi, rsp
    xor esi, esi
    mov rdx, r15
    xor ecx, ecx
    call r12
    neg eax
    jz 3f
2:  movsxd r15, eax

3:  pop rax
    pop rax
    mov [r13], eax
    mov eax, 0xff
    xor edx, edx
    xrstor64 [rsp]
    mov eax, {getpid}
    syscall
vramscope_stub_mark:
    mov eax, {sigprocmask}
    mov edi, {set_mask}
    mov rsi, rbx
    xor edx, edx
    mov r10d, 8
    syscall
    lea rsp, [rbx + 8]
    .irp register, rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13, r14, r15
    pop \register
    .endr
    popfq
    ret {red_zone}

vramscope_loader:
.Lloader:
    push rbx
    lea rbx, [rip + .Lloader + {page}]
    lea rdi, [rip + .Lbefore_fork]
    xor esi, esi
    xor edx, edx
    xor ecx, ecx
    call [rip + .Larguments]
    lea rdi, [rip + .Larguments + 32 + {name_bytes}]
    mov esi, {bind_now}
    call [rip + .Larguments + 8]
    test rax, rax
    jz 2f
    mov rdi, rax
    lea rsi, [rip + .Larguments + 32]
    call [rip + .Larguments + 16]
    test rax, rax
    jz 2f
    mov rdi, rbx
    pop rbx
    jmp rax

2:  call [rip + .Larguments + 24]
    mov rsi, rax
    lea rdi, [rbx + 4]
    mov ecx, {message_bytes} - 1
    test rsi, rsi
    jz 4f
3:  lodsb
    stosb
    test al, al
    loopnz 3b
4:  mov dword ptr [rbx], {failed}
    pop rbx
    ret

    // A fork waits here while the library is being loaded, for a thousand milliseconds at most.
.Lbefore_fork:
    lea rdx, [rip + .Lloader + {page}]
    mov r8d, 1000
2:  cmp dword ptr [rdx], {loading}
    jne 3f
    push 1000000
    push 0
    mov eax, {nanosleep}
    mov rdi, rsp
    xor esi, esi
    syscall
    add rsp, 16
    dec r8d
    jnz 2b
    mov eax, {loading}
    mov ecx, {starting}
    lock cmpxchg [rdx], ecx
3:  ret
.Larguments:
vramscope_loader_end:
.popsection
"#,
    page = const PAGE,
    red_zone = const RED_ZONE,
    name_bytes = const ENTRY_NAME_BYTES,
    message_bytes = const MESSAGE_BYTES,
    loading = const LOADING,
    starting = const STARTING,
    failed = const FAILED,
    mmap = const libc::SYS_mmap,
    mprotect = const libc::SYS_mprotect,
    getpid = const libc::SYS_getpid,
    nanosleep = const libc::SYS_nanosleep,
    sigprocmask = const libc::SYS_rt_sigprocmask,
    set_mask = const libc::SIG_SETMASK,
    read_write = const libc::PROT_READ | libc::PROT_WRITE,
    read_execute = const libc::PROT_READ | libc::PROT_EXEC,
    private = const libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
    bind_now = const libc::RTLD_NOW,
);

unsafe extern "C" {
    static vramscope_stub: u8;
    static vramscope_stub_mark: u8;
    static vramscope_loader: u8;
    static vramscope_loader_end: u8;
}

fn between(start: *const u8, end: *const u8) -> &'static [u8] {
    // SAFETY: both are labels above, in that order, in memory that never changes.
    unsafe { slice::from_raw_parts(start, end.addr() - start.addr()) }
}

pub fn stub() -> &'static [u8] {
    between(&raw const vramscope_stub, &raw const vramscope_loader)
}

/// How far into the stub the mark is. It follows a system call, at which a tracer can stop the thread.
pub fn mark_offset() -> u64 {
    between(&raw const vramscope_stub, &raw const vramscope_stub_mark).len() as u64
}

pub fn loader() -> &'static [u8] {
    between(&raw const vramscope_loader, &raw const vramscope_loader_end)
}
