// Variables whose values take more than a look-up. Comments mark the lines that the tests stop on.
__device__ int hits = 10;

__global__ void tally(int *out, int n, bool given) {
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    atomicAdd(&count, 1);
    atomicAdd(&hits, 2);
    __syncthreads();
    bool both = true; // COUNTED
    both = both && n < 0;
    out[0] = both; // ASSIGNED
    given = !given;
    out[1] = given; // FLIPPED
    bool flag = n > 2;
    if (flag) out[2] = 1; // TESTED
    flag = !flag;
    if (n > 0) out[3] = 1; // UNLISTED
    out[4] = flag;
}

int main() {
    int *out;
    cudaMalloc(&out, 5 * sizeof(int));
    tally<<<1, 70>>>(out, 3, true);
    return cudaDeviceSynchronize();
}
