// Symptom: "device-side assert triggered". Truth: in check_sorted launch 3, block 2, thread 5 (element 133)
// finds left = 132 and right = -1. No other thread fails. Deterministic.
#include <cassert>
#include <cstdio>
#include <cuda_runtime.h>

constexpr int kCount = 256, kBlock = 64;

__global__ void check_sorted(const int *values) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i == 0) return;
    int left = values[i - 1];
    int right = values[i];
    assert(left <= right);
}

int main() {
    int values[kCount], *device;
    cudaMalloc(&device, sizeof(values));
    for (int round = 0; round < 5; ++round) {
        for (int i = 0; i < kCount; ++i) values[i] = round == 3 && i == 133 ? -1 : i;
        cudaMemcpy(device, values, sizeof(values), cudaMemcpyHostToDevice);
        check_sorted<<<kCount / kBlock, kBlock>>>(device);
        cudaError_t status = cudaDeviceSynchronize();
        if (status != cudaSuccess) {
            printf("FAIL: %s\n", cudaGetErrorString(status));
            return 1;
        }
    }
    puts("ok");
    return 0;
}
