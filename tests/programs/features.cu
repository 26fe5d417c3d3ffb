// One kernel with what is hard to replay and to probe: module variables of every kind, function pointers
// kept in memory, a jump table, divergent shuffles, shared, local and pinned memory, printf and assert.
// The host adds pitched and asynchronous copies, two streams, and memory that is freed and used again.
// With an argument, the last launch fails: assert, trap, misaligned, shared, call or overflow.
#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <cuda_runtime.h>

#define CHECK(call) check((call), __LINE__)
static void check(cudaError_t status, int line) {
    if (status != cudaSuccess) printf("FAIL: line %d: %s\n", line, cudaGetErrorString(status)), exit(1);
}

constexpr int kBlock = 64, kBlocks = 3, kThreads = kBlock * kBlocks, kRounds = 12;
enum Failure { kNone, kAssert, kTrap, kMisaligned, kShared, kCall, kOverflow };
using Step = int (*)(int);

__device__ int counter = 5;
__device__ int *counter_address = &counter;
__device__ char odd_sized[3] = {1, 2, 3};
__constant__ int weights[4] = {1, 2, 3, 4};

__device__ __noinline__ int increment(int x) { return x + 1; }
__device__ __noinline__ int twice(int x) { return 2 * x + odd_sized[x & 1]; }
__device__ __noinline__ int triangle(int n) { return n == 0 ? 0 : n + triangle(n - 1) % 1000; }
__device__ Step steps[2] = {increment, twice};

struct State {
    Step kept;
    const char *name;
    int values[kThreads];
};

extern "C" __global__ void everything(State *state, const int *from_host, int round, Failure failure) {
    __shared__ int tile[kBlock];
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (round == 0) {
        if (i == 0) state->kept = *from_host & 1 ? twice : increment, state->name = "state";
        return;
    }
    int value = state->values[i] + weights[i & 3] + *from_host + state->name[i % 5];
    tile[threadIdx.x] = value;
    __syncthreads();
    value = steps[i & 1](tile[kBlock - 1 - threadIdx.x] & 0xffff) + state->kept(round) + triangle(i & 3);
    int local[6] = {1, 2, 3, 4, 5, 6};
    local[value % 6] += round;
    if (threadIdx.x & 1) value += __shfl_xor_sync(0xaaaaaaaa, local[i % 6], 2);
    switch (value & 7) {
        case 0: value += tile[1]; break;
        case 1: value ^= 0x55; break;
        case 2: value *= 3; break;
        case 3: value -= counter_address != &counter; break;
        case 4: value >>= 1; break;
        case 5: atomicAdd(&counter, 2); break;
    }
    if (i == 70 && round == 1) printf("thread %d has %d\n", i, value);
    bool fails = i == 100;
    assert(!(fails && failure == kAssert));
    if (fails && failure == kTrap) __trap();
    if (fails && failure == kMisaligned) value = *(volatile int *)((char *)state->values + 2);
    if (fails && failure == kShared) value = ((volatile int *)tile)[round * 1000];
    if (fails && failure == kCall) value = ((Step)(state->values))(value);
    if (fails && failure == kOverflow) value = triangle(round * 1000);
    state->values[i] = value;
    atomicAdd(counter_address, 1);
}

int main(int argc, char **argv) {
    const char *names[] = {"", "assert", "trap", "misaligned", "shared", "call", "overflow"};
    Failure failure = kNone;
    for (int k = 1; k < 7; ++k)
        if (argc > 1 && !strcmp(argv[1], names[k])) failure = Failure(k);

    char *scrap;
    CHECK(cudaMalloc(&scrap, 3 << 20));
    CHECK(cudaMemset(scrap, 7, 3 << 20));
    CHECK(cudaFree(scrap));

    State *state;
    int *pinned, *results, *pitched, rows[4][8];
    size_t pitch;
    cudaStream_t work, copies;
    cudaEvent_t done;
    CHECK(cudaMalloc(&state, sizeof(State)));
    CHECK(cudaMallocPitch(&pitched, &pitch, sizeof(rows[0]), 4));
    CHECK(cudaMallocHost(&pinned, sizeof(int)));
    CHECK(cudaMallocHost(&results, sizeof(State::values)));
    CHECK(cudaStreamCreate(&work));
    CHECK(cudaStreamCreateWithFlags(&copies, cudaStreamNonBlocking));
    CHECK(cudaEventCreate(&done));
    CHECK(cudaMemset(state, 0, sizeof(State)));

    long sum = 0;
    for (int round = 0; round < kRounds; ++round) {
        *pinned = 3 * round + 1;
        if (round == 5) {
            int changed[4] = {9, 8, 7, 6};
            CHECK(cudaMemcpyToSymbol(weights, changed, sizeof(changed)));
        }
        everything<<<kBlocks, kBlock, 0, work>>>(state, pinned, round, round == kRounds - 1 ? failure : kNone);
        CHECK(cudaEventRecord(done, work));
        CHECK(cudaStreamWaitEvent(copies, done));
        CHECK(cudaMemcpyAsync(results, state->values, sizeof(State::values), cudaMemcpyDeviceToHost, copies));
        CHECK(cudaStreamSynchronize(copies));
        CHECK(cudaStreamSynchronize(work));
        for (int i = 0; i < kThreads; ++i) sum += results[i];
    }
    CHECK(cudaMemcpy2D(pitched, pitch, state->values, 16 * sizeof(int), sizeof(rows[0]), 4, cudaMemcpyDeviceToDevice));
    CHECK(cudaMemcpy2D(rows, sizeof(rows[0]), pitched, pitch, sizeof(rows[0]), 4, cudaMemcpyDeviceToHost));
    int count;
    CHECK(cudaMemcpyFromSymbol(&count, counter, sizeof(count)));
    printf("sum %ld, corner %d, counter %d\n", sum, rows[3][7], count);
    CHECK(cudaFree(state));
    CHECK(cudaDeviceReset());
    return 0;
}
