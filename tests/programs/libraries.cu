// Thrust, cuBLAS and cuFFT in one program, with a printed result that depends on all three.
// Build with -lcublas -lcufft. The GEMM's kernel has no source and no PTX.
#include <cstdio>
#include <cstdlib>
#include <cublas_v2.h>
#include <cufft.h>
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/sort.h>
#include <thrust/tabulate.h>

#define CHECK(call) check((int)(call), __LINE__)
static void check(int status, int line) {
    if (status != 0) printf("unexpected error %d, line %d\n", status, line), exit(2);
}

constexpr int kSide = 256, kCount = kSide * kSide;

struct Scrambled {
    int seed;
    __device__ float operator()(int i) const { return (i * 37 + seed) % 101 / 64.0f - 0.75f; }
};

int main() {
    thrust::device_vector<float> a(kCount), b(kCount), c(kCount);
    thrust::tabulate(a.begin(), a.end(), Scrambled{1});
    thrust::tabulate(b.begin(), b.end(), Scrambled{2});

    cublasHandle_t blas;
    CHECK(cublasCreate(&blas));
    float one = 1, zero = 0;
    CHECK(cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, kSide, kSide, kSide, &one, a.data().get(), kSide,
                      b.data().get(), kSide, &zero, c.data().get(), kSide));
    printf("product sum %.9g\n", thrust::reduce(c.begin(), c.end()));

    cufftHandle plan;
    auto *signal = reinterpret_cast<cufftComplex *>(c.data().get());
    CHECK(cufftPlan1d(&plan, kSide, CUFFT_C2C, kSide / 2));
    CHECK(cufftExecC2C(plan, signal, signal, CUFFT_FORWARD));
    thrust::sort(c.begin(), c.end());
    printf("spectrum from %.9g to %.9g\n", float(c.front()), float(c.back()));

    CHECK(cufftDestroy(plan));
    CHECK(cublasDestroy(blas));
    return 0;
}
