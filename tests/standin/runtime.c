// The CUDA runtime, as far as PyTorch's allocator uses it, on top of the stand-in driver. No kernel runs.
//
// NVIDIA's runtime works only with NVIDIA's driver. With this one preloaded, a CUDA build of PyTorch allocates, caches, copies
// and runs out of memory as it does on a GPU. It has one device.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { NOT_SUPPORTED = 801, VIRTUAL_MEMORY_SUPPORTED = 102 };
// Places in cudaDeviceProp, which are the same in CUDA 12 and 13.
enum { TOTAL_AT = 288, MAJOR_AT = 360, PROPERTIES_FILLED = 512 };

int cuInit(int), cuDevicePrimaryCtxRetain(void **, int), cuCtxPushCurrent_v2(void *);
int cuMemAlloc_v2(void **, size_t), cuMemFree_v2(void *), cuMemGetInfo_v2(size_t *, size_t *);
int cuMemcpyDtoD_v2(void *, void *, size_t), cuDevicePrimaryCtxGetState(int, unsigned *, unsigned *);

static __thread void *context;

static void start(void) {
    if (!context) {
        cuInit(0);
        cuDevicePrimaryCtxRetain(&context, 0);
        cuCtxPushCurrent_v2(context);
    }
}

static int unsupported(void) { return NOT_SUPPORTED; }

int cudaGetDeviceCount(int *count) { return *count = 1, cuInit(0); }
int cudaGetDevice(int *device) { return *device = 0; }
int cudaDriverGetVersion(int *version) { return *version = 13000, 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { return start(), cuMemGetInfo_v2(free, total); }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return *status = 0; }
int cudaStreamGetCaptureInfo_v2(void *stream, int *status) { return *status = 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, 0; }
int cuDeviceGetAttribute(int *value, int name, int device) { return *value = name == VIRTUAL_MEMORY_SUPPORTED, 0; }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cudaMemcpyAsync(void *to, void *from, size_t bytes) { return cuMemcpyDtoD_v2(to, from, bytes); }

int cudaFree(void *address) { return start(), cuMemFree_v2(address); }

int cudaMalloc(void **address, size_t bytes) { return start(), cuMemAlloc_v2(address, bytes); }

int cudaGetDeviceProperties(char *properties, int device) {
    size_t free;
    memset(properties, 0, PROPERTIES_FILLED);
    strcpy(properties, "Stand-in GPU");
    *(int *)(properties + MAJOR_AT) = 9;
    return cuMemGetInfo_v2(&free, (size_t *)(properties + TOTAL_AT));
}

int cudaGetDeviceProperties_v2(char *properties, int device) { return cudaGetDeviceProperties(properties, device); }

static int entry_point(const char *name, void **function, int *found) {
    char newer[100];
    start();
    snprintf(newer, sizeof newer, "%s_v2", name);
    *function = dlsym(RTLD_DEFAULT, newer) ?: dlsym(RTLD_DEFAULT, name) ?: unsupported;
    return found ? *found = 0 : 0;
}

int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *found) {
    return entry_point(name, function, found);
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, uint64_t flags, int *found) {
    return entry_point(name, function, found);
}

// Old versions of PyTorch make an expandable segment before any call that would start the context.
int cuMemAddressReserve(uint64_t *address, size_t bytes) {
    unsigned flags, is_active;
    if (cuDevicePrimaryCtxGetState(0, &flags, &is_active) != 0 || !is_active) start();
    return ((int (*)(uint64_t *, size_t))dlsym(RTLD_NEXT, "cuMemAddressReserve"))(address, bytes);
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, size_t *handle) { return *handle = 1, 0; }
// What the caller has filled in says that there is no fabric.
int nvmlDeviceGetGpuFabricInfoV(size_t handle, void *about) { return 0; }
int nvmlDeviceGetComputeRunningProcesses(size_t handle, unsigned *count) { return *count = 0; }

#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cudaSetDevice) SUCCEEDS(cudaGetLastError) SUCCEEDS(cudaDeviceSynchronize) SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

// PyTorch looks these up, and does not call them here.
#define IS_MISSING(name) int name(void) { return unsupported(); }
IS_MISSING(cuGetErrorString) IS_MISSING(cuMemGetAllocationGranularity) IS_MISSING(cuMemExportToShareableHandle)
IS_MISSING(cuMemImportFromShareableHandle) IS_MISSING(cuMemsetD32Async) IS_MISSING(cuStreamWriteValue32)
IS_MISSING(cuMulticastAddDevice) IS_MISSING(cuMulticastBindMem) IS_MISSING(cuMulticastCreate)
IS_MISSING(nvmlDeviceGetNvLinkRemoteDeviceType) IS_MISSING(nvmlDeviceGetNvLinkRemotePciInfo_v2)
IS_MISSING(nvmlSystemGetCudaDriverVersion_v2)
