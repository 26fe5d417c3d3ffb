// Graphs (captured, built by hand, updated, nested), stream-ordered allocations, a cooperative launch, and
// several host threads. It prints a sum that depends on all of them.
#include <cooperative_groups.h>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#define CHECK(call) check((call), __LINE__)
static void check(cudaError_t status, int line) {
    if (status != cudaSuccess) printf("FAIL: line %d: %s\n", line, cudaGetErrorString(status)), exit(1);
}

constexpr int kCount = 256;
constexpr size_t kBytes = kCount * sizeof(unsigned);

__global__ void mix(unsigned *to, const unsigned *from, unsigned salt) {
    to[threadIdx.x] = to[threadIdx.x] * 31 + from[threadIdx.x] + salt;
}

__global__ void rotate(unsigned *values) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    unsigned next = values[(i + 100) % kCount];
    cooperative_groups::this_grid().sync();
    values[i] = next;
}

static cudaGraph_t capture(cudaStream_t stream, unsigned *a, unsigned *b, unsigned *pinned, unsigned salt) {
    cudaStream_t side;
    cudaEvent_t fork, join;
    cudaGraph_t graph;
    CHECK(cudaStreamCreate(&side));
    CHECK(cudaEventCreate(&fork));
    CHECK(cudaEventCreate(&join));
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK(cudaEventRecord(fork, stream));
    CHECK(cudaStreamWaitEvent(side, fork));
    CHECK(cudaMemcpyAsync(b, pinned, kBytes, cudaMemcpyHostToDevice, side));
    mix<<<1, kCount, 0, stream>>>(a, a, salt);
    CHECK(cudaEventRecord(join, side));
    CHECK(cudaStreamWaitEvent(stream, join));
    mix<<<1, kCount, 0, stream>>>(a, b, salt);
    CHECK(cudaMemcpyAsync(pinned, a, kBytes, cudaMemcpyDeviceToHost, stream));
    CHECK(cudaStreamEndCapture(stream, &graph));
    return graph;
}

int main() {
    unsigned *a, *b, *pinned, result[kCount];
    cudaStream_t stream;
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaMalloc(&a, kBytes));
    CHECK(cudaMalloc(&b, kBytes));
    CHECK(cudaMallocHost(&pinned, kBytes));
    CHECK(cudaMemset(a, 1, kBytes));
    for (int i = 0; i < kCount; ++i) pinned[i] = i;

    cudaGraphExec_t exec;
    cudaGraph_t captured = capture(stream, a, b, pinned, 1);
    CHECK(cudaGraphInstantiate(&exec, captured));
    for (int round = 0; round < 4; ++round) {
        cudaGraphExecUpdateResultInfo info;
        if (round == 2) CHECK(cudaGraphExecUpdate(exec, capture(stream, a, b, pinned, 7), &info));
        CHECK(cudaGraphLaunch(exec, stream));
        CHECK(cudaStreamSynchronize(stream));
        pinned[round] += 5;
    }

    // The kernel's node is made first and runs last.
    cudaGraph_t built;
    cudaGraphNode_t kernel, memset, child;
    unsigned salt = 3;
    void *arguments[] = {&a, &b, &salt};
    cudaKernelNodeParams launch{(void *)mix, dim3(1), dim3(kCount), 0, arguments, nullptr};
    cudaMemsetParams fill{b, 0, 9, 4, kCount, 1};
    CHECK(cudaGraphCreate(&built, 0));
    CHECK(cudaGraphAddKernelNode(&kernel, built, nullptr, 0, &launch));
    CHECK(cudaGraphAddChildGraphNode(&child, built, nullptr, 0, captured));
    CHECK(cudaGraphAddMemsetNode(&memset, built, &child, 1, &fill));
#if CUDART_VERSION >= 13000
    CHECK(cudaGraphAddDependencies(built, &memset, &kernel, nullptr, 1));
#else
    CHECK(cudaGraphAddDependencies(built, &memset, &kernel, 1));
#endif
    CHECK(cudaGraphInstantiate(&exec, built));
    for (int round = 0; round < 4; ++round) {
        salt = 100 + round;
        if (round == 1) CHECK(cudaGraphExecKernelNodeSetParams(exec, kernel, &launch));
        CHECK(cudaGraphNodeSetEnabled(exec, kernel, round != 2));
        CHECK(cudaGraphLaunch(exec, stream));
        CHECK(cudaStreamSynchronize(stream));
    }

    for (int round = 0; round < 12; ++round) {
        unsigned *scratch;
        CHECK(cudaMallocAsync(&scratch, kBytes << round << 3, stream));
        CHECK(cudaMemsetAsync(scratch, round, kBytes, stream));
        mix<<<1, kCount, 0, stream>>>(scratch, a, round);
        mix<<<1, kCount, 0, stream>>>(a, scratch, round);
        CHECK(cudaFreeAsync(scratch, stream));
        if (round % 5 == 4) CHECK(cudaStreamSynchronize(stream));
    }
    CHECK(cudaLaunchCooperativeKernel((void *)rotate, 4, kCount / 4, arguments, 0, stream));
    CHECK(cudaStreamSynchronize(stream));

    std::vector<std::thread> threads;
    unsigned sums[4] = {};
    for (unsigned &sum : sums) {
        threads.emplace_back([&] {
            unsigned *own;
            CHECK(cudaMalloc(&own, kBytes));
            CHECK(cudaMemsetAsync(own, 0, kBytes, cudaStreamPerThread));
            for (int round = 0; round < 50; ++round) mix<<<1, kCount, 0, cudaStreamPerThread>>>(own, a, round);
            CHECK(cudaMemcpyAsync(&sum, own + 7, sizeof(sum), cudaMemcpyDeviceToHost, cudaStreamPerThread));
            CHECK(cudaStreamSynchronize(cudaStreamPerThread));
            CHECK(cudaFree(own));
        });
    }
    for (std::thread &thread : threads) thread.join();

    CHECK(cudaMemcpy(result, a, kBytes, cudaMemcpyDeviceToHost));
    unsigned sum = sums[0] + sums[1] + sums[2] + sums[3];
    for (int i = 0; i < kCount; ++i) sum = sum * 3 + result[i];
    printf("sum %u\n", sum);
    return 0;
}
