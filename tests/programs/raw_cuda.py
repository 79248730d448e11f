"""The driver's own calls, with no library in between."""

from ctypes import CDLL, byref, c_uint, c_uint64, c_void_p

MIB = 2**20
RELEASE_THRESHOLD = 4
_cuda = CDLL("libcuda.so.1")


def call(name, *arguments):
    status = getattr(_cuda, name)(*arguments)
    assert status == 0, f"{name}: {status}"


def made(name, *arguments):
    result = c_void_p()
    call(name, byref(result), *arguments)
    return result


def start(ordinal=0):
    call("cuInit", 0)
    call("cuCtxPushCurrent_v2", made("cuDevicePrimaryCtxRetain", ordinal))


def allocate(mib):
    return made("cuMemAlloc_v2", c_uint64(mib * MIB))


def free(address):
    call("cuMemFree_v2", address)


def pool(own=False):
    """The default pool or a new one, told never to shrink by itself."""
    handle = made("cuMemPoolCreate", (c_uint * 22)(1, 0, 1, 0)) if own else made("cuDeviceGetDefaultMemPool", 0)
    call("cuMemPoolSetAttribute", handle, RELEASE_THRESHOLD, byref(c_uint64(2**64 - 1)))
    return handle


def churn(handle, *sizes):
    """Allocate each size in MiB from a pool, and free the ones that are given as negative."""
    addresses = [made("cuMemAllocFromPoolAsync", c_uint64(abs(mib) * MIB), handle, None) for mib in sizes]
    for address, mib in zip(addresses, sizes, strict=True):
        if mib < 0:
            call("cuMemFreeAsync", address, None)
    call("cuCtxSynchronize")
