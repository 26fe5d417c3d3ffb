// Three races that a plain run all but never loses, since the reader has some work to do first. It prints "ok".
#include <cstdio>

__device__ __forceinline__ unsigned work(unsigned value, int rounds) {
    for (int round = 0; round < rounds; ++round) value = (value ^ value >> 13) * 1664525u + 1;
    return value;
}

__global__ void stale_value(unsigned *out, int rounds) {
    __shared__ unsigned handed;
    if (threadIdx.x == 0) handed = 0;
    __syncthreads();
    if (threadIdx.x == 0) handed = 7;  // STORE
    if (threadIdx.x == 32 && work(1, rounds) != 0) out[0] = handed;  // LOAD
}

__global__ void stale_index(unsigned *out, int rounds) {
    __shared__ size_t index;
    if (threadIdx.x == 0) index = 1ull << 36;
    __syncthreads();
    if (threadIdx.x == 0) index = 1;
    if (threadIdx.x == 32 && work(1, rounds) != 0) out[index] = 7;  // FAULT
}

__global__ void stale_block(unsigned *out, int rounds) {
    if (blockIdx.x == 0) out[3] = 7;
    if (blockIdx.x == 1 && work(1, rounds) != 0) out[2] = out[3];  // OTHER BLOCK
}

__global__ void steady(unsigned *out) { out[4 + threadIdx.x] = threadIdx.x; }

int main(int argc, char **argv) {
    int rounds = argc > 1 ? atoi(argv[1]) : 10;
    unsigned *out, got[3];
    cudaMalloc(&out, 1024);
    cudaMemset(out, 0, 1024);
    stale_value<<<1, 64>>>(out, rounds);
    stale_index<<<1, 64>>>(out, rounds);
    stale_block<<<2, 1>>>(out, rounds);
    steady<<<1, 64>>>(out);
    bool is_right = cudaMemcpy(got, out, sizeof got, cudaMemcpyDeviceToHost) == cudaSuccess && got[0] == 7 && got[1] == 7 && got[2] == 7;
    puts(is_right ? "ok" : "FAIL");
    return !is_right;
}
