// No bug: three launches whose last bits depend on how exponentials are computed. It prints "ok".
#include <cstdio>

__global__ void decay(float *values) { values[threadIdx.x] = expf(-values[threadIdx.x] - threadIdx.x / 100.0f); }

int main() {
    float *values, last;
    cudaMalloc(&values, 256 * sizeof(float));
    cudaMemset(values, 0, 256 * sizeof(float));
    for (int step = 0; step < 3; ++step) {
        decay<<<1, 256>>>(values);
        cudaMemcpy(&last, values + 255, sizeof(last), cudaMemcpyDeviceToHost);
    }
    puts(last > 0.07f && last < 0.08f ? "ok" : "FAIL");
}
