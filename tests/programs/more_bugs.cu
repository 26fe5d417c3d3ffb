// Twenty planted bugs, one for each value of argv[1]. Each line that `explain` should name ends in the mode's name.
// The truths are model-labelled.
#include <cmath>
#include <cooperative_groups.h>
#include <cstdio>
#include <cstring>
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <iostream>
#include <string>
#include <vector>

namespace cg = cooperative_groups;
constexpr unsigned kAll = 0xffffffffu;

template <class T> T *upload(const std::vector<T> &values) {
    T *p;
    cudaMalloc(&p, values.size() * sizeof(T));
    cudaMemcpy(p, values.data(), values.size() * sizeof(T), cudaMemcpyDefault);
    return p;
}
template <class T> T *filled(int n, T value) { return upload(std::vector<T>(n, value)); }
template <class T> std::vector<T> download(const T *p, int n) {
    std::vector<T> values(n);
    cudaMemcpy(values.data(), p, n * sizeof(T), cudaMemcpyDefault);
    return values;
}
// Programs word their complaints in many ways.
template <class T> int expect(const T *p, int n, double want, int style) {
    std::vector<T> got = download(p, n);
    if (cudaGetLastError() == cudaErrorIllegalAddress) return 3;
    for (int i = 0; i < n; i++) {
        if (std::fabs(got[i] - want) <= 1e-4 * std::fabs(want)) continue;
        if (style == 0) printf("Mismatch at index %d: GPU %.3f, CPU %.3f\n", i, (double)got[i], want);
        if (style == 1) fprintf(stderr, "expected %g but got %g (i=%d)\n", want, (double)got[i], i);
        if (style == 2) std::cout << "out[" << i << "] = " << got[i] << " != " << want << "\nTest FAILED" << std::endl;
        if (style == 3) puts("Result = FAIL");
        return 1;
    }
    return puts("ok"), 0;
}

__global__ void halo(const float *in, float *out) {
    __shared__ float gain[4], tile[64];
    int t = threadIdx.x;
    tile[t] = in[t];
    if (t < 4) gain[t] = 7;
    __syncthreads();
    out[t] = (tile[t - 1] + tile[t]) / 2 * gain[t % 4];  // negative-index
}

__global__ void transpose(const int *in, int *out) {
    __shared__ int tile[8][8];
    __shared__ int bias[16];
    int x = threadIdx.x, y = threadIdx.y;
    if (y < 2) bias[8 * y + x] = 1;
    __syncthreads();
    tile[y + 1][x] = in[8 * y + x];  // row-past-tile
    __syncthreads();
    out[8 * y + x] = bias[x] + tile[y ? y : 1][x];
}

__global__ void dynamic_sum(const double *in, double *out, int n) {
    extern __shared__ double part[];
    int t = threadIdx.x;
    if (t < n) part[t] = in[t];
    __syncthreads();
    for (int gap = blockDim.x / 2; gap; gap /= 2) {
        if (t < gap) part[t] = fmin(part[t], part[t + gap]);  // unwritten-shared
        __syncthreads();
    }
    if (t == 0) *out = part[0];
}

__global__ void count_up(const int *key, int *out) {
    __shared__ int seen;
    atomicAdd(&seen, key[threadIdx.x]);  // uncleared-counter
    __syncthreads();
    if (threadIdx.x == 0) *out = seen + 1;
}

__global__ void window(const float *in, float *out, int taps, int pick) {
    float weights[16];
    for (int k = 0; k < taps; k++) weights[k] = in[k];
    float sum = 0;
    for (int k = 0; k < pick; k++) sum += weights[(k + threadIdx.x) % pick];  // unwritten-local
    out[threadIdx.x] = sum / pick;
}

__global__ void accumulate(const float *in, float *total) {
    atomicAdd(total, in[blockIdx.x * blockDim.x + threadIdx.x]);  // no-memset
}

__global__ void fill_rounded(int *p, int n) { p[blockIdx.x * blockDim.x + threadIdx.x] = n; }
__global__ void relay(const int *in, int *out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = 2 * in[i];  // rounded-grid
}

__global__ void difference(const long *in, long *out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = in[i + 1] + in[i];  // one-past-end
}

__global__ void reuse(const float *in, float *out) {
    out[threadIdx.x] = in[threadIdx.x] + 1;  // freed-pool
}
__global__ void scribble(float *p) { p[threadIdx.x] = 500; }

