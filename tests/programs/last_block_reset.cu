// The "last block done" reduction: a fence, a ticket, and the last block resets the counter. It is correct.
#include <cstdio>
__device__ unsigned done;
__global__ void total(volatile int *part, int *out) {
    part[blockIdx.x] = blockIdx.x;
    __threadfence();
    if (atomicInc(&done, gridDim.x) != gridDim.x - 1) return;
    int sum = 0;
    for (int b = 0; b < gridDim.x; b++) sum += part[b];
    *out = sum;
    done = 0;
}
int main() {
    int *part, *out, h;
    cudaMalloc(&part, 256), cudaMalloc(&out, 4);
    total<<<64, 1>>>(part, out);
    cudaMemcpy(&h, out, 4, cudaMemcpyDeviceToHost);
    printf("%d\n", h);
}
