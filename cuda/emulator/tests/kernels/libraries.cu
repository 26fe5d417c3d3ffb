// Each kernel takes one buffer of ints, and runs in blocks of 128 threads.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>
#include <thrust/execution_policy.h>
#include <thrust/sort.h>

namespace cg = cooperative_groups;
#define KERNEL(name) extern "C" __global__ void name(int *out)
#define RANK (blockIdx.x * blockDim.x + threadIdx.x)

KERNEL(cub_sort) {
    using Sort = cub::BlockRadixSort<int, 128, 1>;
    __shared__ Sort::TempStorage storage;
    int keys[1] = {int(threadIdx.x * 37 % 128) - 64};
    Sort(storage).Sort(keys);
    out[RANK] = keys[0];
}

KERNEL(cub_scan) {
    using Scan = cub::BlockScan<int, 128>;
    using Reduce = cub::BlockReduce<double, 128>;
    __shared__ Scan::TempStorage scan;
    __shared__ Reduce::TempStorage reduce;
    Scan(scan).InclusiveSum(threadIdx.x, out[RANK]);
    double total = Reduce(reduce).Sum(0.5);
    if (threadIdx.x == 0) out[RANK] = total;
}

KERNEL(thrust_sort) {
    int own[9];
    for (int i = 0; i < 9; ++i) own[i] = RANK + (i * 4 + RANK) % 9;
    thrust::sort(thrust::seq, own, own + 9);
    out[RANK] = own[7];
}

KERNEL(tiles) {
    auto block = cg::this_thread_block();
    int sum = cg::reduce(cg::tiled_partition<8>(block), 1, cg::plus<int>());
    sum += 100 * cg::reduce(cg::tiled_partition<64>(block), 1, cg::plus<int>());
    if (threadIdx.x % 4 == 1) sum += 10000 * cg::inclusive_scan(cg::coalesced_threads(), 1);
    out[RANK] = sum;
}

KERNEL(grid_sync) {
    auto grid = cg::this_grid();
    out[RANK] = RANK;
    grid.sync();
    int opposite = out[grid.size() - 1 - RANK];
    grid.sync();
    out[RANK] = opposite;
}

KERNEL(async_copies) {
    __shared__ __align__(16) int first[128], second[128];
#pragma nv_diag_suppress static_var_with_dynamic_init
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    auto block = cg::this_thread_block();
    if (threadIdx.x == 0) init(&barrier, 128);
    out[RANK] = RANK;
    block.sync();
    cg::memcpy_async(block, first, out + blockIdx.x * 128, sizeof(first));
    cuda::memcpy_async(second + threadIdx.x, out + RANK, cuda::aligned_size_t<4>(4), barrier);
    cg::wait(block);
    barrier.arrive_and_wait();
    cuda::atomic_ref<int, cuda::thread_scope_device>(out[RANK]).fetch_add(first[127 - threadIdx.x] + second[0]);
}

KERNEL(tensor_cores) {
    using namespace nvcuda::wmma;
    __shared__ __align__(32) half a[256], b[256];
    __shared__ __align__(32) float c[256];
    for (int i = threadIdx.x; i < 256; i += 128)
        a[i] = i % 7, b[i] = __bfloat162float(__int2bfloat16_rn(i % 5));
    __syncthreads();
    if (threadIdx.x < 32) {
        fragment<matrix_a, 16, 16, 16, half, row_major> left;
        fragment<matrix_b, 16, 16, 16, half, row_major> right;
        fragment<accumulator, 16, 16, 16, float> sum;
        fill_fragment(sum, 1);
        load_matrix_sync(left, a, 16);
        load_matrix_sync(right, b, 16);
        mma_sync(sum, left, right, sum);
        store_matrix_sync(c, sum, 16, mem_row_major);
    }
    __syncthreads();
    out[RANK] = c[RANK];
}
