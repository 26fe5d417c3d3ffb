// For stepping: a lambda inside a Thrust algorithm. It needs --extended-lambda.
#include <thrust/execution_policy.h>
#include <thrust/for_each.h>

struct Range {
    float low, high;
};

__device__ float clamp_to(float value, const Range &range) {
    if (value < range.low)
        return range.low;
    return value > range.high ? range.high : value;
}

int main() {
    const float values[4] = {3, 1, 4, 1};
    float *data, gain = 2.5f;
    Range range = {0, 6};
    cudaMalloc(&data, sizeof(values));
    cudaMemcpy(data, values, sizeof(values), cudaMemcpyHostToDevice);
    thrust::for_each(thrust::device, data, data + 4, [gain, range] __device__(float &item) {
        float scaled = item * gain;
        float clamped = clamp_to(scaled, range);
        item = clamped;
    });
    return cudaDeviceSynchronize();
}
