// No bug: it checks what ordinary programs ask of the runtime, prints what a kernel prints, and then "ok".
// Build with -arch=sm_80 or later. It holds for CUDA 12 and 13.
#include <atomic>
#include <cooperative_groups.h>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

#define EXPECT(condition) if (!(condition)) printf("FAIL: line %d: %s\n", __LINE__, #condition), exit(1)
#define OK(call) EXPECT((call) == cudaSuccess)

__device__ int counter = 5;
__constant__ int factors[4];

__global__ void scale(int *values) { atomicAdd(&counter, 1), values[threadIdx.x] *= factors[threadIdx.x % 4]; }
__global__ void store(int *to, int value) { *to = value; }
__global__ void greet(int n) { printf("kernel says %d\n", n); }
__global__ void keep(int **slot, int value) { *(*slot = new int) = value; }
__global__ void fetch(int *to, int **slot) { *to = **slot, delete *slot; }

__global__ void reverse(int *values) {
    extern __shared__ int staged[];
    staged[20000 + threadIdx.x] = values[threadIdx.x];
    __syncthreads();
    values[threadIdx.x] = staged[20000 + blockDim.x - 1 - threadIdx.x];
}

__global__ void count_blocks(int *values) {
    atomicAdd(values, 1);
    cooperative_groups::this_grid().sync();
    values[1 + blockIdx.x] = *(volatile int *)values;
}

static int read(const int *from) {
    int value;
    OK(cudaMemcpy(&value, from, sizeof(value), cudaMemcpyDefault));
    return value;
}

static void device() {
    cudaDeviceProp p;
    int version, value;
    OK(cudaGetDeviceProperties(&p, 0));
    OK(cudaRuntimeGetVersion(&version));
    EXPECT(version / 1000 == CUDART_VERSION / 1000 && p.name[0] && p.totalGlobalMem > 1 << 30);
    const struct { size_t field; cudaDeviceAttr attribute; } pairs[] = {
        {(size_t)p.warpSize, cudaDevAttrWarpSize}, {(size_t)p.major, cudaDevAttrComputeCapabilityMajor},
        {(size_t)p.multiProcessorCount, cudaDevAttrMultiProcessorCount}, {(size_t)p.l2CacheSize, cudaDevAttrL2CacheSize},
        {p.sharedMemPerMultiprocessor, cudaDevAttrMaxSharedMemoryPerMultiprocessor},
        {p.sharedMemPerBlockOptin, cudaDevAttrMaxSharedMemoryPerBlockOptin},
        {p.reservedSharedMemPerBlock, cudaDevAttrReservedSharedMemoryPerBlock},
    };
    for (auto pair : pairs) EXPECT(!cudaDeviceGetAttribute(&value, pair.attribute, 0) && value && value == pair.field);
    EXPECT(cudaSetDevice(99) == cudaErrorInvalidDevice && cudaGetLastError() && !cudaGetLastError());
    EXPECT(!strcmp(cudaGetErrorName(cudaErrorIllegalAddress), "cudaErrorIllegalAddress"));
}

static void memory() {
    char *first, *second, *again, *rows, text[8] = {};
    size_t pitch;
    OK(cudaMalloc(&first, 100));
    OK(cudaMalloc(&second, 100));
    OK(cudaMemset(first, 'x', 100));
    OK(cudaFree(first));
    OK(cudaMalloc(&again, 7));
    OK(cudaMemcpy(text, again, 7, cudaMemcpyDeviceToHost));
    EXPECT(second == first + 512 && again == first && !strcmp(text, "xxxxxxx"));
    EXPECT(cudaMemcpy(text, second + 99, 2, cudaMemcpyDeviceToHost) == cudaErrorInvalidValue);
    EXPECT(cudaFree(second + 1) == cudaErrorInvalidValue);
    EXPECT(cudaMalloc(&rows, 1ull << 50) == cudaErrorMemoryAllocation && cudaGetLastError());

    OK(cudaMallocPitch(&rows, &pitch, 3, 2));
    OK(cudaMemcpy2D(rows, pitch, "abcdef", 3, 3, 2, cudaMemcpyHostToDevice));
    OK(cudaMemset2D(rows + 1, pitch, '-', 1, 2));
    OK(cudaMemcpy2D(text, 3, rows, pitch, 3, 2, cudaMemcpyDeviceToHost));
    cudaPointerAttributes attributes;
    OK(cudaPointerGetAttributes(&attributes, rows));
    EXPECT(!strcmp(text, "a-cd-fx") && attributes.type == cudaMemoryTypeDevice);
}

