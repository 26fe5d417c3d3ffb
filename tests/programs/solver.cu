// A solver whose next step depends on each result: the host halves the step whenever the residual has grown.
// Arguments: iterations, the first step, and milliseconds of GPU time to add to each iteration.
#include <cuda_runtime.h>

#include "modes.h"

__global__ void relax(float *x, float step, long long nanoseconds) {
    int i = threadIdx.x;
    x[i] -= step * (1 + i % 7) * (x[i] - i / 16.0f);
    if (nanoseconds == 0) return;
    unsigned long long began, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - began < nanoseconds);
}

__global__ void measure(float *residual, const float *x) {
    float sum = 0;
    for (int i = 0; i < kCount; ++i) sum += fabsf(x[i] - i / 16.0f);
    *residual = sum;
}

int main(int count, char **words) {
    REQUIRE(count == 4);
    int iterations = atoi(words[1]);
    float step = atof(words[2]), before = 1e30f;
    float *x = zeroed<float>(), *on_device = zeroed<float>(1);
    for (int iteration = 0; iteration < iterations; ++iteration) {
        relax<<<1, kCount>>>(x, step, atoll(words[3]) * 1000000);  // RELAX
        measure<<<1, 1>>>(on_device, x);
        float residual;
        CHECK(cudaMemcpy(&residual, on_device, sizeof(residual), cudaMemcpyDeviceToHost));
        printf("iteration %d: residual %.9g, step %.9g\n", iteration, residual, step);
        step *= residual > before ? 0.5f : 1.0625f;  // STEER
        before = residual;
    }
    return 0;
}
