// An infinity passes through a product on tensor cores, whose loads no history shows. With an
// argument, the bad element is only large. The truths are model-labelled.
#include <cstdio>
#include <cuda_fp16.h>
#include <mma.h>

using namespace nvcuda;
constexpr int kSide = 16, kCount = kSide * kSide, kBad = 3 * kSide + 7;

__global__ void narrow(half *to, const float *from) {
    to[threadIdx.x] = __float2half(from[threadIdx.x]);  // CAUSE
}

__global__ void multiply(float *product, const half *left, const half *right) {
    wmma::fragment<wmma::matrix_a, kSide, kSide, kSide, half, wmma::row_major> a;
    wmma::fragment<wmma::matrix_b, kSide, kSide, kSide, half, wmma::col_major> b;
    wmma::fragment<wmma::accumulator, kSide, kSide, kSide, float> sum;
    wmma::fill_fragment(sum, 0);
    wmma::load_matrix_sync(a, left, kSide);
    wmma::load_matrix_sync(b, right, kSide);
    wmma::mma_sync(sum, a, b, sum);
    wmma::store_matrix_sync(product, sum, kSide, wmma::mem_row_major);
}

int main(int count, char **) {
    float host[kCount], *wide, *product;
    half *left, *right;
    cudaMalloc(&right, kCount * sizeof(half)), cudaMalloc(&left, kCount * sizeof(half));
    cudaMalloc(&wide, sizeof host), cudaMalloc(&product, sizeof host);
    for (half *matrix : {right, left}) {
        for (float &it : host) it = 1;
        if (matrix == left) host[kBad] = count > 1 ? 5000 : 70000;
        cudaMemcpy(wide, host, sizeof host, cudaMemcpyDefault);
        narrow<<<1, kCount>>>(matrix, wide);
    }
    multiply<<<1, 32>>>(product, left, right);
    cudaMemcpy(host, product, sizeof host, cudaMemcpyDefault);
    printf("element 50 is %g, not 16\n", host[50]);
    return 1;
}
