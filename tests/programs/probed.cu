// Kernels for searches, windows and hangs. Each takes a buffer of zeros and a number.
#define KERNEL extern "C" __global__ void

KERNEL scale(unsigned *out, unsigned factor) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i % 3 != 0) out[i] = i * factor;
}

KERNEL bump(unsigned *out, unsigned index) {
    if (blockIdx.x == 3 && threadIdx.x == 5) atomicAdd(out + index, 1);
}

// The address is among those that the driver reserves in every process.
KERNEL wild(unsigned *out, unsigned block) {
    out[blockIdx.x * blockDim.x + threadIdx.x] = 7;
    if (blockIdx.x == block && threadIdx.x == 1) *(volatile unsigned *)0x2c0000000 = 0;
}

__device__ __noinline__ unsigned mix(volatile unsigned *table, unsigned x, int depth) {
    if (depth == 0) return table[x % 8] += x;
    return mix(table, x * 5 + 1, depth - 1) ^ mix(table, x >> 1, depth / 2) * 3;
}

KERNEL churn(unsigned *out, unsigned rounds) {
    unsigned table[8] = {}, x = threadIdx.x;
    out += (blockIdx.x * blockDim.x + threadIdx.x) * 64;
    for (unsigned round = 0; round < rounds; ++round) out[round % 64] = x = mix(table, x + out[63], round % 4);
}

// Blocks after `missing` wait for a turn that never comes, for 20 s.
KERNEL stall(volatile unsigned *turn, unsigned missing) {
    if (threadIdx.x != 2 || blockIdx.x == missing) return;
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (*turn != blockIdx.x && now - start < 20000000000ull);
    *turn = blockIdx.x + 1;
}
