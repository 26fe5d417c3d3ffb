// For stepping: arrays, vector types, strings, and numbers of every size.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

struct Sample {
    __half gain;
    __nv_bfloat16 bias;
    __half2 pair;
};

__global__ void walk(float4 *out, const Sample *samples, double scale) {
    const char *name = "walk";
    Sample sample = samples[0];
    __half gain = sample.gain;
    __nv_bfloat16 bias = sample.bias;
    int grid[2][3] = {{1, 2, 3}, {4, 5, 6}};
    short narrow = -7;
    unsigned char byte = 200;
    long long wide = 1LL << 40;
    int2 cell = {1, 2};
    float4 colour = {0.25f, 0.5f, 1e-7f, 3e20f};
    for (int row = 0; row < 2; ++row) {
        colour.x += grid[row][cell.y];
        wide -= narrow;
    }
    colour.y = __half2float(gain);
    colour.z = __bfloat162float(bias);
    double total = scale * wide + byte + name[1];
    colour.w = total;
    out[threadIdx.x] = colour;
}

int main() {
    const unsigned short bits[] = {0x3e00, 0xc020, 0x3400, 0x4500};  // 1.5, -2.5, 0.25 and 5
    float4 *out;
    Sample *samples;
    cudaMalloc(&out, 2 * sizeof(float4));
    cudaMalloc(&samples, sizeof(Sample));
    cudaMemcpy(samples, bits, sizeof(bits), cudaMemcpyHostToDevice);
    walk<<<1, 2>>>(out, samples, 0.1);
    return cudaDeviceSynchronize();
}
