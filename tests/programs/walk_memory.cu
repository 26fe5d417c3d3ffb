// For stepping: shared, constant and device variables, barriers and divergence, in two launches.
#include <cuda_runtime.h>

constexpr int kThreads = 64;

__constant__ int weights[4] = {2, 3, 5, 7};
__device__ int totals[2];
__device__ float ratio = 0.75f;

__global__ void walk(const int *in, int round) {
    __shared__ int tile[kThreads];
    extern __shared__ float scratch[];
    int t = threadIdx.x;
    tile[t] = in[blockIdx.x * kThreads + t] * weights[t % 4];
    scratch[t] = ratio * t;
    __syncthreads();
    for (int width = kThreads / 2; width >= 8; width /= 2) {
        if (t < width)
            tile[t] += tile[t + width];
        __syncthreads();
    }
    if (t == 0)
        totals[blockIdx.x] = tile[0] + round + scratch[4];
}

int main() {
    int values[2 * kThreads], *in;
    for (int i = 0; i < 2 * kThreads; ++i) values[i] = i + 1;
    cudaMalloc(&in, sizeof(values));
    cudaMemcpy(in, values, sizeof(values), cudaMemcpyHostToDevice);
    for (int round = 0; round < 2; ++round) walk<<<2, kThreads, kThreads * sizeof(float)>>>(in, round);
    return cudaDeviceSynchronize();
}
