// Managed memory that the host writes between launches, also through read(). It checks its own results, and
// prints "ok". Built with -DLIBRARIES and -lcublas, the memory also feeds Thrust and cuBLAS. With -DPINNED it is
// pinned memory instead, for machines where the program may run only under the recorder.
#include <cstdio>
#include <cstdlib>
#include <unistd.h>
#ifdef LIBRARIES
#include <cublas_v2.h>
#include <thrust/execution_policy.h>
#include <thrust/reduce.h>
#endif

#ifdef PINNED
#define cudaMallocManaged cudaMallocHost
#define cudaFree cudaFreeHost
#define cudaMemPrefetchAsync(...) cudaSuccess
#endif

#define REQUIRE(holds) require((holds), __LINE__)
#define CHECK(call) REQUIRE((call) == 0)
static void require(bool holds, int line) {
    if (!holds) printf("FAIL: line %d\n", line), exit(1);
}

constexpr int kSide = 256, kCount = kSide * kSide;
constexpr size_t kBytes = kCount * sizeof(float);

struct Job {
    float *values, step;
};

__global__ void advance(const Job *job) { job->values[blockIdx.x * kSide + threadIdx.x] += job->step; }

int main() {
    Job *job;
    CHECK(cudaMallocManaged(&job, sizeof(Job)));
    CHECK(cudaMallocManaged(&job->values, kBytes));
    float *values = job->values, *late, copied;
    for (int i = 0; i < kCount; ++i) values[i] = i % 3;
    job->step = 1;
#if CUDART_VERSION >= 13000
    CHECK(cudaMemPrefetchAsync(values, kBytes, {cudaMemLocationTypeDevice, 0}, 0));
#else
    CHECK(cudaMemPrefetchAsync(values, kBytes, 0));
#endif
    advance<<<kSide, kSide>>>(job);
    advance<<<kSide, kSide>>>(job);
    CHECK(cudaMallocManaged(&late, kBytes));
    late[5] = 7;
    CHECK(cudaDeviceSynchronize());
    REQUIRE(values[4] == 3);

    int ends[2];
    float sent = 10;
    CHECK(pipe(ends));
    REQUIRE(write(ends[1], &sent, sizeof(sent)) > 0 && read(ends[0], &job->step, sizeof(sent)) > 0);
    advance<<<kSide, kSide>>>(job);
    CHECK(cudaMemcpy(&copied, values + 4, sizeof(copied), cudaMemcpyDeviceToHost));
    REQUIRE(copied == 13);
    values[0] = 2;
    CHECK(cudaMemcpy(values + 1, late + 5, sizeof(float), cudaMemcpyDeviceToDevice));
    CHECK(cudaMemset(values + 2, 0, sizeof(float)));
    advance<<<kSide, kSide>>>(job);
    CHECK(cudaDeviceSynchronize());
    REQUIRE(values[0] == 12 && values[1] == 17 && values[2] == 10 && values[3] == 22);

#ifdef LIBRARIES
    for (int i = 0; i < kCount; ++i) values[i] = 1;
    REQUIRE(thrust::reduce(thrust::device, values, values + kCount) == kCount);
    cublasHandle_t blas;
    float one = 1, zero = 0;
    CHECK(cublasCreate(&blas));
    CHECK(cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, kSide, kSide, kSide, &one, values, kSide, values, kSide, &zero,
                      late, kSide));
    CHECK(cudaDeviceSynchronize());
    REQUIRE(late[77] == kSide);
#endif
    CHECK(cudaFree(late));
    CHECK(cudaFree(values));
    CHECK(cudaFree(job));
    puts("ok");
    return 0;
}
