// Small kernels whose machine code differs most between toolkits and architectures. They are compiled by each ptxas
// and probed, not run. Atomics are written in PTX, since ptxas 11.8 crashes on the line information of inlined ones.
#include <cassert>
#include <cstdio>

__device__ int counter = 5;
__constant__ int weights[4] = {1, 2, 3, 4};
__device__ __noinline__ int increment(int x) { return x + 1; }
__device__ __noinline__ int triangle(int n) { return n == 0 ? 0 : n + triangle(n - 1) % 1000; }
__device__ int (*steps[2])(int) = {increment, triangle};

extern "C" {

// ptxas gives the sum no scoreboard of its own, since the product that follows it has one.
__global__ void doubles(double *out, double a, double b) {
    double x = out[threadIdx.x], y = out[threadIdx.x + 32];
    double result = (x + a) * (y * b);
    out[threadIdx.x] = result;
}

__global__ void conversions(float *out, const double *in, const long long *wide) {
    int index = threadIdx.x;
    float single = in[index] > in[1] ? float(in[index]) : float(wide[index]);
    out[index] = out[1] / single + __popc(index) + int(single);
}

__global__ void products(float4 *out, const unsigned *in) {
    unsigned a = in[threadIdx.x], b = in[threadIdx.x + 32], halves;
    float4 sum = out[threadIdx.x];
    asm("add.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(a), "r"(b));
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w) : "r"(a), "r"(halves), "r"(b));
    int low = 0, high = 0;
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(low), "+r"(high) : "r"(a), "r"(b));
#if __CUDA_ARCH__ >= 800
    double first = sum.x, second = sum.y;
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%0}, {%1}, {%0, %1};" : "+d"(first), "+d"(second));
    sum.z += first + second;
#endif
    sum.w += low + high;
    out[threadIdx.x] = sum;
}

__global__ void copies(int4 *out, const int4 *in) {
    __shared__ int4 tile[64];
    int index = threadIdx.x;
    unsigned place = __cvta_generic_to_shared(tile + index), row;
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16; cp.async.wait_all;" ::"r"(place), "l"(in + index) : "memory");
#else
    tile[index] = in[index];
#endif
    asm volatile("prefetch.global.L2 [%0];" ::"l"(out + index));
    __syncthreads();
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(row) : "r"(place));
    out[row & 63] = tile[63 - index];
}

__global__ void warps(int *out, unsigned short *narrow) {
    int value = out[threadIdx.x];
    if (threadIdx.x & 1) value += __shfl_xor_sync(0xaaaaaaaa, value, 2);
    value += __syncthreads_count(value > 3);
    unsigned short old;
    asm volatile("atom.cas.b16 %0, [%1], 1, 2;" : "=h"(old) : "l"(narrow + threadIdx.x));
    asm volatile("red.global.add.u32 [%0], %1;" ::"l"(out), "r"(value + old));
    __threadfence_system();
}

__global__ void calls(int *out, int **kept) {
    int value = steps[threadIdx.x & 1](out[0]) + weights[threadIdx.x & 3];
    // nvcc makes a jump table of a switch only for some architectures.
    asm volatile("{ cases: .branchtargets first, second, third, fourth; brx.idx %1, cases;"
                 "first: st.u32 [%2], %0; second: st.u32 [%2+8], %0; third: ld.u32 %0, [%2+4]; fourth: }"
                 : "+r"(value) : "r"(value & 3), "l"(out) : "memory");
    switch (value & 7) {
        case 0: value += out[1]; break;
        case 1: value ^= out[7]; break;
        case 2: value *= out[3]; break;
        case 3: value -= counter; break;
        case 4: out[9] = value; break;
        case 5: *kept = (int *)malloc(value); break;
        case 6: printf("%d\n", value); break;
    }
    assert(value != 7);
    out[threadIdx.x] = value;
}

}
