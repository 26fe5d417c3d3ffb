// Symptom: none. Truth: in launch 1, thread 25 stores just past the end of an allocation of 100 bytes.
#include <cuda_runtime.h>

__global__ void number(int *out) { out[threadIdx.x] = threadIdx.x; }

int main() {
    int *out;
    cudaMalloc(&out, 25 * sizeof(int));
    number<<<1, 25>>>(out);
    number<<<1, 26>>>(out);
    return cudaDeviceSynchronize();
}
