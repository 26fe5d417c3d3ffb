// Makes 100 launches, and then does as its argument says: abort, kill, clock, long, spin, wild or assert.
// `clock` stores a value that no replay can repeat. `long` runs more steps than a block's log can hold.
// `spin` exits while a kernel waits, for at most 4 s. In `wild` and `assert`, thread 7 of each of
// thousands of blocks fails, from block 3 on.
#include <cassert>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <cuda_runtime.h>

__device__ unsigned long long now_ns() {
    unsigned long long t;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
    return t;
}

__global__ void count(unsigned *counts) { counts[threadIdx.x] += threadIdx.x; }

__global__ void stamp(unsigned *counts) { counts[300] = now_ns() | 1; }

__global__ void churn(unsigned *counts, int rounds) {
    unsigned h = counts[threadIdx.x];
    for (int k = 0; k < rounds; ++k) h = (h ^ (h >> 13)) * 1664525u + 1013904223u;
    counts[threadIdx.x] = h;
}

__global__ void spin(volatile unsigned *flag) {
    unsigned long long start = now_ns();
    while (*flag == 0 && now_ns() - start < 4000000000ull) __nanosleep(100000);
}

__global__ void fail_everywhere(unsigned *counts, bool wild) {
    if (blockIdx.x < 3 || threadIdx.x != 7) return;
    if (wild) counts[(1ull << 38) + blockIdx.x] = 1;
    assert(wild);
}

int main(int argc, char **argv) {
    auto asked = [&](const char *word) { return argc > 1 && !strcmp(argv[1], word); };
    unsigned *counts, last;
    cudaMalloc(&counts, 512 * sizeof(unsigned));
    cudaMemset(counts, 0, 512 * sizeof(unsigned));
    for (int step = 0; step < 100; ++step) {
        count<<<1, 256>>>(counts);
        if (step == 40 && asked("clock")) stamp<<<1, 1>>>(counts);
    }
    cudaMemcpy(&last, counts + 255, sizeof(last), cudaMemcpyDeviceToHost);
    printf("%u\n", last);
    fflush(stdout);
    if (asked("abort")) abort();
    if (asked("kill")) raise(SIGKILL);
    if (asked("long")) churn<<<1, 256>>>(counts, 30000);
    if (asked("spin")) spin<<<1, 1>>>(counts + 400);
    if (asked("wild") || asked("assert")) fail_everywhere<<<4096, 256>>>(counts, asked("wild"));
    return 0;
}
