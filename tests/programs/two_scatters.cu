// As in molecular dynamics, each step sums forces with float atomics on two streams side by side, and then joins them.
// The second stream does not wait for the first one's scatter. Arguments: STEPS NODES. It exits with 1.
#include <cuda_runtime.h>

#include <cstdlib>

constexpr int kThreads = 256;

__global__ void scatter(const float *nodes, float *sums, int n, int stride) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    for (int edge = 0; edge < 3; ++edge) atomicAdd(&sums[(i + edge * stride) % n], nodes[i] * (1 + 0.3f * edge));
}

__global__ void integrate(float *nodes, float *near, float *far) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float value = (near[i] + far[i]) * 3.7f + i * 0.618f;
    nodes[i] = value - floorf(value);
    near[i] = far[i] = 0;
}

int main(int count, char **words) {
    if (count < 3) return 2;
    int steps = atoi(words[1]), n = atoi(words[2]);
    float *buffers[3];
    for (float *&buffer : buffers) cudaMalloc(&buffer, n * sizeof(float)), cudaMemset(buffer, 0, n * sizeof(float));
    auto [nodes, near, far] = buffers;
    cudaStream_t first, second;
    cudaEvent_t began, ended;
    for (cudaStream_t *stream : {&first, &second}) cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking);
    for (cudaEvent_t *event : {&began, &ended}) cudaEventCreate(event);
    cudaDeviceSynchronize();
    for (int step = 0; step < steps; ++step) {
        cudaEventRecord(began, first);
        cudaStreamWaitEvent(second, began);
        scatter<<<n / kThreads, kThreads, 0, first>>>(nodes, near, n, 37);
        scatter<<<n / kThreads, kThreads, 0, second>>>(nodes, far, n, 293);
        cudaEventRecord(ended, second);
        cudaStreamWaitEvent(first, ended);
        integrate<<<n / kThreads, kThreads, 0, first>>>(nodes, near, far);
        if (step % 10 == 9) cudaEventSynchronize(began);
    }
    return cudaDeviceSynchronize() == cudaSuccess;
}
