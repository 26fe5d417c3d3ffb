// For stepping: loops that break and continue, a switch, early returns, and inlined calls in a loop.
#include <cuda_runtime.h>

__device__ __forceinline__ int clamp(int value, int most) {
    int excess = value - most;
    if (excess > 0)
        value -= excess;
    return value;
}

__device__ __noinline__ int score(int kind) {
    switch (kind) {
    case 0:
        return 3;
    case 2:
        kind *= 7;
        break;
    default:
        kind = -1;
    }
    return kind;
}

__global__ void walk(int *out, int rounds) {
    int total = threadIdx.x;
    for (int i = 0; i < rounds; ++i) {
        if (i == 1)
            continue;
        int points = score(i);
        total += clamp(points, 10);
        if (total > 12)
            break;
    }
    while (total % 4 != 3)
        ++total;
    out[threadIdx.x] = total;
}

int main() {
    int *out;
    cudaMalloc(&out, sizeof(int));
    walk<<<1, 1>>>(out, 5);
    return cudaDeviceSynchronize();
}
