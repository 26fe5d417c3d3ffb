// streamed_copies MODE STEPS KIB ENDING: each step copies a new batch of KIB to the device or from it. MODE is one of:
//   pageable, pinned: an upload that the host waits for, or one that it only queues.
//   prefetch: a stream of its own uploads the next batch into a second buffer, while this one is used.
//   download, queued-download: the state is copied to pinned memory, which the host then reads.
// ENDING is one of:
//   pass
//   timed: it prints the microseconds of a step.
//   fault: the last word of the last batch is a label that is far out of range.
//   early-fault: the same ten steps before the end, by when the host may have queued the rest.
//   kill: the program gets SIGKILL after its last step.
//   reset: it resets the device before it exits.
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <cuda_runtime.h>

constexpr int kThreads = 256;
// Each batch begins this many words further into one pool of random words, so no two have a page in common.
constexpr long kShift = 4;

__global__ void absorb(unsigned *state, const int *batch, long count, int stride) {
    long i = count - 1 - (long)(blockIdx.x * kThreads + threadIdx.x) * stride;
    int label = batch[i];
    state[label < 0 ? (long)label : i] += state[i] * 30 + label;  // FAULT
}

int main(int, char **argv) {
    std::string mode = argv[1], ending = argv[4];
    long steps = atol(argv[2]), count = atol(argv[3]) * 256, bytes = count * sizeof(int), pooled = count + steps * kShift;
    // A small batch is only sampled, which keeps the emulator quick.
    int stride = bytes <= 1 << 20 ? count / kThreads : 1;
    int *pool = nullptr, *batches[2];
    unsigned *state, digest = 0;
    if (mode == "pageable") pool = new int[pooled]; else cudaMallocHost(&pool, pooled * sizeof(int));
    for (long i = 0; i < pooled; i++) pool[i] = lrand48();
    if (ending == "fault") pool[count - 1 + (steps - 1) * kShift] = -2000000000;
    if (ending == "early-fault") pool[count - 1 + (steps - 11) * kShift] = -2000000000;
    cudaMalloc(&state, bytes);
    cudaMemset(state, 0, bytes);
    cudaStream_t work, copies;
    cudaStreamCreate(&work), cudaStreamCreate(&copies);
    cudaEvent_t filled[2], used[2];
    for (int i = 0; i < 2; i++) {
        cudaMalloc(&batches[i], bytes);
        cudaMemcpy(batches[i], pool, bytes, cudaMemcpyDefault);
        cudaEventCreateWithFlags(&filled[i], cudaEventDisableTiming);
        cudaEventCreateWithFlags(&used[i], cudaEventDisableTiming);
    }
    cudaDeviceSynchronize();

    auto began = std::chrono::steady_clock::now();
    for (long step = 0; step < steps; step++) {
        int now = step % 2, next = 1 - now;
        if (mode == "pageable") cudaMemcpy(batches[now], pool + step * kShift, bytes, cudaMemcpyDefault);
        if (mode == "pinned") cudaMemcpyAsync(batches[now], pool + step * kShift, bytes, cudaMemcpyDefault, work);
        if (mode == "prefetch") {
            cudaStreamWaitEvent(work, filled[now]);
            cudaStreamWaitEvent(copies, used[next]);
            cudaMemcpyAsync(batches[next], pool + (step + 1) * kShift, bytes, cudaMemcpyDefault, copies);
            cudaEventRecord(filled[next], copies);
        }
        absorb<<<count / stride / kThreads, kThreads, 0, work>>>(state, batches[now], count, stride);
        if (mode == "prefetch") cudaEventRecord(used[now], work);
        if (mode == "download") cudaMemcpy(pool, state, bytes, cudaMemcpyDefault);
        if (mode == "queued-download") cudaMemcpyAsync(pool, state, bytes, cudaMemcpyDefault, work);
        if ((mode == "queued-download" || step % 16 == 15) && cudaStreamSynchronize(work)) return 1;
        if (mode == "download" || mode == "queued-download") digest = digest * 31 + pool[count - 1];
    }
    if (cudaDeviceSynchronize()) return 1;
    std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - began;
    if (ending == "timed") printf("step_us %.1f\n", took.count() / steps);
    printf("digest %08x\n", digest);
    if (ending == "kill") raise(SIGKILL);
    if (ending == "reset") cudaDeviceReset();
}
