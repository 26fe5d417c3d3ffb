// One of each kind of variable and call that debug information describes.
#include <cuda_fp16.h>

enum class Phase : unsigned char { Solid, Liquid = 5 };
struct Base { short tag; };
struct Body : Base {
    float3 position;
    Phase phase;
    unsigned low : 3, high : 9;
    int grid[2][3];
    __device__ float height() const { return position.z; }
};
namespace physics { __constant__ float gravity[2] = {9.8f, 1.6f}; }
__device__ int counter = 7;
__shared__ int outer_tile[4];
extern __shared__ float dynamic_tile[];

__device__ __forceinline__ float square(float value) {
    float result = value * value;  // SQUARE
    return result;
}

__device__ __forceinline__ float norm(float a, float b) {
    return square(a) + square(b);  // NORM
}

__device__ __noinline__ double weigh(const Body &body, double scale, float2 offset) {
    double weight = body.height() * scale + offset.y;  // WEIGH
    return weight;
}

__device__ int factorial(int n) {
    if (n < 2) return 1;
    return n * factorial(n - 1);  // RECURSE
}

__global__ void simulate(float *out, Body body, int count, bool flag) {
    __shared__ float tile[32];
    int index = threadIdx.x;  // FIRST
    int table[4] = {1, 2, 3, index};
    char letter = 'a' + index;
    bool odd = index & 1;
    __half small = __float2half(1.5f);
    float2 pair = {1.0f, out[1]};
    tile[index] = norm(out[index], physics::gravity[1]);  // CALL_NORM
    outer_tile[index & 3] = dynamic_tile[index];
    __syncthreads();
    for (int turn = 0; turn < count; ++turn) {
        long long wide = table[turn & 3];
        out[index] += wide + tile[31 - index];  // LOOP
    }
    auto scaled = [=](float by) { return by * index; };
    double total = weigh(body, 2.0, pair) + factorial(count) + scaled(2.0f);  // CALL_WEIGH
    atomicAdd(&counter, letter + odd + flag + outer_tile[0]);
    out[index] = total / __half2float(small);  // LAST
}

__global__ void second(int *out) {
    *out = factorial(*out);  // SECOND
}
