// Training in the shape of attention's backward pass: float atomics add a gradient into an accumulator, the next launch
// rounds that to 16 bits, and the weights are updated from it. They feed back chaotically, so one wrong bit lasts.
//
// Arguments: STEPS ELEMENTS [WORD...]. The words change the program:
//
//   pool    Buffers are cut from one allocation and change places, as under a framework. The size changes too, and half
//           of each old accumulator is used again for something else.
//   apart   Another launch comes between the sums and their rounding.
//   coin    Which of two warps comes first decides many sums at each end of the accumulator.
//   wide    Large terms cancel, so that the sums differ even after rounding.
//   blocked Another stream waits for the host until all steps have been queued.
//   fail    It exits with 1.
//   assert  An assertion fails in the last step.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

constexpr int kThreads = 256, kTerms = 3, kTossed = 1024;

__device__ int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void clear(float *sums, int n) {
    if (int i = thread_index(); i < n) sums[i] = 0;
}

__device__ void toss(float *sums) {
    __shared__ int arrivals;
    if (threadIdx.x == 0) arrivals = 0;
    __syncthreads();
    if (threadIdx.x != 0 && threadIdx.x != 32) return;
    if (atomicAdd(&arrivals, 1) == 0 && threadIdx.x == 32)
        for (int i = 0; i < kTossed; ++i) atomicAdd(&sums[i], 0.25f);
}

// Like a seed for dropout, `step` changes at each launch and has no bearing on what is written where.
__global__ void backward(const float *weights, float *sums, int n, float large, bool has_coin, long step) {
    if (has_coin && blockIdx.x == 0) toss(sums);
    if (has_coin && blockIdx.x == gridDim.x - 1) toss(sums + n / 4 * 3);
    int i = thread_index();
    for (int term = 0; i < n && term < kTerms; ++term)
        atomicAdd(&sums[(i + term * (kThreads + 37)) % n], weights[i] * (1 + 0.3f * term) + large * (term - 1) + step % 2);
}

__global__ void count(int *steps) { ++*steps; }

__global__ void narrow(const float *sums, __half *gradient, int n) {
    if (int i = thread_index(); i < n) gradient[i] = __float2half(sums[i] * 0.7f);
}

__global__ void widen(const __half *gradient, float *scratch, int n) {
    if (int i = thread_index(); i < n) scratch[i] = -__half2float(gradient[i]) - 1;
}

__global__ void update(float *weights, const __half *gradient, const float *scratch, int scratched, int n, bool is_last) {
    int i = thread_index();
    if (i >= n) return;
    float value = weights[i] * 1.7f + __half2float(gradient[i]) + (i < scratched ? 0.1f * scratch[i] : 0);
    assert(!is_last || i != 300);
    weights[i] = value - floorf(value);
}

std::atomic<bool> is_queued;

void await_queueing(void *) {
    while (!is_queued) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

template <class T>
T *allocate(size_t elements) {
    T *buffer;
    cudaMalloc(&buffer, elements * sizeof(T));
    cudaMemset(buffer, 0, elements * sizeof(T));
    return buffer;
}

int main(int argc, char **argv) {
    if (argc < 3) return 2;
    auto has = [&](std::string word) { return std::find(argv + 3, argv + argc, word) != argv + argc; };
    int steps = atoi(argv[1]), most = atoi(argv[2]);
    std::vector<float> values(most);
    for (float &value : values) value = rand() / (float)RAND_MAX;
    float *weights = allocate<float>(most), *pool = allocate<float>(has("pool") ? 3 * most : most);
    __half *gradient = has("pool") ? nullptr : allocate<__half>(most);
    int *counter = allocate<int>(1);
    cudaMemcpy(weights, values.data(), most * sizeof(float), cudaMemcpyHostToDevice);
    printf("weights %p sums %p\n", weights, pool);
    if (cudaStream_t other; has("blocked")) {
        cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking);
        cudaLaunchHostFunc(other, await_queueing, nullptr);
    }

    for (int step = 0; step < steps; ++step) {
        int n = most, scratched = 0;
        float *sums = pool;
        if (has("pool")) {
            // The gradient lies in what is left of the last step's sums, so they begin where it ends.
            n -= step % 3 * 5000, scratched = n / 2;
            sums = pool + step % 2 * 2 * most;
            gradient = (__half *)(pool + (1 - step % 2) * 2 * most + most / 8 * 3);
        }
        int blocks = (n + kThreads - 1) / kThreads;
        clear<<<blocks, kThreads>>>(sums, n);
        backward<<<blocks, kThreads>>>(weights, sums, n, has("wide") ? 1e4f : 0, has("coin"), step);
        if (has("apart")) count<<<1, 1>>>(counter);
        narrow<<<blocks, kThreads>>>(sums, gradient, n);
        if (scratched) widen<<<blocks, kThreads>>>(gradient, sums, scratched);
        bool is_last = has("assert") && step == steps - 1;
        update<<<blocks, kThreads>>>(weights, gradient, scratched ? sums : nullptr, scratched, n, is_last);
    }
    is_queued = true;
    cudaMemcpy(values.data(), weights, most * sizeof(float), cudaMemcpyDeviceToHost);
    return cudaDeviceSynchronize() != cudaSuccess || has("fail");
}
