// steady_uploads STEPS KIB LAUNCHES ENDING: each step uploads a new batch of KIB, makes LAUNCHES launches and reads a
// total back. ENDING is one of:
//   pass
//   fault: the last batch has a label that is far out of range.
//   nan: the batch of step 20 makes one NaN, and the run goes on.
//   race: `average` has a stream of its own, which nothing waits for.
//   old-index: an index that was set at the very start is used at the very end, and is far out of range.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>
#include <cuda_runtime.h>

constexpr int kBins = 64;

__global__ void count(const int *batch, int *bins) {
    bins[(long)batch[0]] += 1;  // FAULT
}

__global__ void average(const int *batch, float *mean) {
    float weight = batch[1];
    *mean = weight * batch[2] / weight;  // NAN
}

__global__ void idle() {}

int main(int, char **argv) {
    long steps = atol(argv[1]), launches = atol(argv[3]);
    std::string ending = argv[4];
    std::vector<int> batch(atol(argv[2]) * 256);
    int *on_device, *bins, *old_index, far = 2000000000;
    float *mean, got;
    cudaMalloc(&on_device, batch.size() * sizeof(int));
    cudaMalloc(&bins, kBins * sizeof(int));
    cudaMalloc(&old_index, sizeof(int));
    cudaMalloc(&mean, sizeof(float));
    cudaStream_t stream = 0;
    if (ending == "race") cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaMemcpy(old_index, &far, sizeof far, cudaMemcpyHostToDevice);
    for (long step = 0; step < steps; step++) {
        for (int &word : batch) word = lrand48();
        batch[0] = ending == "fault" && step == steps - 1 ? far : step % kBins;
        batch[1] = ending == "nan" && step == 20 ? 0 : 3;
        cudaMemcpy(on_device, batch.data(), batch.size() * sizeof(int), cudaMemcpyHostToDevice);
        average<<<1, 1, 0, stream>>>(on_device, mean);
        for (long launch = 2; launch < launches; launch++) idle<<<1, 1>>>();
        count<<<1, 1>>>(on_device, bins);
        if (cudaMemcpy(&got, mean, sizeof got, cudaMemcpyDeviceToHost)) return 1;
    }
    if (ending == "old-index") count<<<1, 1>>>(old_index, bins);
    return cudaDeviceSynchronize() != cudaSuccess;
}
