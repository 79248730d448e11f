// Programs that are hard to attach to. Each prints "ready", runs until the file argv[2] exists, and prints "ok" or what
// went wrong, with the longest time in microseconds for which its loop stood still.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) if (!(condition)) { printf("failed: %s (errno %d)\n", #condition, errno); exit(1); }

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

static void allocating(void) {
    static char *blocks[64];
    for (int n = 0; n < 20000; n++) {
        int at = n * 7 % 64;
        CHECK(!blocks[at] || blocks[at][0] == at);
        free(blocks[at]);
        (blocks[at] = malloc(1 + n * 131 % 300000))[0] = at;
    }
}

static void loading(void) {
    for (int n = 0; n < 50; n++) {
        void *library = dlopen("libresolv.so.2", RTLD_NOW);
        CHECK(library && dlclose(library) == 0);
    }
}

static void forking(void) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        alarm(20);
        _exit(!malloc(99) || !dlopen("libresolv.so.2", RTLD_NOW));
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

// The flags, the red zone, errno, and registers that a call may change must all survive.
static void registers(void) {
    long broken;
    errno = 77;
    __asm__ volatile(
        "movabs $0x0123456789abcdef, %%rax\n"
        ".irp r, rdx, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15\n mov %%rax, %%\\r\n .endr\n"
        ".irp r, 0, 1, 2, 7, 15\n movq %%rax, %%xmm\\r\n .endr\n"
        "mov %%rax, -120(%%rsp)\n mov $3000000, %%ecx\n stc\n"
        "1: jnc 2f\n dec %%ecx\n jnz 1b\n"
        ".irp r, rdx, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15\n cmp %%rax, %%\\r\n jne 2f\n .endr\n"
        ".irp r, 0, 1, 2, 7, 15\n movq %%xmm\\r, %%rdx\n cmp %%rax, %%rdx\n jne 2f\n .endr\n"
        "cmp %%rax, -120(%%rsp)\n je 3f\n"
        "2: mov $1, %%ecx\n 3:"
        : "=c"(broken)
        :
        : "rax", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2", "xmm7",
          "xmm15", "memory");
    CHECK(!broken && errno == 77);
}

static void sleeping(void) {
    long start = now();
    CHECK(usleep(300000) == 0 && now() - start >= 300000);
}

static void polling(void) {
    long start = now();
    CHECK(poll(NULL, 0, 300) == 0 && now() - start >= 300000);
}

static void epolling(void) {
    struct epoll_event event;
    int epoll = epoll_create1(0);
    long start = now();
    CHECK(epoll_wait(epoll, &event, 1, 300) == 0 && now() - start >= 300000);
    close(epoll);
}

// With a timeout, the kernel fails a socket's read after any stop.
static void receiving(void) {
    int pair[2];
    char byte;
    struct timeval timeout = {0, 300000};
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    CHECK(read(pair[0], &byte, 1) == -1 && errno == EAGAIN);
    close(pair[0]);
    close(pair[1]);
}

static volatile int handled;
static void count(int number) { handled += number == SIGRTMIN; }

// Real-time signals are queued, so each one that is lost shows as a wait that never ends.
static void signalled(void) {
    sigset_t blocked, open, after;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGRTMIN);
    signal(SIGRTMIN, count);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    sigemptyset(&open);
    pid_t parent = getpid(), child = fork();
    if (child == 0) {
        for (int n = 0; n < 200; n++) usleep(200), kill(parent, SIGRTMIN);
        _exit(0);
    }
    for (handled = 0; handled < 200;) sigsuspend(&open);
    sigprocmask(SIG_BLOCK, NULL, &after);
    CHECK(waitpid(child, NULL, 0) == child && handled == 200);
    CHECK(sigismember(&after, SIGRTMIN) && !sigismember(&after, SIGTERM));
}

static void *brief(void *unused) {
    free(malloc(5000));
    usleep(100);
    return unused;
}

static void threads(void) {
    pthread_t all[40];
    for (int n = 0; n < 40; n++) CHECK(pthread_create(&all[n], NULL, brief, NULL) == 0);
    for (int n = 0; n < 40; n++) CHECK(pthread_join(all[n], NULL) == 0);
}

static void *waiting(void *unused) {
    pause();
    return unused;
}

// Stacks with no guard merge into one mapping, as all stacks do from glibc 2.42 on.
static void crowded(void) {
    static pthread_t all[40];
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setguardsize(&attributes, 0);
    for (int n = 0; n < 40; n++) CHECK(all[n] || pthread_create(&all[n], &attributes, waiting, NULL) == 0);
    polling();
}

int main(int count, char **arguments) {
#define MODE(name) if (count == 3 && !strcmp(arguments[1], #name)) step = name;
    void (*step)(void) = NULL;
    MODE(allocating) MODE(loading) MODE(forking) MODE(registers) MODE(sleeping)
    MODE(polling) MODE(epolling) MODE(receiving) MODE(signalled) MODE(threads) MODE(crowded)
    puts("ready");
    fflush(stdout);
    long longest = 0;
    while (access(arguments[2], F_OK) != 0) {
        long start = now();
        step();
        longest = now() - start > longest ? now() - start : longest;
    }
    printf("ok %ld\n", longest);
}
