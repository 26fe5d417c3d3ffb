// For tests/bench/debugger.py: a million threads, or with an argument one thread that goes round that often.
// With -DPRODUCT, cuBLAS multiplies matrices instead.
#include <cstdio>
#include <cstdlib>
#ifdef PRODUCT
#include <cublas_v2.h>
#endif

__global__ void wide(float *out, int rounds) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float x = i;
    for (int round = 0; round < rounds; ++round) {
        x = x * 0.5f + round;
        out[i] = x;
    }
    out[i] += 1;  // BREAK
}

__global__ void lengthy(unsigned *out, int rounds) {
    unsigned x = threadIdx.x;
    for (int round = 0; round < (threadIdx.x == 0 ? rounds : 1); ++round) {
        x = x * 5 + 1;
        out[round % 1024] = x;
    }
    out[1024 + threadIdx.x] = x;
}

__global__ void warm_up() {}

int main(int argc, char **argv) {
    void *out;
    cudaMalloc(&out, 12 << 20);
    warm_up<<<1, 1>>>();
#ifdef PRODUCT
    cublasHandle_t blas;
    cublasCreate(&blas);
    float one = 1, zero = 0, *a = (float *)out;
    int n = 1024;
    cudaMemset(out, 0x3c, 12 << 20);
    cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, &one, a, n, a + n * n, n, &zero, a + 2 * n * n, n);
#else
    if (argc > 1) lengthy<<<1, 128>>>((unsigned *)out, atoi(argv[1]));
    else wide<<<4096, 256>>>((float *)out, 200);
#endif
    puts(cudaGetErrorName(cudaDeviceSynchronize()));
}