__global__ void butterfly(const int *in, int *out) {
    int value = in[threadIdx.x];
    for (int gap = 1; gap < 32; gap *= 2) value = min(value, __shfl_xor_sync(kAll, value, gap));  // short-warp
    out[threadIdx.x] = value;
}

__global__ void broadcast(const float *in, float *out) {
    if (threadIdx.x % 32 < 16) {
        float own = in[threadIdx.x];
        out[threadIdx.x / 32 * 16 + threadIdx.x % 16] = __shfl_sync(0xffffu, own, 31);  // lane-outside-mask
    }
}

__global__ void uneven(const int *in, int *out) {
    __shared__ int total;
    cg::thread_block block = cg::this_thread_block();
    if (threadIdx.x == 0) total = 0;
    block.sync();
    for (int round = 0; round < (threadIdx.x < 32 ? 1 : 3); round++) {
        atomicAdd(&total, in[threadIdx.x]);
        block.sync();  // uneven-loop
    }
    block.sync();
    out[threadIdx.x] = total;
}

__global__ void add_one(int *p) { atomicAdd(&p[threadIdx.x % 64], threadIdx.x < 64); }

__global__ void normalise(const float *logit, float *out) {
    float sum = 0;
    for (int k = 0; k < 4; k++) sum += expf(logit[4 * threadIdx.x + k]);  // float-overflow
    out[threadIdx.x] = expf(logit[4 * threadIdx.x]) / sum;
}

__global__ void unpack(const char *packet, const int *offset, double *out) {
    out[threadIdx.x] = *reinterpret_cast<const double *>(packet + offset[threadIdx.x]);
}
__global__ void lay_out(int *offset) {
    offset[threadIdx.x] = 8 * threadIdx.x + (threadIdx.x == 9 ? 2 : 0);  // misaligned-offset
}

struct Table {
    const float *values;
    int n;
};
__global__ void look_up(Table table, float *out) {
    out[threadIdx.x] = table.values[threadIdx.x % table.n];  // host-vector
}

__device__ __noinline__ int odd(int n, int *log);
__device__ __noinline__ int even(int n, int *log) { return n == 0 ? 1 : *log = odd(n - 1, log) + 1; }  // endless-recursion
__device__ __noinline__ int odd(int n, int *log) { return n == -1 ? 0 : *log = even(n - 1, log) + 1; }  // endless-recursion
__global__ void parity(int n, int *out) { *out = even(n, out); }

__global__ void slow_read(const int *in, int *out) {
    for (long long start = clock64(); clock64() - start < 20000000;) {}
    out[threadIdx.x] = in[threadIdx.x];
}
__global__ void set(int *p, int value) { p[threadIdx.x] = value; }

__global__ void scale_by(const float *in, const float *factor, float *out) {
    out[threadIdx.x] = in[threadIdx.x] * factor[threadIdx.x];
}

__global__ void copy_rows(const float *in, size_t pitch, float *out) {
    out[threadIdx.y * 16 + threadIdx.x] = ((const float *)((const char *)in + threadIdx.y * pitch))[threadIdx.x];  // narrow-2d-copy
}

