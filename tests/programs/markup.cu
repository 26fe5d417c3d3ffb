// Names and lines that look like HTML. Launch 40 makes the first NaN, in element 300.
#include <cuda_runtime.h>

struct script {};

template <typename Tag> __global__ void drain(float *level, float *root) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    level[i] -= 0.25f;
    root[i] = sqrtf(level[i]);  // </span></div><script>document.title = "run"</script><img src=x onerror="alert(1)"> &amp;
}

int main() {
    float start[512], *level, *root;
    for (int i = 0; i < 512; ++i) start[i] = 10 + (i - 300) * (i - 300) / 512.0f + (i != 300) / 4.0f;
    cudaMalloc(&level, sizeof(start));
    cudaMalloc(&root, sizeof(start));
    cudaMemcpy(level, start, sizeof(start), cudaMemcpyHostToDevice);
    for (int step = 0; step < 80; ++step) drain<script><<<2, 256>>>(level, root);
    return cudaDeviceSynchronize();
}
