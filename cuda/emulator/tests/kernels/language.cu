// Each kernel takes one buffer of ints.
#include <alloca.h>
#include <cassert>
#include <cmath>
#include <cstdio>

#define KERNEL(name) extern "C" __global__ void name(int *out)
#define RANK (blockIdx.x * blockDim.x + threadIdx.x)

__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
KERNEL(recursion) { out[RANK] = fibonacci(RANK % 13); }

struct Shape {
    __device__ virtual int area() const = 0;
    __device__ virtual ~Shape() {}
};
struct Square : Shape {
    int side;
    __device__ Square(int side) : side(side) {}
    __device__ int area() const override { return side * side; }
};
struct Strip : Shape {
    int length;
    __device__ Strip(int length) : length(length) {}
    __device__ int area() const override { return -length; }
};
KERNEL(virtual_calls) {
    Shape *shape = RANK % 3 ? static_cast<Shape *>(new Square(RANK)) : new Strip(RANK);
    out[RANK] = shape->area();
    delete shape;
}

struct Mixed {
    char tag;
    double weight;
    short parts[5];
};
__device__ __noinline__ Mixed reversed(Mixed in, int count) {
    Mixed result = in;
    for (int i = 0; i < count; ++i) result.parts[i] = in.parts[count - 1 - i] + in.tag;
    return result;
}
KERNEL(structures) {
    Mixed mixed{-3, 0.5 * RANK, {10, 20, 30, 40, 50}};
    mixed = reversed(mixed, 1 + RANK % 5);
    out[RANK] = mixed.parts[0] + int(2 * mixed.weight);
}

__constant__ int table[4] = {3, 5, 7, 11};
__device__ int numbers[3] = {100, 200, 300};
__device__ int *second = numbers + 1;
__device__ int twice(int x) { return 2 * x; }
__device__ int negated(int x) { return -x; }
__device__ int (*operations[2])(int) = {twice, negated};
__device__ __noinline__ int fetch(const int *anywhere) { return *anywhere; }
KERNEL(spaces) {
    __shared__ int tile[128];
    extern __shared__ int dynamic[];
    int own[3] = {1, 2, int(RANK)};
    tile[threadIdx.x] = 1000 + threadIdx.x;
    dynamic[threadIdx.x] = 2000 + threadIdx.x;
    __syncthreads();
    const int *pointers[5] = {table + 2, second, tile + (threadIdx.x ^ 33), dynamic + 1, own + 2};
    out[RANK] = operations[RANK % 2](fetch(pointers[RANK % 5]));
}

__device__ __noinline__ int sum_below(int count) {
    volatile int *values = static_cast<int *>(alloca(count * 4 + 900));
    int sum = 0;
    for (int i = 0; i < count; ++i) values[i] = i;
    for (int i = 0; i < count; ++i) sum += values[i];
    return sum;
}
KERNEL(stack_arrays) {
    for (int i = 0; i < 20; ++i) out[RANK] += sum_below(RANK % 9 + 1);
}

KERNEL(mathematics) {
    float x = fmaf(0.37f, RANK, 0.1f);
    double y = x;
    bool right = fabs(sinf(x) - sin(y)) < 1e-6 && fabs(logf(x) - log(y)) < 1e-6 &&
                 fabs(erff(x) - erf(y)) < 1e-6 &&
                 fabs(powf(x, 1.5f) / pow(y, 1.5) - 1) < 1e-6 && fabs(cbrt(y * y * y) - y) < 1e-12 &&
                 fabs(atan(tan(1e-2 * y)) - 1e-2 * y) < 1e-14 &&
                 fabs(cos(1e22) - 0.5232147853951389) < 1e-15 &&
                 fabs(tgamma(y + 1) / tgamma(y) - y) < 1e-11 && fabs(tanhf(x) - tanh(y)) < 1e-6;
    out[RANK] = right ? int(1000 * exp(y / 16)) : -1;
}

KERNEL(printing) {
    if (threadIdx.x > 1) return;
    printf("block %d thread %u\n", blockIdx.x, threadIdx.x);
    if (RANK != 0) return;
    out[0] = printf("%5d|%-5d|%+.3d|%#x|%llu|%hhd|%c|%6.2s|%%|%*d\n",
           -42, 7, 5, 255, 1ull << 40, 511, 'z', "text", 4, 9);
    printf("%f|%08.2f|%e|%g|%g|%G|%.0f|%a|%f|%p\n",
           1.5f, -3.14159, 12345.678, 0.0001, 1e10, 1.5e-7, 2.5, 0.75, -INFINITY,
           (void *)0x10);
}

KERNEL(exhaust_heap) {
    void *blocks[16];
    for (int round = 0; round < 2; ++round) {
        int count = 0;
        while (count < 16 && (blocks[count] = malloc(1 << 20))) ++count;
        out[round] = count;
        while (count) free(blocks[--count]);
    }
}

KERNEL(asserting) {
    assert(RANK % 50 != 7);
    __syncthreads();
    out[RANK] = 1;
}

__device__ __noinline__ int bottomless(volatile int *step, int n) {
    return *step ? bottomless(step, n + 1) * 3 + n : 0;
}
KERNEL(overflowing) {
    out[0] = 1;
    out[1] = bottomless(out, 0);
}
