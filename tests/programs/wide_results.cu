// Instructions whose results take several registers, for the rewriter's tests. It is compiled, not run.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

using namespace nvcuda::wmma;

template <class In, class Out, int M, int N, int K, class Stored = In>
__device__ __forceinline__ void product(const void *in, void *out) {
    fragment<matrix_a, M, N, K, In, row_major> a;
    fragment<matrix_b, M, N, K, In, col_major> b;
    fragment<accumulator, M, N, K, Out> c;
    load_matrix_sync(a, (const Stored *)in, 32);
    load_matrix_sync(b, (const Stored *)in, 32);
    fill_fragment(c, Out(0));
    mma_sync(c, a, b, c);
    store_matrix_sync((Out *)out, c, 32, mem_row_major);
}

extern "C" __global__ void wide_results(double *d, long long *l, float4 *v, half *h, int n) {
    __shared__ __align__(128) half tile[1024];
    int i = threadIdx.x;
    tile[i] = h[i];
    __syncthreads();
    product<half, float, 16, 16, 16>(tile, v + 256);
    product<half, half, 16, 16, 16>(tile, h + 1024);
    product<__nv_bfloat16, float, 16, 16, 16>(h, v + 512);
    product<precision::tf32, float, 16, 16, 8, float>(v, v + 768);
    product<signed char, int, 16, 16, 16>(tile, l + 512);
    product<double, double, 8, 8, 4>(d, d + 512);
    float4 four = v[i];
    double x = d[i] * four.x + n + l[i] + rint(d[i + 1]) / four.y;
    l[i] = (long long)x + (unsigned long long)four.z + clock64() + l[i + 1] * n + (l[i + 2] >> n);
    v[i] = {float(x), float(l[n]), float(int(x)), __half2float(h[n] * h[i])};
    d[i] = atomicAdd(d + n, x) + atomicCAS((unsigned long long *)l, 1, 2) + atomicMax(l, 3ll);
    l[i + 64] = __match_any_sync(~0u, l[n]) + __reduce_add_sync(~0u, i) + __ballot_sync(~0u, x > 1) + __any_sync(~0u, i > n);
}
