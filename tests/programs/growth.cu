// growth MODE COUNT: does one thing COUNT times, and then faults on an index that its first launch has set.
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <string>
#include <vector>
#include <cuda_runtime.h>

__global__ void add_one(int *values) { values[threadIdx.x] += 1; }
__global__ void set_index(int *index) { *index = 2000000000; }
__global__ void use_index(int *values, const int *index) { values[(size_t)*index] = 1; }

constexpr size_t kSmall = 256, kMiB = 1 << 20;

static int *allocated(size_t size = kSmall) {
    int *values;
    if (cudaMalloc(&values, size)) exit(2);
    return values;
}

static cudaStream_t new_stream() {
    cudaStream_t stream;
    cudaStreamCreate(&stream);
    return stream;
}

static void launch(int *values, cudaStream_t stream = 0) { add_one<<<1, 32, 0, stream>>>(values); }

static void upload_random_mib(int *to) {
    static std::vector<int> words(kMiB / sizeof(int));
    for (int &word : words) word = mrand48();
    cudaMemcpy(to, words.data(), kMiB, cudaMemcpyHostToDevice);
}

int main(int, char **argv) {
    const std::string mode = argv[1];
    const long count = atol(argv[2]);
    int *values = allocated(kMiB), *other = allocated(), *index = allocated(), read;
    int *state = mode == "state" ? allocated(count * kMiB) : nullptr;
    std::vector<cudaStream_t> streams;
    while (streams.size() < (mode == "streams" ? count : mode == "two-streams" ? 2 : 0)) streams.push_back(new_stream());

    const std::map<std::string, std::function<void(long)>> modes = {
        {"launches", [&](long) { launch(values); }},
        {"reads", [&](long) { launch(values), cudaMemcpy(&read, values, sizeof read, cudaMemcpyDeviceToHost); }},
        {"allocations", [&](long) { launch(allocated()); }},
        {"frees", [&](long) { launch(other = allocated()), cudaFree(other); }},
        {"pinned",
         [&](long step) {
             cudaMallocHost(&other, kSmall);
             *other = step;
             cudaMemcpyAsync(values, other, kSmall, cudaMemcpyHostToDevice);
             launch(values), cudaDeviceSynchronize();
         }},
        {"streams",
         [&](long step) {
             other = allocated();
             for (int round = 0; round < 10; round++) launch(other, streams[step]);
         }},
        {"short-streams",
         [&](long) {
             cudaStream_t stream = new_stream();
             launch(values, stream), cudaStreamSynchronize(stream), cudaStreamDestroy(stream);
         }},
        {"two-streams", [&](long step) { launch(step % 2 ? values : other, streams[step % 2]); }},
        {"events",
         [&](long) {
             cudaEvent_t event;
             cudaEventCreate(&event);
             launch(values), cudaEventRecord(event), cudaEventSynchronize(event);
         }},
        {"state", [&](long step) { upload_random_mib(state + step * kMiB / sizeof(int)); }},
        {"uploads", [&](long) { upload_random_mib(values), launch(values); }},
        {"output",
         [&](long step) {
             printf("step %ld\n", step);
             if (step % 100 == 0) launch(values);
         }},
    };
    set_index<<<1, 1>>>(index);
    for (long step = 0; step < count; step++) modes.at(mode)(step);
    cudaDeviceSynchronize();
    use_index<<<1, 1>>>(values, index);
    return cudaDeviceSynchronize() != cudaSuccess;
}
