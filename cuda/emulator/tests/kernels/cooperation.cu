// Each kernel takes one buffer of ints, all zero at first.
#define KERNEL(name) extern "C" __global__ void name(int *out)
#define RANK (blockIdx.x * blockDim.x + threadIdx.x)

// Every thread of every block takes the lock, so lanes of one warp wait for each other.
KERNEL(spin_lock) {
    while (atomicCAS(out, 0, 1) != 0) {}
    __threadfence();
    *(volatile int *)(out + 1) += 1;
    __threadfence();
    atomicExch(out, 0);
}

// Each block waits for the one after it.
KERNEL(backward_chain) {
    __shared__ int seen;
    volatile int *flags = out;
    do {
        __syncthreads();
        if (threadIdx.x == 0) seen = blockIdx.x + 1 == gridDim.x ? 100 : flags[blockIdx.x + 1];
        __syncthreads();
    } while (seen == 0);
    if (threadIdx.x == 0) flags[blockIdx.x] = seen + 1;
}

KERNEL(reconverging) {
    int sum = 0;
    for (int i = 0; i < threadIdx.x % 7; ++i) {
        if ((i + threadIdx.x) % 3 == 0) continue;
        sum += out[4096 + i];
    }
    out[RANK] = __activemask() + sum;
}

__device__ __noinline__ int exchange(int value) { return __shfl_xor_sync(~0u, value, 1); }
KERNEL(meeting_in_branches) {
    if (threadIdx.x % 2) out[RANK] = exchange(RANK * 2) + 1;
    else out[RANK] = exchange(RANK * 3) + 2;
}

KERNEL(tickets) { out[1 + RANK] = atomicAdd(out, 1); }

// No two blocks touch the same word, but they share pages and read what they wrote.
KERNEL(independent) {
    unsigned h = RANK;
    for (int i = 0; i < 60; ++i) {
        ((volatile char *)&h)[i % 4] += 1;
        out[RANK] += h = h * 1664525u + out[RANK ^ 1 ^ (i < 99)];
    }
}

// A race: each block reads what the one before it writes.
KERNEL(racing) {
    unsigned h = blockIdx.x ? out[RANK - blockDim.x] : 1;
    for (int i = 0; i < 400; ++i) h = h * 1664525u + threadIdx.x;
    out[RANK] = h;
}

KERNEL(wait_for_flag) {
    *(volatile int *)(out + 2) = 1;
    while (*(volatile int *)out == 0) __nanosleep(100);
    out[1] = out[0] + 1;
}

KERNEL(set_flag) {
    while (*(volatile int *)(out + 2) == 0) {}
    *(volatile int *)out = 41;
}

// Block 0 waits, with a watchdog of 1e9 ticks, for block 1 to read through much volatile memory.
KERNEL(watched_scan) {
    volatile int *cells = out;
    if (blockIdx.x == 1) {
        int sum = 1;
        for (int i = 0; i < 100000; ++i) sum += cells[16 + i];
        cells[0] = sum;
    }
    for (long long start = clock64(); cells[0] == 0 && clock64() - start < 1000000000;) {}
    cells[1 + blockIdx.x] = cells[0];
}

KERNEL(endless) {
    for (unsigned i = 1; i != 0; i += 2 + out[1]) out[0] = i;
}

KERNEL(crossed_barriers) {
    if (threadIdx.x < 32) asm volatile("bar.sync 1, 64;");
    else asm volatile("bar.sync 2, 64;");
}

// Block 0 would wait for ever on block 1, which faults.
KERNEL(waiting_for_an_offender) {
    if (blockIdx.x == 1 && threadIdx.x == 3) out[1ull << 40] = 1;
    if (blockIdx.x == 1) *(volatile int *)out = 1;
    while (*(volatile int *)out == 0) {}
}