int main(int, char **argv) {
    std::string mode = argv[1];
    if (mode == "negative-index") {
        float *out = filled(64, 0.f);
        halo<<<1, 64>>>(filled(64, 2.f), out);
        return expect(out, 64, 14, 0);
    }
    if (mode == "row-past-tile") {
        int *out = filled(64, 0);
        transpose<<<1, dim3(8, 8)>>>(filled(64, 300), out);
        return expect(out, 64, 301, 1);
    }
    if (mode == "unwritten-shared") {
        double *out = filled(1, 0.);
        dynamic_sum<<<1, 64, 64 * sizeof(double)>>>(filled(50, 3.25), out, 50);
        return expect(out, 1, 3.25, 2);
    }
    if (mode == "uncleared-counter") {
        int *out = filled(1, 0);
        count_up<<<1, 64>>>(filled(64, 3), out);
        return expect(out, 1, 192, 3);
    }
    if (mode == "unwritten-local") {
        float *out = filled(32, 0.f);
        window<<<1, 32>>>(filled(16, 1.5f), out, 9, 12);
        return expect(out, 32, 1.5, 0);
    }
    if (mode == "no-memset") {
        float *total, *old = filled(1, 1000.f), *in = filled(256, 0.5f);
        cudaFree(old);
        cudaMalloc(&total, 4);
        accumulate<<<4, 64>>>(in, total);
        return expect(total, 1, 127, 1);
    }
    if (mode == "rounded-grid") {
        int n = 1000, *mid, *out = filled(n, 0);
        cudaMalloc(&mid, n * 4);
        fill_rounded<<<n / 128, 128>>>(mid, n);
        relay<<<(n + 127) / 128, 128>>>(mid, out, n);
        return expect(out, n, 2000, 3);
    }
    if (mode == "one-past-end") {
        long *out = filled(300, 0L);
        difference<<<3, 128>>>(filled(300, 4000L), out, 300);
        return expect(out, 300, 8000, 2);
    }
    if (mode == "freed-pool") {
        float *keep, *p, *out = filled(32, 0.f);
        cudaMallocAsync(&keep, 128, 0), cudaMallocAsync(&p, 128, 0);
        scribble<<<1, 32>>>(p);
        cudaFreeAsync(p, 0);
        reuse<<<1, 32>>>(p, out);
        return expect(out, 32, 1, 0);
    }
    if (mode == "short-warp") {
        int *out = filled(40, 0);
        butterfly<<<1, 40>>>(filled(40, 12), out);
        return expect(out, 40, 12, 1);
    }
    if (mode == "lane-outside-mask") {
        float *out = filled(32, 0.f);
        broadcast<<<1, 64>>>(filled(64, 6.f), out);
        return expect(out, 32, 6, 2);
    }
    if (mode == "uneven-loop") {
        int *out = filled(96, 0);
        uneven<<<1, 96>>>(filled(96, 1), out);
        return expect(out, 96, 225, 0);
    }
    if (mode == "wide-block") {
        int *cells = filled(64, 0);
        for (int threads = 256; threads <= 2048; threads *= 2) add_one<<<1, threads>>>(cells);  // wide-block
        return expect(cells, 64, 4, 3);
    }
    if (mode == "float-overflow") {
        std::vector<float> logits(128, 1.f);
        logits[4 * 19 + 2] = 95;
        float *out = filled(32, 0.f);
        normalise<<<1, 32>>>(upload(logits), out);
        return expect(out, 32, 0.25, 1);
    }
    if (mode == "misaligned-offset") {
        int *offset = filled(32, 0);
        double *out = filled(32, 0.);
        lay_out<<<1, 32>>>(offset);
        unpack<<<1, 32>>>(filled(512, '\0'), offset, out);
        return cudaDeviceSynchronize() != cudaSuccess;
    }
    if (mode == "host-vector") {
        std::vector<float> values(100, 1.f);
        look_up<<<1, 32>>>({values.data(), 100}, filled(32, 0.f));
        return cudaDeviceSynchronize() != cudaSuccess;
    }
    if (mode == "endless-recursion") {
        parity<<<1, 1>>>(7, filled(1, 0));
        return cudaDeviceSynchronize() != cudaSuccess;
    }
    if (mode == "early-free") {
        cudaStream_t first, second;
        cudaStreamCreate(&first), cudaStreamCreate(&second);
        int *p, *q, *out = filled(32, 0);
        cudaMallocAsync(&p, 128, first);
        set<<<1, 32, 0, first>>>(p, 777);
        cudaStreamSynchronize(first);
        slow_read<<<1, 32, 0, first>>>(p, out);
        cudaFreeAsync(p, second);  // early-free
        cudaMallocAsync(&q, 128, second);
        set<<<1, 32, 0, second>>>(q, 1234);
        cudaDeviceSynchronize();
        return expect(out, 32, 777, 2);
    }
    if (mode == "stray-memset") {
        float *factor = filled(64, 2.f), *in = filled(64, 3.f), *out = filled(64, 0.f);
        cudaMemset(factor + 40, 0, 8);  // stray-memset
        scribble<<<1, 64>>>(in);
        scale_by<<<1, 64>>>(in, factor, out);
        return expect(out, 64, 1000, 3);
    }
    if (mode == "narrow-2d-copy") {
        float *rows, *out = filled(64, 0.f);
        size_t pitch;
        std::vector<float> host(64, 9.f);
        cudaMallocPitch(&rows, &pitch, 64, 4);
        cudaMemcpy2D(rows, pitch, host.data(), 64, 16, 4, cudaMemcpyDefault);
        copy_rows<<<1, dim3(16, 4)>>>(rows, pitch, out);
        return expect(out, 64, 9, 0);
    }
    return 2;
}
