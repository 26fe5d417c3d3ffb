// For stepping: real, inlined, recursive and template calls, and a lambda.
#include <cuda_runtime.h>

__device__ __forceinline__ int twice(int value) {
    int doubled = value * 2;
    return doubled;
}

__device__ __forceinline__ int twice_plus(int value, int extra) {
    int sum = twice(value) + extra;
    return sum;
}

__device__ __noinline__ int factorial(int n) {
    if (n <= 1)
        return 1;
    int below = factorial(n - 1);
    return n * below;
}

namespace tools {
template <typename T> __device__ __noinline__ T larger(T left, T right) {
    return left > right ? left : right;
}
}

__global__ void walk(int *out, int seed) {
    int t = threadIdx.x;
    int first = twice_plus(seed, 1);
    int second = factorial(3);
    int calls = 0;
    auto mix = [first, &calls](int other) {
        calls += 1;
        return first - other;
    };
    int third = mix(second);
    float best = tools::larger(1.5f, 0.5f * third);
    out[t] = best + calls;
}

int main() {
    int *out;
    cudaMalloc(&out, 4 * sizeof(int));
    walk<<<1, 4>>>(out, 10);
    return cudaDeviceSynchronize();
}
