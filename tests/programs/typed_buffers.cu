// Buffers of several types whose every value is known, on two streams. After `count` has run N times, `calls` is N,
// and element i of `brain` is i / 2 + N, rounded. `square` then leaves i * i in `wide`, and `brain` is freed before `idle`.
#include <cuda_bf16.h>
#include <cuda_runtime.h>

constexpr int kElements = 48, kSteps = 3000;

__device__ int calls;

__global__ void count(__nv_bfloat16 *brain, int step) {
    brain[threadIdx.x] = __float2bfloat16(threadIdx.x / 2 + step + 1);
    if (threadIdx.x == 0) calls++;
}

__device__ long long times(long long left, long long right) {
    return left * right;  // PRODUCT
}

__global__ void square(int unused, long long *wide) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    bool is_odd = i % 2;
    float2 pair = {0.5f, float(is_odd)};
    wide[i] = times(i, i) + int(pair.x);  // STORE
}

__global__ void idle() {}

int main() {
    __nv_bfloat16 *brain;
    long long *wide;
    cudaStream_t stream;
    cudaMalloc(&brain, kElements * sizeof *brain);
    cudaMalloc(&wide, kElements * sizeof *wide);
    cudaMemset(wide, 0, kElements * sizeof *wide);
    cudaStreamCreate(&stream);
    for (int step = 0; step < kSteps; step++) count<<<1, kElements>>>(brain, step);
    square<<<2, kElements / 2, 0, stream>>>(7, wide);  // LAUNCH
    cudaDeviceSynchronize();
    cudaFree(brain);
    idle<<<1, 1>>>();
    return cudaDeviceSynchronize();
}
