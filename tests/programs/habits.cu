// Ways of using the runtime that are common in tutorials and applications. Link it with -lcuda.
#include "modes.h"
#include <cuda.h>
#include <thread>
#include <vector>

constexpr int kChunks = 4;

static cudaStream_t new_stream() {
    cudaStream_t stream;
    CHECK(cudaStreamCreate(&stream));
    return stream;
}

template <class Work> void in_threads(Work work) {
    std::vector<std::thread> threads;
    for (int index = 0; index < kChunks; ++index) threads.emplace_back(work, index);
    for (std::thread &thread : threads) thread.join();
}

// Each chunk goes in, is worked on and comes out on a stream of its own. The host refills it after its event.
static void overlapped_copies() {
    unsigned *in, *out, *values = zeroed(kChunks * kCount), *results = zeroed(kChunks * kCount);
    cudaStream_t streams[kChunks];
    cudaEvent_t done[kChunks];
    CHECK(cudaMallocHost(&in, kChunks * kBytes));
    CHECK(cudaMallocHost(&out, kChunks * kBytes));
    memset(out, 0, kChunks * kBytes);
    for (int round = 0; round < 3 * kChunks; ++round) {
        int own = round % kChunks, at = own * kCount;
        if (round < kChunks) streams[own] = new_stream(), CHECK(cudaEventCreate(&done[own]));
        else CHECK(cudaEventSynchronize(done[own]));
        for (int i = at; i < at + kCount; ++i) in[i] = out[i] + round;
        CHECK(cudaMemcpyAsync(values + at, in + at, kBytes, cudaMemcpyHostToDevice, streams[own]));
        mix<<<1, kCount, 0, streams[own]>>>(results + at, values + at, round);
        CHECK(cudaMemcpyAsync(out + at, results + at, kBytes, cudaMemcpyDeviceToHost, streams[own]));
        CHECK(cudaEventRecord(done[own], streams[own]));
    }
    print_digest("overlapped", out, kChunks * kBytes);
}

// The host fills the next part of one allocation while kernels work on the parts before it.
static void chunks_of(unsigned *values) {
    unsigned *results = zeroed(kChunks * kCount);
    for (int at = 0; at < kChunks * kCount; at += kCount) {
        for (int i = at; i < at + kCount; ++i) values[i] = i;
        mix<<<1, kCount, 0, new_stream()>>>(values + at, results + at, 1);
    }
    print_digest("chunked", values, kChunks * kBytes);
}

static void pinned_chunks() {
    unsigned *values;
    CHECK(cudaMallocHost(&values, kChunks * kBytes));
    chunks_of(values);
}

static void managed_chunks() {
    unsigned *values;
    CHECK(cudaMallocManaged(&values, kChunks * kBytes));
    chunks_of(values);
}

// Each thread has a stream and managed tasks of its own, which it works on by turns with the GPU.
static void managed_tasks() {
    unsigned *all = zeroed(kChunks);
    in_threads([=](int index) {
        cudaStream_t stream = index % 2 ? new_stream() : cudaStreamPerThread;
        unsigned *task, *input;
        CHECK(cudaMallocManaged(&task, kBytes));
        CHECK(cudaMallocManaged(&input, kBytes));
        CHECK(cudaStreamAttachMemAsync(stream, task));
        memset(task, index, kBytes), memset(input, 0, kBytes);
        for (int round = 0; round < 8; ++round) {
            input[9] = task[9] + round;
            mix<<<1, kCount, 0, stream>>>(task, input, round);
            CHECK(cudaStreamSynchronize(stream));
            task[9] /= 3;
        }
        CHECK(cudaMemcpy(all + index, task + 9, sizeof(unsigned), cudaMemcpyDefault));
        CHECK(cudaFree(task));
    });
    print_digest("tasks", all, kChunks * sizeof(unsigned));
}

// The host spins on an event, and then reads and changes what the kernel wrote in place.
static void polling() {
    unsigned *values, *result = zeroed();
    cudaEvent_t done;
    CHECK(cudaEventCreate(&done));
    CHECK(cudaHostAlloc(&values, kBytes, cudaHostAllocMapped));
    memset(values, 0, kBytes);
    for (int round = 0; round < 3; ++round) {
        mix<<<1, kCount>>>(values, result, round);
        CHECK(cudaEventRecord(done));
        while (cudaEventQuery(done) == cudaErrorNotReady) {}
        memset(values, 0, kBytes / 2);
        mix<<<1, kCount>>>(result, values, round);
        while (cudaStreamQuery(0) == cudaErrorNotReady) {}
    }
    print_digest("polled", result);
}

__device__ unsigned counter = 3;
__constant__ unsigned scale = 2;

__global__ void count(unsigned *to) { *to = counter += scale; }

// After each reset, variables have their first values again and addresses are used again.
static void resets() {
    for (unsigned round = 0; round < 3; ++round) {
        unsigned *result = zeroed(), *pinned;
        CHECK(cudaMallocHost(&pinned, kBytes));
        memset(pinned, round, kBytes);
        if (round == 1) CHECK(cudaMemcpyToSymbol(scale, &round, sizeof(round)));
        count<<<1, 1>>>(result);
        mix<<<1, kCount, 0, new_stream()>>>(result, pinned, round);
        print_digest("counted", result);
        CHECK(cudaDeviceReset());
    }
}

static void context_each() {
    unsigned results[kChunks];
    CHECK(cuInit(0));
    in_threads([&](int index) {
        CUcontext context;
#if CUDA_VERSION >= 13000
        CHECK(cuCtxCreate(&context, nullptr, 0, 0));
#else
        CHECK(cuCtxCreate(&context, 0, 0));
#endif
        unsigned *values = zeroed();
        for (int round = 0; round < 4; ++round) count<<<1, 1>>>(values + round), mix<<<1, kCount>>>(values, values, index);
        CHECK(cudaMemcpy(results + index, values + 2, sizeof(unsigned), cudaMemcpyDeviceToHost));
        CHECK(cuCtxDestroy(context));
    });
    for (unsigned result : results) printf("%u\n", result);
}

// A table of pointers in managed memory leads to rows that the host changes between launches.
struct Rows {
    unsigned *row[kChunks];
};

__global__ void add_rows(unsigned *to, const Rows *rows) {
    for (unsigned *row : rows->row) to[threadIdx.x] = to[threadIdx.x] * 31 + row[threadIdx.x];
}

static void nested() {
    Rows *rows;
    unsigned *result = zeroed();
    CHECK(cudaMallocManaged(&rows, sizeof(Rows)));
    for (int round = 0; round < 2 * kChunks; ++round) {
        for (int at = 0; at < kChunks; ++at) {
            unsigned *&row = rows->row[at];
            if (round == 0) CHECK(at % 2 ? cudaMallocManaged(&row, kBytes) : cudaMallocHost(&row, kBytes));
            if (round == 0) memset(row, 0, kBytes);
            row[round] += at + 1;
        }
        add_rows<<<1, kCount>>>(result, rows);
        CHECK(cudaStreamSynchronize(0));
    }
    print_digest("added", result);
}

int main(int, char **given) {
    return run_mode(given, {{"overlapped", overlapped_copies}, {"pinned-chunks", pinned_chunks},
                            {"managed-chunks", managed_chunks}, {"managed-tasks", managed_tasks},
                            {"polling", polling}, {"resets", resets}, {"context-each", context_each},
                            {"managed-nested", nested}});
}
