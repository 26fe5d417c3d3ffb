// Shared by the programs that do one of several things, as their first argument says.
#pragma once
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

#define REQUIRE(holds) require(!(holds), __FILE__, __LINE__)
#define CHECK(call) require((int)(call), __FILE__, __LINE__)
static void require(int status, const char *file, int line) {
    if (status != 0) printf("FAIL: %s:%d: status %d\n", file, line, status), exit(1);
}

constexpr int kCount = 256;
constexpr size_t kBytes = kCount * sizeof(unsigned);

template <class T = unsigned> T *zeroed(size_t count = kCount) {
    T *values;
    CHECK(cudaMalloc(&values, count * sizeof(T)));
    CHECK(cudaMemset(values, 0, count * sizeof(T)));
    return values;
}

// Waits for the device, and prints a number that depends on every byte.
inline void print_digest(const char *name, const void *from, size_t size = kBytes) {
    auto *bytes = static_cast<unsigned char *>(malloc(size));
    CHECK(cudaDeviceSynchronize());
    CHECK(cudaMemcpy(bytes, from, size, cudaMemcpyDefault));
    unsigned digest = 0;
    for (size_t i = 0; i < size; ++i) digest = digest * 16777619 + bytes[i];
    printf("%s %08x\n", name, digest);
    fflush(stdout);
    free(bytes);
}

// Adds `from` into `to` in a way that depends on the order of launches.
__global__ void mix(unsigned *to, const unsigned *from, unsigned salt) {
    to[threadIdx.x] = to[threadIdx.x] * 31 + from[threadIdx.x] + salt + threadIdx.x;
}

struct Mode {
    const char *name;
    void (*run)();
};

static char **arguments;

static int run_mode(char **given, std::initializer_list<Mode> modes) {
    arguments = given;
    for (const Mode &mode : modes) {
        if (given[1] && !strcmp(given[1], mode.name)) return mode.run(), 0;
    }
    fprintf(stderr, "the first argument must be one of:");
    for (const Mode &mode : modes) fprintf(stderr, " %s", mode.name);
    fprintf(stderr, "\n");
    return 2;
}
