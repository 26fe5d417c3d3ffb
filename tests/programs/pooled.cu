// Small arrays inside one large allocation, as a framework keeps them. Launch 3 reads what launch 2 wrote, through a
// copy. The rest of the pool holds SECRET, which no launch after the first touches.
#include <cstdio>
#include <cuda_runtime.h>

#ifndef OFFSET
#define OFFSET 0
#endif

constexpr unsigned kSecret = 0x5ec2e7aa, kPool = 1 << 20, kCount = 256, kPart = 1 << 16;
__constant__ int bias = 7;

__global__ void hide(unsigned *pool) {
    for (unsigned i = threadIdx.x; i < kPool; i += 512 * blockDim.x) pool[i] = kSecret;
}

template <typename T> __global__ void step(const T *in, T *out) {
    T value = in[threadIdx.x + OFFSET] + bias;
    out[threadIdx.x] = value;
}

int main() {
    int *pool, first[kCount], last = 0, eleven = 11;
    for (unsigned i = 0; i < kCount; ++i) first[i] = i;
    cudaMalloc(&pool, kPool * sizeof(int));
    hide<<<1, 32>>>((unsigned *)pool);
    int *a = pool + kPart + 4096, *b = a + kPart, *c = b + kPart, *d = c + kPart;
    cudaMemcpyToSymbol(bias, &eleven, sizeof(int));
    cudaMemcpy(a, first, sizeof(first), cudaMemcpyHostToDevice);
    step<<<1, kCount>>>((unsigned *)a, (unsigned *)a);
    step<<<1, kCount>>>(a, b);
    cudaMemcpy(c, b, kPart * sizeof(int), cudaMemcpyDeviceToDevice);
    step<<<1, kCount>>>(c, d);
    cudaMemcpy(&last, d + kCount - 1, sizeof(int), cudaMemcpyDeviceToHost);
    printf("the last is %d\n", last);
}
