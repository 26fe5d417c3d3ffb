// What library kernels are made of, one kernel each, with results that are easy to foretell. It needs sm_90a.
#include <cooperative_groups.h>
#include <cstdio>
#include <cuda.h>
#include <cuda_fp16.h>

#define KERNEL extern "C" __global__ void
namespace cg = cooperative_groups;

__device__ __forceinline__ unsigned shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// Two halves that are 1.
constexpr unsigned kOnes = 0x3c003c00;

KERNEL warp_product(float *out, const unsigned *in) {
    float d[4] = {1, 2, 3, 4};
    unsigned ones = kOnes + in[0];
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%4,%4,%4}, {%4,%4}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(ones));
    for (int i = 0; i < 4; ++i) out[threadIdx.x * 4 + i] = d[i];
}

__device__ __forceinline__ void multiply(float (&d)[4], uint4 a, unsigned long long b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, {%4,%5,%6,%7}, %8, 1, 1, 1, 0;"
                 "wgmma.commit_group.sync.aligned;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

template <int kPending> __device__ __forceinline__ void wait_for(float (&d)[4]) {
    asm volatile("wgmma.wait_group.sync.aligned %4;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "n"(kPending) : "memory");
}

// The first operand is in registers, and the first product is used while the second is under way.
KERNEL group_product(float *out, const unsigned *in) {
    __shared__ __align__(128) unsigned b[128];
    b[threadIdx.x] = kOnes;
    uint4 a = {kOnes + in[0], kOnes + in[1] - 1, kOnes + in[2] - 2, kOnes + in[3] - 3};
    float first[4] = {1, 2, 3, 4}, second[4] = {5, 6, 7, 8};
    wait_for<0>(first), wait_for<0>(second);
    asm volatile("fence.proxy.async;");
    __syncthreads();
    unsigned long long descriptor = shared_address(b) >> 4 | 8ull << 16 | 8ull << 32;
    asm volatile("wgmma.fence.sync.aligned;");
    multiply(first, a, descriptor);
    multiply(second, a, descriptor);
    wait_for<1>(first);
    for (int i = 0; i < 4; ++i) out[threadIdx.x * 8 + i] = first[i];
    wait_for<0>(second);
    for (int i = 0; i < 4; ++i) out[threadIdx.x * 8 + 4 + i] = second[i];
}

KERNEL async_copy(unsigned *out, const unsigned *in) {
    __shared__ __align__(16) unsigned tile[128];
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16; cp.async.wait_all;" ::"r"(shared_address(tile + threadIdx.x * 4)),
                 "l"(in + threadIdx.x * 4) : "memory");
    __syncthreads();
    out[threadIdx.x] = tile[127 - threadIdx.x];
}

__device__ __forceinline__ void expect(unsigned barrier, unsigned bytes) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async; mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ __forceinline__ void await(unsigned barrier) {
    __syncthreads();
    for (unsigned done = 0, tries = 0; !done && tries < 1000; ++tries)
        asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p;}"
                     : "=r"(done) : "r"(barrier) : "memory");
}

KERNEL bulk_copy(unsigned *out, const unsigned *in) {
    __shared__ __align__(128) unsigned tile[128], untouched[32];
    __shared__ unsigned long long barrier;
    untouched[threadIdx.x] = 77;
    if (threadIdx.x == 0) {
        expect(shared_address(&barrier), sizeof tile);
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 512, [%2];"
                     ::"r"(shared_address(tile)), "l"(in), "r"(shared_address(&barrier)) : "memory");
    }
    await(shared_address(&barrier));
    out[threadIdx.x] = tile[127 - threadIdx.x] + untouched[31 - threadIdx.x];
    if (threadIdx.x == 0)
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256; cp.async.bulk.commit_group;"
                     "cp.async.bulk.wait_group 0;" ::"l"(out + 128), "r"(shared_address(tile)) : "memory");
}

KERNEL tensor_copy(unsigned *out, const __grid_constant__ CUtensorMap map) {
    __shared__ __align__(128) unsigned tile[128];
    __shared__ unsigned long long barrier;
    if (threadIdx.x == 0) {
        expect(shared_address(&barrier), sizeof tile);
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, 4}], [%2];"
                     ::"r"(shared_address(tile)), "l"(&map), "r"(shared_address(&barrier)) : "memory");
    }
    await(shared_address(&barrier));
    out[threadIdx.x] = tile[threadIdx.x];
}

KERNEL __cluster_dims__(2, 1, 1) neighbours(unsigned *out) {
    __shared__ unsigned tile[32];
    auto cluster = cg::this_cluster();
    cluster.sync();
    *cluster.map_shared_rank(tile + threadIdx.x, cluster.block_rank() ^ 1) = 1000 * blockIdx.x + threadIdx.x;
    cluster.sync();
    out[blockIdx.x * 32 + threadIdx.x] = tile[threadIdx.x];
}

template <int kCount> __device__ __forceinline__ unsigned crowd(const volatile unsigned *in) {
    unsigned held[kCount], sum = 0, mixed = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum += held[i] = in[i];
#pragma unroll
    for (int i = 0; i < kCount; ++i) mixed += held[i] ^ sum;
    return mixed;
}

KERNEL __launch_bounds__(384, 1) specialised(unsigned *out, const unsigned *in) {
    if (threadIdx.x < 128) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        out[threadIdx.x] = in[5];
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        out[threadIdx.x] = crowd<200>(in);
    }
}

KERNEL all_registers(unsigned *out, const unsigned *in) { out[threadIdx.x] = crowd<300>(in); }

KERNEL whole_grid(unsigned *out) {
    out[blockIdx.x] = blockIdx.x;
    cg::this_grid().sync();
    out[1024 + blockIdx.x] = out[gridDim.x - 1 - blockIdx.x];
}

int main() {
    unsigned values[2048], *in, *out;
    for (int i = 0; i < 2048; ++i) values[i] = i;
    cudaMalloc(&in, sizeof values), cudaMalloc(&out, sizeof values);
    cudaMemcpy(in, values, sizeof values, cudaMemcpyHostToDevice);
    CUtensorMap map;
    cuuint64_t size[] = {32, 64}, stride[] = {128};
    cuuint32_t box[] = {32, 4}, steps[] = {1, 1};
    cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2, in, size, stride, box, steps, {}, {}, {}, {});

    warp_product<<<1, 32>>>((float *)out, in);
    group_product<<<1, 128>>>((float *)out, in);
    async_copy<<<1, 32>>>(out, in);
    bulk_copy<<<1, 32>>>(out, in);
    tensor_copy<<<1, 32>>>(out, map);
    neighbours<<<4, 32>>>(out);
    specialised<<<1, 384>>>(out, in);
    all_registers<<<1, 32>>>(out, in);
    void *arguments[] = {&out};
    cudaLaunchCooperativeKernel((void *)whole_grid, 200, 64, arguments);
    puts(cudaGetErrorName(cudaMemcpy(values, out, sizeof values, cudaMemcpyDeviceToHost)));
}
