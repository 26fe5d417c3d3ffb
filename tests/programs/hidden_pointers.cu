// A kernel prints what the host has stored in pinned memory, through a pointer that is not among its parameters.
// Launch 3 sees 30, and no value reaches device memory, so no hash can tell whether replay saw the same.
// The first argument is how the pointer gets to the GPU, and the second is the size of the pinned memory in KiB.
#include <cuda_runtime.h>

#include <cstdint>
#include <vector>

#include "modes.h"

constexpr size_t kSlots = 1 << 16;
constexpr size_t kLast = kSlots - 1;

__global__ void keep(uintptr_t *table, const int *input) {
    if (input) table[kLast] = reinterpret_cast<uintptr_t>(input);
}

__global__ void look(const uintptr_t *table, uintptr_t disguise, int round) {
    int seen = reinterpret_cast<const int *>(table[kLast] ^ disguise)[round];
    printf("kernel saw %d\n", seen);
}

static int *pinned_input() {
    int *input;
    CHECK(cudaMallocHost(&input, atol(arguments[2]) << 10));
    memset(input, 0, kBytes);
    return input;
}

static uintptr_t *uploaded(uintptr_t word) {
    std::vector<uintptr_t> on_host(kSlots);
    on_host[kLast] = word;
    uintptr_t *table = zeroed<uintptr_t>(kSlots);
    CHECK(cudaMemcpy(table, on_host.data(), kSlots * sizeof(word), cudaMemcpyHostToDevice));
    return table;
}

// Launch 0 is always `keep`, which gets the pointer only if `is_kept`.
static void run(uintptr_t *table, int *input, bool is_kept, uintptr_t disguise = 0, bool waits = true) {
    keep<<<1, 1>>>(table, is_kept ? input : nullptr);
    CHECK(cudaDeviceSynchronize());
    for (int round = 1; round <= 4; ++round) {
        input[round] = 10 * round;
        look<<<1, 1>>>(table, disguise, round);
        if (waits) CHECK(cudaDeviceSynchronize());
    }
    CHECK(cudaDeviceSynchronize());
}

static void kept() { run(zeroed<uintptr_t>(kSlots), pinned_input(), true); }

static void unawaited() { run(zeroed<uintptr_t>(kSlots), pinned_input(), true, 0, false); }

static void deep() {
    int *input = pinned_input();
    run(uploaded(reinterpret_cast<uintptr_t>(input)), input, false);
}

static void moved() {
    int *input = pinned_input();
    uintptr_t *table = zeroed<uintptr_t>(kSlots);
    const uintptr_t *first = uploaded(reinterpret_cast<uintptr_t>(input));
    CHECK(cudaMemcpy(table, first, kSlots * sizeof(*table), cudaMemcpyDeviceToDevice));
    run(table, input, false);
}

static void disguised() {
    int *input = pinned_input();
    run(uploaded(~reinterpret_cast<uintptr_t>(input)), input, false, ~uintptr_t(0));
}

// No kernel uses this pinned memory, so it must not count against the replay.
static void unused() {
    int *pool = pinned_input();
    unsigned *values = zeroed();
    for (int round = 0; round < 4; ++round) {
        pool[0] = round;
        CHECK(cudaMemcpy(values, pool, kBytes, cudaMemcpyHostToDevice));
        mix<<<1, kCount>>>(values, values, 1);
    }
    print_digest("values", values);
}

int main(int, char **given) {
    return run_mode(given, {{"kept", kept}, {"unawaited", unawaited}, {"deep", deep}, {"moved", moved},
                            {"disguised", disguised}, {"unused", unused}});
}
