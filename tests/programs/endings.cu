// After three good launches it ends as argv[1] says: assert, abort, kill, endless (it exits while a kernel
// spins), wgmma (an instruction that only a GPU has), deadlock, array (a call that only a GPU has) or
// late (a fault after more steps than a history holds).
// Build with -gencode arch=compute_90a,code=compute_90a.
#include <cassert>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

__global__ void count(int *total, int limit) { assert(atomicAdd(total, 1) < limit); }
__global__ void spin(volatile int *total) { while (*total) {} }
__global__ void mismatch() { asm volatile("bar.sync %0, 64;" ::"r"(1 + threadIdx.x / 32)); }
__global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }
__global__ void late(int *total) {
    for (int i = 0; i < 300000; ++i) asm volatile("xor.b32 %0, %0, 0;" : "+r"(i));
    total[1ll << 32] = 1;
}

int main(int, char **argv) {
    auto wanted = [=](const char *ending) { return !strcmp(argv[1], ending); };
    int *total;
    cudaMalloc(&total, sizeof(int));
    cudaMemset(total, 0, sizeof(int));
    for (int i = 0; i < 3; ++i) count<<<1, 1>>>(total, 3);
    cudaDeviceSynchronize();

    if (wanted("assert")) count<<<1, 1>>>(total, 3);
    if (wanted("abort")) abort();
    if (wanted("kill")) raise(SIGKILL);
    if (wanted("endless")) return spin<<<1, 1>>>(total), 0;
    if (wanted("deadlock")) mismatch<<<1, 64>>>();
    if (wanted("late")) late<<<1, 32>>>(total);
    if (wanted("wgmma")) fence<<<1, 128>>>();
    for (int i = 0; i < 2 && wanted("array"); ++i) cudaFreeArray(nullptr);
    cudaDeviceSynchronize();
    cudaError_t status = cudaGetLastError();
    puts(cudaGetErrorName(status));
    return status != cudaSuccess;
}
