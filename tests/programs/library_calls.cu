// One operation of one library. Link it with -lcublasLt -lcufft -lcusparse -lcusolver -lcurand, or build it with
// -DCUDNN and link it with cuDNN.
#include "modes.h"

constexpr int kSide = 16;

__global__ void scramble(float *values, int seed) {
    values[threadIdx.x] = (threadIdx.x * 37 + seed) % 101 / 64.0f + (threadIdx.x % (kSide + 1) ? 0 : kSide);
}

static float *matrix(int seed) {
    float *values = zeroed<float>();
    scramble<<<1, kCount>>>(values, seed);
    return values;
}

static const float kOne = 1, kZero = 0;

#ifdef CUDNN
#include <cudnn.h>

static void softmax() {
    cudnnHandle_t handle;
    cudnnTensorDescriptor_t shape;
    float *x = matrix(1), *y = zeroed<float>();
    CHECK(cudnnCreate(&handle));
    CHECK(cudnnCreateTensorDescriptor(&shape));
    CHECK(cudnnSetTensor4dDescriptor(shape, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, kSide, kSide, 1, 1));
    CHECK(cudnnSoftmaxForward(handle, CUDNN_SOFTMAX_ACCURATE, CUDNN_SOFTMAX_MODE_INSTANCE, &kOne, shape, x, &kZero,
                              shape, y));
    print_digest("softmax", y);
}

int main(int, char **given) { return run_mode(given, {{"cudnn", softmax}}); }
#else
#include <cublasLt.h>
#include <cufft.h>
#include <curand.h>
#include <cusolverDn.h>
#include <cusparse.h>

static void multiply() {
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t shape;
    float *a = matrix(1), *b = matrix(2), *c = zeroed<float>();
    CHECK(cublasLtCreate(&handle));
    CHECK(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F_FAST_TF32, CUDA_R_32F));
    CHECK(cublasLtMatrixLayoutCreate(&shape, CUDA_R_32F, kSide, kSide, kSide));
    CHECK(cublasLtMatmul(handle, operation, &kOne, a, shape, b, shape, &kZero, c, shape, c, shape, nullptr, nullptr,
                         0, 0));
    print_digest("product", c);
}

static void transform() {
    cufftHandle plan;
    auto *signal = (cufftComplex *)matrix(1);
    CHECK(cufftPlan1d(&plan, kCount / 2, CUFFT_C2C, 1));
    CHECK(cufftExecC2C(plan, signal, signal, CUFFT_FORWARD));
    print_digest("spectrum", signal);
}

static void draw() {
    curandGenerator_t generator;
    float *values = zeroed<float>();
    CHECK(curandCreateGenerator(&generator, CURAND_RNG_PSEUDO_PHILOX4_32_10));
    CHECK(curandGenerateNormal(generator, values, kCount, 0, 1));
    print_digest("drawn", values);
}

static void factorise() {
    cusolverDnHandle_t handle;
    float *a = matrix(1);
    int size;
    CHECK(cusolverDnCreate(&handle));
    CHECK(cusolverDnSgetrf_bufferSize(handle, kSide, kSide, a, kSide, &size));
    CHECK(cusolverDnSgetrf(handle, kSide, kSide, a, kSide, zeroed<float>(size + 1), zeroed<int>(), zeroed<int>()));
    print_digest("factors", a);
}

__global__ void scatter(int *starts, int *columns) {
    int i = threadIdx.x;
    columns[i] = i % 4 * 50 + i / 4 % 50;
    if (i <= kCount / 4) starts[i] = 4 * i;
}

static void multiply_sparse() {
    cusparseHandle_t handle;
    cusparseSpMatDescr_t a;
    cusparseDnVecDescr_t x, y;
    int *starts = zeroed<int>(), *columns = zeroed<int>();
    float *result = zeroed<float>();
    size_t size;
    scatter<<<1, kCount>>>(starts, columns);
    CHECK(cusparseCreate(&handle));
    CHECK(cusparseCreateCsr(&a, kCount / 4, kCount, kCount, starts, columns, matrix(1), CUSPARSE_INDEX_32I,
                            CUSPARSE_INDEX_32I, CUSPARSE_INDEX_BASE_ZERO, CUDA_R_32F));
    CHECK(cusparseCreateDnVec(&x, kCount, matrix(2), CUDA_R_32F));
    CHECK(cusparseCreateDnVec(&y, kCount / 4, result, CUDA_R_32F));
    auto as_is = CUSPARSE_OPERATION_NON_TRANSPOSE;
    auto repeatable = CUSPARSE_SPMV_CSR_ALG2;
    CHECK(cusparseSpMV_bufferSize(handle, as_is, &kOne, a, x, &kZero, y, CUDA_R_32F, repeatable, &size));
    CHECK(cusparseSpMV(handle, as_is, &kOne, a, x, &kZero, y, CUDA_R_32F, repeatable, zeroed<char>(size + 1)));
    print_digest("product", result);
}

int main(int, char **given) {
    return run_mode(given, {{"cublaslt", multiply}, {"cufft", transform}, {"curand", draw}, {"cusolver", factorise},
                            {"cusparse", multiply_sparse}});
}
#endif
