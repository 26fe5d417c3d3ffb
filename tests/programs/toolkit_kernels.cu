// The kernels of toolkit_host.c. They include no header, so that NVRTC of any version compiles them.
extern "C" {

__device__ unsigned launches;
__constant__ unsigned factor;
__managed__ unsigned total = 1000;

__global__ void allocate(unsigned **slot) {
    unsigned *block = (unsigned *)malloc(32 * sizeof(unsigned));
    for (unsigned i = 0; i < 32; ++i) block[i] = i * factor;
    *slot = block;
    launches += 1;
}

__global__ void accumulate(unsigned **slot, unsigned *sums, unsigned limit) {
    unsigned lane = threadIdx.x;
    unsigned sum = sums[lane] + (*slot)[lane];
    assert(sum <= limit);
    sums[lane] = sum;
    if (lane == 31) total += sum, launches += 1;
}
}
