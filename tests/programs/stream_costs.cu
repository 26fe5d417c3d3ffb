// Loops for tests/bench/streams.py. Each prints its microseconds a step.
#include <chrono>
#include <cuda_runtime.h>

#include "modes.h"

__global__ void busy(int nanoseconds) {
    long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - start < nanoseconds);
}

static cudaStream_t streams[2];
static cudaEvent_t events[2];

template <class Step> static void measure(const char *name, int steps, Step step) {
    std::chrono::steady_clock::time_point start;
    for (int index = -steps / 10; index < steps; ++index) {
        if (index == 0) CHECK(cudaDeviceSynchronize()), start = std::chrono::steady_clock::now();
        step(index & 1);
    }
    CHECK(cudaDeviceSynchronize());
    printf("%s %f\n", name, std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / steps);
}

// A data loader with two pinned buffers, which waits for a buffer's last copy before it fills it again.
static void load(const char *name, size_t size, int steps, int work) {
    unsigned *staging[2], *batch = zeroed(size / sizeof(unsigned)), count = 0;
    for (unsigned *&buffer : staging) CHECK(cudaMallocHost(&buffer, size)), memset(buffer, 1, size);
    measure(name, steps, [&](int side) {
        CHECK(cudaEventSynchronize(events[side]));
        staging[side][0] = ++count;
        CHECK(cudaMemcpyAsync(batch, staging[side], size, cudaMemcpyHostToDevice, streams[0]));
        CHECK(cudaEventRecord(events[side], streams[0]));
        busy<<<1, 1, 0, streams[0]>>>(work);
    });
}

int main() {
    for (cudaStream_t &stream : streams) CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    for (cudaEvent_t &event : events) CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    measure("one-stream", 20000, [](int) { busy<<<1, 1, 0, streams[0]>>>(0); });
    measure("ordered", 10000, [](int side) {
        CHECK(cudaStreamWaitEvent(streams[side], events[!side]));
        busy<<<1, 1, 0, streams[side]>>>(0);
        CHECK(cudaEventRecord(events[side], streams[side]));
    });
    measure("unordered-empty", 20000, [](int side) { busy<<<1, 1, 0, streams[side]>>>(0); });
    measure("unordered-20us", 10000, [](int side) { busy<<<1, 1, 0, streams[side]>>>(20000); });
    measure("unordered-200us", 2000, [](int side) { busy<<<1, 1, 0, streams[side]>>>(200000); });
    load("pinned-4KiB", 4 << 10, 4000, 20000);
    load("pinned-1MiB", 1 << 20, 200, 1000000);
    load("pinned-32MiB", 32 << 20, 10, 30000000);
}
