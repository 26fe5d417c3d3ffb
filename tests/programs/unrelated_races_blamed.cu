// A deterministic run that fails its own check because a grid is rounded down, so nothing refills cell 256.
// It also has an old warp-synchronous reduction, whose races have no part in that.
// Truth (model-labelled): drain#100, block 2, thread 0 stores 256 to the flag at line 7.
// The host reads the flag from pinned memory.
#include <cstdio>
__global__ void refill(float *v, int n) { int i = blockIdx.x * 128 + threadIdx.x; if (i < n) v[i] = 1; }
__global__ void drain(float *v, int n, int *bad) { int i = blockIdx.x * 128 + threadIdx.x; if (i < n && (v[i] -= 0.01f) < -1) *bad = i; }
__global__ void least(const float *v, float *out) {
    __shared__ volatile float s[32];
    int t = threadIdx.x;
    s[t] = v[t];
    if (t < 16) s[t] = fminf(s[t], s[t + 16]);
    if (t < 8) s[t] = fminf(s[t], s[t + 8]);
    if (t == 0) *out = s[0];
}
int main() {
    int n = 257, *bad;
    float *v, *out;
    cudaMalloc(&v, 4 * n), cudaMalloc(&out, 4), cudaMallocHost(&bad, 4), cudaMemset(v, 0, 4 * n), *bad = -1;
    for (int s = 0; s < 200; s++) {
        refill<<<n / 128, 128>>>(v, n), drain<<<(n + 127) / 128, 128>>>(v, n, bad), least<<<1, 32>>>(v, out), cudaDeviceSynchronize();
        if (*bad >= 0) return printf("cell %d is empty at step %d\n", *bad, s), 1;
    }
}
