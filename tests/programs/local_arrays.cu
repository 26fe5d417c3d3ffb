// Fills argv[1] elements of a local array of 4, among correct uses of others. The truth is model-labelled.
#include <cstdio>
#include <cstdlib>

struct Pair {
    float x[2], y;
};

__device__ Pair pair(float x) { return {{x, x}, x}; }

// It begins one past the end, where the next array does.
__device__ float sum(const float *from, const float *to) {
    float total = 0;
    while (to != from) total += *--to;
    return total;
}

__global__ void blend(float *out, int count) {
    float taps[4], weights[4] = {1, 1, 1, 1}, more[2] = {0, 0};
    for (int i = 0; i < count; ++i) taps[i] = 5;  // CAUSE
    float *either = threadIdx.x % 2 ? weights : taps;
    more[threadIdx.x % 2] = pair(0).x[threadIdx.x % 2] * either[3];
    out[threadIdx.x] = sum(weights, weights + 4) + sum(more, more + 2);
}

int main(int, char **argv) {
    float *out, got;
    cudaMalloc(&out, 4 * sizeof got);
    blend<<<1, 4>>>(out, atoi(argv[1]));
    cudaMemcpy(&got, out, sizeof got, cudaMemcpyDefault);
    if (got != 4) printf("got %g\n", got);
    return got != 4;
}
