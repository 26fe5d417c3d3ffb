// cuBLAS (with -DBLAS) or else cuFFT, of any toolkit. Each has a CUDA runtime linked into it statically.
#include <stdio.h>
#include <stdlib.h>

enum { kToDevice = 1, kToHost = 2, kComplexToComplex = 0x29, kForward = -1, kSide = 256, kCount = kSide * kSide };

int cudaMalloc(void *pointer, size_t size);
int cudaMemcpy(void *to, const void *from, size_t size, int kind);
int cublasCreate_v2(void **handle);
int cublasSaxpy_v2(void *handle, int count, const float *alpha, const float *x, int x_step, float *y, int y_step);
int cublasSgemm_v2(void *handle, int a_form, int b_form, int m, int n, int k, const float *alpha, const float *a,
                   int a_step, const float *b, int b_step, const float *beta, float *c, int c_step);
int cufftPlan1d(int *plan, int length, int type, int batch);
int cufftExecC2C(int plan, void *from, void *to, int direction);

#define CHECK(call) check(call, __LINE__)
static void check(int status, int line) {
    if (status != 0) printf("FAIL: line %d: status %d\n", line, status), exit(1);
}

int main(void) {
    static float values[kCount];
    float *input, *output;
    for (int i = 0; i < kCount; ++i) values[i] = i * 37 % 101 / 64.0f - 0.75f;
    CHECK(cudaMalloc(&input, sizeof values));
    CHECK(cudaMalloc(&output, sizeof values));
    CHECK(cudaMemcpy(input, values, sizeof values, kToDevice));
#ifdef BLAS
    void *blas;
    float one = 1, zero = 0;
    CHECK(cublasCreate_v2(&blas));
    CHECK(cublasSgemm_v2(blas, 0, 0, kSide, kSide, kSide, &one, input, kSide, input, kSide, &zero, output, kSide));
    CHECK(cublasSaxpy_v2(blas, kCount, &one, input, 1, output, 1));
#else
    int plan, long_plan;
    CHECK(cufftPlan1d(&plan, kSide, kComplexToComplex, kSide / 2));
    CHECK(cufftExecC2C(plan, input, output, kForward));
    // A long transform takes several kernels.
    CHECK(cufftPlan1d(&long_plan, kCount / 2, kComplexToComplex, 1));
    CHECK(cufftExecC2C(long_plan, output, output, kForward));
#endif
    CHECK(cudaMemcpy(values, output, sizeof values, kToHost));
    double sum = 0;
    for (int i = 0; i < kCount; ++i) sum += values[i] * (i % 7);
    printf("sum %.17g\n", sum);
}
