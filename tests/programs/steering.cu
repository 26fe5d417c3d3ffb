// For breakpoints and watchpoints: a wide grid, then a loop in another kernel, twice over.
#include <cuda_runtime.h>

constexpr int kBlocks = 64, kThreads = 128;

struct Cell {
    int key;
    float weight;
};

__device__ int checksum;

__global__ void fill(float *out, const int *keys, int n, int round) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    Cell cell = {keys[i], 0.5f * i};
    out[i] = cell.weight + round;  // STORE
}

__device__ __noinline__ int mix(int sum, int value) {
    int mixed = sum * 3 + value;  // MIX
    return mixed % 1000;
}

__global__ void fold(const float *in, int count) {
    __shared__ int last[2];
    int sum = 0;
    for (int k = 0; k < count; ++k) {  // LOOP
        int value = in[2 * k];  // LOAD
        sum = mix(sum, value);  // CALL
    }
    if (threadIdx.x % 32 == 1)  // AFTER
        last[threadIdx.x / 32] = sum + threadIdx.x;  // LAST
    __syncthreads();
    if (threadIdx.x == 0)
        checksum = last[0] + last[1];  // TOTAL
}

static void run_round(float *out, const int *keys, int round) {
    fill<<<kBlocks, kThreads>>>(out, keys, kBlocks * kThreads, round);
    fold<<<1, 64>>>(out, 6);  // LAUNCH
}

int main() {
    static int host_keys[kBlocks * kThreads];
    host_keys[7001] = -4;
    float *out;
    int *keys;
    cudaMalloc(&out, sizeof(host_keys));
    cudaMalloc(&keys, sizeof(host_keys));
    cudaMemcpy(keys, host_keys, sizeof(host_keys), cudaMemcpyHostToDevice);
    for (int round = 0; round < 2; ++round) run_round(out, keys, round);
    return cudaDeviceSynchronize();
}
