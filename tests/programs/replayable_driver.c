// A libcuda.so.1 in front of the stand-in, on which the GPU's replayer can run a program with one small allocation.
// The stand-in cannot put memory at a wanted address, but its first allocation is always at the same one.
#include <stddef.h>

typedef unsigned long long Address;
int cuMemAlloc_v2(Address *address, size_t size);

int cuMemAddressReserve(Address *address, size_t size, size_t alignment, Address wanted, Address flags) {
    return *address = wanted, 0;
}

int cuMemMap(Address wanted, size_t size, size_t offset, Address memory, Address flags) {
    Address got = 0;
    return cuMemAlloc_v2(&got, size) || got != wanted;
}

int cuMemSetAccess(Address address, size_t size, const void *access, size_t count) { return 0; }
