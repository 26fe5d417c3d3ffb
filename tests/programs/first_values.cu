// Each mode computes well for five rounds and then goes wrong, in thread 5 of block 2 of its kernel, on the line
// that is marked with its name. Every round also runs `decoys`, which has nothing that should be blamed.
// At the end the program prints its allocation's address and bytes.
#include <cassert>
#include <climits>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

constexpr int kBlocks = 4, kThreads = 32, kCount = kBlocks * kThreads, kRounds = 8, kBad = 2 * kThreads + 5;

struct Buffers {
    float in[kCount], out[kCount], masked[kCount];
    double wide[kCount];
    __half halves[kCount];
    __nv_bfloat16 brains[kCount];
    int sentinels[kCount];
};

__device__ int rank() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void feed(Buffers *b, int round, float bad) {
    int i = rank();
    b->in[i] = round == 5 && i == kBad ? bad : 1.0f + i;  // feed
}

__global__ void decoys(Buffers *b, float zero) {
    int i = rank();
    float unused = zero / zero;
    b->masked[i] = (i % 2 ? -INFINITY : b->in[i]) + (isnan(unused) ? 1.0f : 2.0f);
    b->sentinels[i] = i % 2 ? INT_MAX : -1;
}

__global__ void in_float(Buffers *b) {
    __shared__ float tile[kThreads];
    float x = b->in[rank()];
    tile[threadIdx.x] = x / x;  // float
    __syncthreads();
    b->out[rank()] = 2 * __shfl_xor_sync(~0u, tile[kThreads - 1 - threadIdx.x], 1);
}

__global__ void in_double(Buffers *b) {
    double x = b->in[rank()];
    b->wide[rank()] = 1 / x * x;  // double
}

__global__ void in_half(Buffers *b) {
    __half x = __float2half(b->in[rank()]);  // overflow
    b->halves[rank()] = __hsub(x, x);        // half
}

__global__ void in_bf16(Buffers *b, float zero) {
    __nv_bfloat16 x = __float2bfloat16(b->in[rank()]);
    b->brains[rank()] = __hmul(__hmul(x, x), __float2bfloat16(zero));  // bf16
}

__global__ void root(Buffers *b) {
    b->out[rank()] = sqrtf(b->in[rank()]);  // root
}

__global__ void logarithm(Buffers *b) {
    b->out[rank()] = logf(b->in[rank()]);  // logarithm
}

__global__ void scale(Buffers *b) {
    b->out[rank()] = 3 * b->in[rank()];  // input
}

__global__ void gather(Buffers *b, const float *table) {
    int offset = b->in[rank()] < 0 ? 2 : 0;
    b->out[rank()] = *(const float *)((const char *)table + offset);  // misaligned
}

__global__ void insist(Buffers *b) {
    assert(b->in[rank()] > 0);  // assert
}

int main(int argc, char **argv) {
    auto is = [&](const char *mode) { return argc > 1 && !strcmp(argv[1], mode); };
    Buffers *b;
    cudaMalloc(&b, sizeof(Buffers));
    cudaMemset(b, 0, sizeof(Buffers));
    float bad = is("half") ? 1e6f : is("bf16") ? 1e30f : is("root") || is("misaligned") || is("assert") ? -4.0f : 0.0f;
    for (int round = 0; round < kRounds; ++round) {
        feed<<<kBlocks, kThreads>>>(b, round, bad);
        decoys<<<kBlocks, kThreads>>>(b, 0.0f);
        float missing = NAN;
        if (is("input") && round == 5) cudaMemcpy(&b->in[kBad], &missing, sizeof missing, cudaMemcpyHostToDevice);
        if (is("float")) in_float<<<kBlocks, kThreads>>>(b);
        else if (is("double")) in_double<<<kBlocks, kThreads>>>(b);
        else if (is("half")) in_half<<<kBlocks, kThreads>>>(b);
        else if (is("bf16")) in_bf16<<<kBlocks, kThreads>>>(b, 0.0f);
        else if (is("root")) root<<<kBlocks, kThreads>>>(b);
        else if (is("logarithm")) logarithm<<<kBlocks, kThreads>>>(b);
        else if (is("misaligned")) gather<<<kBlocks, kThreads>>>(b, b->masked);
        else if (is("assert")) insist<<<kBlocks, kThreads>>>(b);
        else scale<<<kBlocks, kThreads>>>(b);
    }
    static Buffers copy;
    if (cudaMemcpy(&copy, b, sizeof copy, cudaMemcpyDeviceToHost) != cudaSuccess) return 1;
    printf("%p ", b);
    for (size_t i = 0; i < sizeof copy; ++i) printf("%02x", ((unsigned char *)&copy)[i]);
    puts("");
    return 0;
}
