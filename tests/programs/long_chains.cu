// Each mode fails in its own way, some distance from the line that is marked with its name.
#include <cstdio>
#include <cstring>
#include <cuda_runtime.h>

constexpr int kWild = 1 << 28;

__constant__ float divisors[8];

__global__ void set(int *words, int value) {
    words[threadIdx.x] = value;  // set
}

__global__ void count(int *words) { words[threadIdx.x] += 1; }

__global__ void scatter(int *table, const int *indices) { table[indices[threadIdx.x] * 4096l] = 1; }

__global__ void normalise(float *out) {
    float divisor = divisors[threadIdx.x];
    out[threadIdx.x] = 1 / divisor * divisor;  // constant
}

__global__ void hold(int *lock) {
    if (threadIdx.x == 0)
        while (atomicCAS(lock, 0, 1) != 0) {}  // lock
}

__global__ void add_up(float *sum, float huge) {
    float term = threadIdx.x == 3 ? huge * huge : threadIdx.x == 9 ? -huge * huge : 1;
    atomicAdd(sum, term);  // atomic
}

__global__ void halve(float *sum) { sum[1] = sum[0] / 2; }

int main(int argc, char **argv) {
    auto is = [&](const char *mode) { return argc > 1 && !strcmp(argv[1], mode); };
    int *table, *words, *again;
    cudaMalloc(&table, 4 << 20);
    cudaMalloc(&words, 64);
    cudaMemset(words, 0, 64);
    if (is("freed")) {
        cudaFree(table);
        set<<<1, 4>>>(table + 3, 1);
    } else if (is("leftovers")) {
        cudaMalloc(&again, 512);
        set<<<1, 32>>>(again, kWild);
        cudaFree(again);
        cudaMalloc(&again, 512);
        scatter<<<1, 1>>>(table, again);
    } else if (is("managed")) {
        cudaMallocManaged(&again, 512);
        again[1] = kWild;
        count<<<1, 2>>>(again);
        cudaMemcpy(words + 4, again, 8, cudaMemcpyDefault);
        scatter<<<1, 2>>>(table, words + 4);
    } else if (is("counter")) {
        set<<<1, 2>>>(words, kWild);
        for (int i = 0; i < 3000; ++i) count<<<1, 2>>>(words);
        scatter<<<1, 1>>>(table, words + 1);
    } else if (is("constant")) {
        const float values[8] = {1, 2, 3, 0, 5, 6, 7, 8};
        cudaMemcpyToSymbol(divisors, values, sizeof values);
        normalise<<<1, 8>>>((float *)words);
    } else if (is("atomic")) {
        add_up<<<1, 16>>>((float *)words, 1e30f);
        halve<<<1, 1>>>((float *)words);
    } else if (is("lock")) {
        hold<<<2, 32>>>(words);
    }
    puts(cudaGetErrorString(cudaDeviceSynchronize()));
    return 0;
}
