// Workloads to time in managed memory, and as their twins with cudaMalloc and explicit copies.
//   managed_speed WORKLOAD managed|device STEPS SIZE
// It prints the milliseconds of a step, after one to warm up. Build it with -DLIBRARIES and -lcublas for the last two.
// Run "managed" only under the recorder on a GPU that others use.
#include "modes.h"
#include <chrono>
#include <vector>
#ifdef LIBRARIES
#include <cublas_v2.h>
#include <thrust/execution_policy.h>
#include <thrust/reduce.h>
#include <thrust/scan.h>
#endif

static bool is_managed() { return arguments[2][0] == 'm'; }
static size_t size() { return atol(arguments[4]); }

template <class T = float> T *allocate(size_t count) {
    T *values;
    CHECK(is_managed() ? cudaMallocManaged(&values, count * sizeof(T)) : cudaMalloc(&values, count * sizeof(T)));
    return values;
}

template <class T> T read_back(const T *from) {
    T value;
    CHECK(is_managed() ? cudaDeviceSynchronize() : cudaMemcpy(&value, from, sizeof value, cudaMemcpyDeviceToHost));
    return is_managed() ? *from : value;
}

template <class Step> void time_steps(Step step) {
    int steps = atoi(arguments[3]);
    step(0);
    CHECK(cudaDeviceSynchronize());
    auto began = std::chrono::steady_clock::now();
    for (int index = 1; index <= steps; ++index) step(index);
    CHECK(cudaDeviceSynchronize());
    printf("%.4f\n", std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - began).count() / steps);
}

__device__ size_t own_index() { return blockIdx.x * size_t(kCount) + threadIdx.x; }

__global__ void fill(float *values) { values[own_index()] = own_index() % 1000 / 1000.f; }

static float *filled(size_t count) {
    float *values = allocate(count);
    fill<<<count / kCount, kCount>>>(values);
    return values;
}

__global__ void smooth(const float *from, float *to, size_t count) {
    size_t i = own_index();
    to[i] = (from[(i + count - 1) % count] + from[i] + from[(i + 1) % count]) / 3;
}

// SIZE floats, twice. It waits after each launch.
static void stencil() {
    float *fields[] = {filled(size()), allocate(size())};
    time_steps([&](int step) {
        smooth<<<size() / kCount, kCount>>>(fields[step % 2], fields[1 - step % 2], size());
        CHECK(cudaDeviceSynchronize());
    });
}

// The second difference, with zeros beyond the ends.
__global__ void apply(const float *p, float *q, size_t count) {
    size_t i = own_index();
    q[i] = 2 * p[i] - (i > 0 ? p[i - 1] : 0) - (i + 1 < count ? p[i + 1] : 0);
}

__global__ void combine(float *to, float own, float other, const float *from) {
    to[own_index()] = own * to[own_index()] + other * from[own_index()];
}

// Each block sums its share of a[i] * b[i]; with no `b`, of a[i].
__global__ void sum_up(float *sums, const float *a, const float *b, size_t count) {
    __shared__ float parts[kCount];
    float sum = 0;
    for (size_t i = own_index(); i < count; i += gridDim.x * kCount) sum += b ? a[i] * b[i] : a[i];
    parts[threadIdx.x] = sum;
    for (int half = kCount / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) parts[threadIdx.x] += parts[threadIdx.x + half];
    }
    if (threadIdx.x == 0) sums[blockIdx.x] = parts[0];
}

// Conjugate gradients on SIZE unknowns. The host reads two scalars in each iteration.
static void solver() {
    constexpr int kParts = 2048;
    size_t count = size(), blocks = count / kCount;
    float *x = filled(count), *r = filled(count), *p = filled(count), *q = allocate(count);
    float *parts = allocate(kParts), *scalar = allocate(1);
    auto dot = [&](const float *a, const float *b) {
        sum_up<<<kParts, kCount>>>(parts, a, b, count);
        sum_up<<<1, kCount>>>(scalar, parts, nullptr, kParts);
        return read_back(scalar);
    };
    float residual = dot(r, r);
    time_steps([&](int) {
        apply<<<blocks, kCount>>>(p, q, count);
        float alpha = residual / dot(p, q), before = residual;
        combine<<<blocks, kCount>>>(x, 1, alpha, p), combine<<<blocks, kCount>>>(r, 1, -alpha, q);
        residual = dot(r, r);
        combine<<<blocks, kCount>>>(p, residual / before, 1, r);
    });
}

// Before each launch the host rewrites 40 MiB, somewhere in SIZE MiB, of which a kernel reads a little.
static void rewrite() {
    constexpr size_t kRewritten = 10 << 20;
    size_t count = size() << 18;
    float *values = allocate(count), *sum = allocate(1);
    std::vector<float> own(kRewritten);
    time_steps([&](int step) {
        float *part = values + step % (count / kRewritten) * kRewritten;
        std::fill_n(is_managed() ? part : own.data(), kRewritten, step + 1);
        if (!is_managed()) CHECK(cudaMemcpy(part, own.data(), 4 * kRewritten, cudaMemcpyHostToDevice));
        sum_up<<<1, kCount>>>(sum, part + kRewritten - kCount, nullptr, kCount);
        REQUIRE(read_back(sum) == (step + 1) * kCount);
    });
}

// Each step makes one more allocation, of SIZE floats, and uses it.
static void allocations() {
    time_steps([](int step) {
        float *values = allocate(size()), first = step;
        if (is_managed()) values[0] = first;
        else CHECK(cudaMemcpy(values, &first, sizeof first, cudaMemcpyHostToDevice));
        combine<<<1, 1>>>(values, 1, 1, values);
        CHECK(cudaDeviceSynchronize());
    });
}

#ifdef LIBRARIES
// Square matrices of SIZE rows.
static void cublas() {
    int side = size();
    float *a = filled(size() * side), *b = filled(size() * side), *c = allocate(size() * side), one = 1, zero = 0;
    cublasHandle_t blas;
    CHECK(cublasCreate(&blas));
    time_steps([&](int) {
        CHECK(cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, side, side, side, &one, a, side, b, side, &zero, c, side));
        REQUIRE(read_back(c + 1) > 0);
    });
}

// A scan and a sum of SIZE numbers.
static void thrust_calls() {
    auto *values = (unsigned *)filled(size()), *sums = allocate<unsigned>(size());
    time_steps([&](int) {
        thrust::inclusive_scan(thrust::device, values, values + size(), sums);
        REQUIRE(thrust::reduce(thrust::device, values, values + size()) == read_back(sums + size() - 1));
    });
}
#endif

int main(int, char **given) {
    return run_mode(given, {{"stencil", stencil}, {"solver", solver}, {"rewrite", rewrite}, {"allocations", allocations},
#ifdef LIBRARIES
                            {"cublas", cublas}, {"thrust", thrust_calls}
#endif
                           });
}
