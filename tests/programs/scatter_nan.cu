// Messages are scattered into nodes with float atomics, and the nodes feed back chaotically. The results are too many
// for the disk, so only the tail has them.
//
// The bug: from STEP on, a node whose value is within a small distance of 0.5 is normalised by zero. The program prints
// the first such nodes as the truth, and later reads the NaN back in its loss.
//
// Arguments: STEP NODES DISTANCE [STEPS_AFTER]. With STEPS_AFTER it goes on past the NaN, and exits 0.
// With a DISTANCE of 0 there is no NaN, and it ends at STEP.
#include <cuda_runtime.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

constexpr int kThreads = 256, kFanOut = 4;

__global__ void scatter(const float *nodes, float *sums, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    for (int edge = 0; edge < kFanOut; ++edge) atomicAdd(&sums[(i + edge * (kThreads + 37)) % n], nodes[i] * (1 + 0.3f * edge));
}

__global__ void update(float *nodes, float *sums, float *loss, int *first, float distance) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float value = sums[i] * 3.7f;
    value -= floorf(value);
    float size = fabsf(value - 0.5f) < distance ? 0 : 1;
    if (size == 0) atomicMin(first, i);
    nodes[i] = value * size / size;  // DIVIDE
    sums[i] = 0;
    if (size == 0) *loss = nodes[i];
}

int main(int count, char **words) {
    if (count < 4) return 2;
    int armed = atoi(words[1]), n = atoi(words[2]), after = count > 4 ? atoi(words[4]) : -1, *first, node = n;
    std::vector<float> values(n);
    for (float &value : values) value = rand() / (float)RAND_MAX;
    float *nodes, *sums, *on_device, loss = 0;
    cudaMalloc(&nodes, n * sizeof(float));
    cudaMalloc(&sums, n * sizeof(float));
    cudaMalloc(&on_device, sizeof(float));
    cudaMalloc(&first, sizeof(int));
    cudaMemcpy(nodes, values.data(), n * sizeof(float), cudaMemcpyHostToDevice);
    cudaMemset(sums, 0, n * sizeof(float));
    cudaMemset(on_device, 0, sizeof(float));
    cudaMemcpy(first, &node, sizeof(int), cudaMemcpyHostToDevice);
    for (int step = 0, end = armed + (atof(words[3]) > 0 ? 10000 : 0); step < end; ++step) {
        scatter<<<n / kThreads, kThreads>>>(nodes, sums, n);
        update<<<n / kThreads, kThreads>>>(nodes, sums, on_device, first, step >= armed ? atof(words[3]) : 0);
        bool was_finite = !std::isnan(loss);
        cudaMemcpy(&loss, on_device, sizeof(float), cudaMemcpyDeviceToHost);
        if (step == armed / 2) printf("half way\n"), fflush(stdout);
        if (!was_finite || !std::isnan(loss)) continue;
        cudaMemcpy(&node, first, sizeof(int), cudaMemcpyDeviceToHost);
        printf("truth: step %d node %d\n", step, node);
        if (after < 0) return 1;
        end = step + after;
    }
    return cudaGetLastError() != cudaSuccess;
}
