// A libcuda.so.1 in front of the stand-in, on which the GPU's replayer can run a small program and keep restore points.
// The stand-in cannot put memory at a wanted address. But its first allocation and its first variables lie where they did
// in the recording, and its one range for reservations has the addresses of restore points.
//
// The device has FREE_MIB for those, and each piece that they get is logged to the file MAPPINGS.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#define STAND_IN(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

typedef unsigned long long Address;
enum { LOCATION_KIND = 2, ON_DEVICE = 1, PROGRAM_BYTES = 64 << 20, MOST_PIECES = 64 };
int cuMemAlloc_v2(Address *address, size_t size);

static Address program, reserved, on_device[MOST_PIECES];
static size_t used;
static int location_kind;

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    *total = (size_t)atoi(getenv("FREE_MIB")) << 20;
    return *free = *total - used, 0;
}

int cuMemAddressReserve(Address *address, size_t size, size_t alignment, Address wanted, Address flags) {
    *address = wanted;
    return reserved ? 0 : STAND_IN(cuMemAddressReserve)(&reserved, 1ull << 43, 0, 0, 0);
}

int cuMemCreate(Address *memory, size_t size, const int *properties, Address flags) {
    location_kind = properties[LOCATION_KIND];
    return STAND_IN(cuMemCreate)(memory, size, properties, flags);
}

int cuMemMap(Address address, size_t size, size_t offset, Address memory, Address flags) {
    if (address < reserved) return program ? 0 : cuMemAlloc_v2(&program, PROGRAM_BYTES);
    FILE *log = fopen(getenv("MAPPINGS"), "a");
    fprintf(log, "%s %zu\n", location_kind == ON_DEVICE ? "device" : "host", size >> 20), fclose(log);
    int piece = 0;
    while (on_device[piece]) ++piece;
    if (location_kind == ON_DEVICE) on_device[piece] = address, used += size;
    return STAND_IN(cuMemMap)(address, size, offset, memory, flags);
}

int cuMemUnmap(Address address, size_t size) {
    for (int piece = 0; piece < MOST_PIECES; ++piece)
        if (on_device[piece] == address) on_device[piece] = 0, used -= size;
    return address < reserved ? 0 : STAND_IN(cuMemUnmap)(address, size);
}

int cuMemSetAccess(Address address, size_t size, const void *access, size_t count) { return 0; }
