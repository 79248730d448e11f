// What Numba asks about a device before it allocates, on top of the stand-in driver. No kernel runs and nothing is copied.
#include <stddef.h>
#include <stdio.h>

enum { INVALID_CONTEXT = 201, NOT_SUPPORTED = 801 };
enum { CAPABILITY_MAJOR = 75 };

int cuCtxPushCurrent_v2(size_t), cuCtxPopCurrent_v2(size_t *);

int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Stand-in GPU"), 0; }
int cuDeviceGetAttribute(int *value, int name, int device) { return *value = name == CAPABILITY_MAJOR ? 9 : 0, 0; }

int cuCtxGetCurrent(size_t *context) {
    *context = 0;
    return cuCtxPopCurrent_v2(context) == 0 ? cuCtxPushCurrent_v2(*context) : 0;
}

// The stand-in's handle of a context is its ordinal plus one.
int cuCtxGetDevice(int *device) {
    size_t context;
    cuCtxGetCurrent(&context);
    return context ? *device = context - 1, 0 : INVALID_CONTEXT;
}

// Numba looks this up as it starts, and does not call it here.
int cuIpcOpenMemHandle(void) { return NOT_SUPPORTED; }