static void kernels(int *values) {
    int host[4] = {1, 2, 3, 4}, count, blocks, threads;
    OK(cudaMemcpy(values, host, sizeof(host), cudaMemcpyHostToDevice));
    OK(cudaMemcpyToSymbol(factors, host, sizeof(host)));
    scale<<<1, 4>>>(values);
    OK(cudaMemcpyFromSymbol(&count, counter, sizeof(count)));
    EXPECT(count == 9 && read(values + 3) == 16);

    reverse<<<1, 4, 90000>>>(values);
    EXPECT(cudaGetLastError() == cudaErrorInvalidValue);
    store<<<1, 1025>>>(values, 0);
    EXPECT(cudaGetLastError() != cudaSuccess);
    OK(cudaFuncSetAttribute(reverse, cudaFuncAttributeMaxDynamicSharedMemorySize, 90000));
    reverse<<<1, 4, 90000>>>(values);
    OK(cudaOccupancyMaxPotentialBlockSize(&blocks, &threads, scale));
    EXPECT(read(values) == 16 && blocks > 0 && threads == 1024);

    void *arguments[] = {&values};
    OK(cudaMemset(values, 0, sizeof(int)));
    OK(cudaLaunchCooperativeKernel((void *)count_blocks, 3, 32, arguments));
    EXPECT(read(values + 1) == 96);
    keep<<<1, 1>>>((int **)(values + 2), 41);
    OK(cudaDeviceSynchronize());
    fetch<<<1, 1>>>(values, (int **)(values + 2));
    EXPECT(read(values) == 41);
}

static std::atomic<bool> gate_is_open;
static void wait_at_gate(void *) { while (!gate_is_open) std::this_thread::yield(); }

static void streams(int *values) {
    cudaStream_t held, follower, apart;
    cudaEvent_t start, passed;
    int *pinned;
    float milliseconds;
    OK(cudaStreamCreate(&held));
    OK(cudaStreamCreateWithFlags(&follower, cudaStreamNonBlocking));
    OK(cudaStreamCreateWithFlags(&apart, cudaStreamNonBlocking));
    OK(cudaEventCreate(&start));
    OK(cudaEventCreate(&passed));
    OK(cudaMallocHost(&pinned, 2 * sizeof(int)));
    store<<<1, 1>>>(values, 0);
    OK(cudaDeviceSynchronize()); // Other streams do not wait for a per-thread default stream.

    OK(cudaEventRecord(start, held));
    OK(cudaLaunchHostFunc(held, wait_at_gate, nullptr));
    store<<<1, 1, 0, held>>>(values, 7);
    OK(cudaEventRecord(passed, held));
    OK(cudaStreamWaitEvent(follower, passed));
    OK(cudaMemcpyAsync(pinned, values, sizeof(int), cudaMemcpyDeviceToHost, follower));
    store<<<1, 1, 0, cudaStreamLegacy>>>(values + 1, 8);
    store<<<1, 1, 0, apart>>>(pinned + 1, 9);
    OK(cudaStreamSynchronize(apart));
    EXPECT(pinned[1] == 9 && cudaEventQuery(passed) == cudaErrorNotReady);
    EXPECT(cudaStreamQuery(follower) == cudaErrorNotReady && cudaStreamQuery(cudaStreamLegacy) == cudaErrorNotReady);
    gate_is_open = true;
    OK(cudaDeviceSynchronize());
    OK(cudaEventElapsedTime(&milliseconds, start, passed));
    EXPECT(pinned[0] == 7 && read(values + 1) == 8 && milliseconds > 0);
    std::thread([=] { store<<<1, 1>>>(values, 10), cudaStreamSynchronize(0); }).join();
    EXPECT(read(values) == 10);
}

int main() {
    int *values, count;
    device();
    memory();
    OK(cudaMalloc(&values, 4 * sizeof(int)));
    kernels(values);
    streams(values);
    OK(cudaDeviceReset());
    OK(cudaMemcpyFromSymbol(&count, counter, sizeof(count)));
    EXPECT(count == 5);
    greet<<<1, 1>>>(42);
    OK(cudaDeviceSynchronize());
    puts("ok");
}
