// Two races at the end of a grid that makes more accesses than a journal holds.
#include <cstdio>

constexpr int kBlocks = 100, kThreads = 64, kRounds = 400;

__global__ void edge(int *out) {
    __shared__ volatile int own[kThreads];
    for (int round = 0; round < kRounds; ++round) own[threadIdx.x] = round;
    if (blockIdx.x == kBlocks - 1) out[0] = threadIdx.x / 32;  // edge
}

// The fence before the atomic is missing.
__global__ void total(int *out, const int *in) {
    int sum = 0;
    for (int round = 0; round < kRounds; ++round) sum += in[(round * kBlocks + blockIdx.x) * kThreads + threadIdx.x];
    if (__syncthreads_or(sum) && threadIdx.x == 0) {
        out[2 + blockIdx.x] = sum;  // total
        if (atomicAdd(out + 1, 1) == kBlocks - 1) out[0] = out[2] + out[3];  // total
    }
}

int main() {
    int *out, *in, bytes = kBlocks * kThreads * kRounds * sizeof(int);
    cudaMalloc(&out, 1024), cudaMalloc(&in, bytes);
    cudaMemset(out, 0, 1024), cudaMemset(in, 1, bytes);
    edge<<<kBlocks, kThreads>>>(out);
    total<<<kBlocks, kThreads>>>(out, in);
    puts(cudaGetErrorName(cudaDeviceSynchronize()));
}
