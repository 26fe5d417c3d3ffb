// Names that hide others: constants, which nvcc leaves out of its debug information, and members.
#include <cuda_runtime.h>

__device__ int width = 1, depth = 2, lanes = 3, rounds = 4, tile = 5, plain = 6, level = 7, shade = 8;

template <int depth, class T = int>
__device__ __noinline__ int constants(int seed) {
    seed += rounds;  // BEFORE
    constexpr int first = 9, width = 10;
    {
        const int plain = 60;
        seed += plain;
    }
    enum { rounds = 40 };
    const int sum = seed + first + width * plain;  // const int plain = 0;
    return sum + depth + rounds;  // AFTER
}

template <int lanes> struct Tiles {
    __device__ __noinline__ int inside(int seed) {
        return seed + lanes + tile;  // INSIDE
    }
    __device__ int outside(int seed);
    static constexpr int tile = 50;
};

template <int count> __device__ __noinline__ int Tiles<count>::outside(int seed) {
    return seed + tile + lanes;  // OUTSIDE
}

namespace tuned {
constexpr int level = 70;
}

namespace tuned {
__device__ __noinline__ int read(int seed) {
    return seed + level;  // TUNED
}
}

__global__ void hidden(int *out) {
    Tiles<30> tiles;
    *out = constants<20>(*out) + tiles.inside(1) + tiles.outside(2) + tuned::read(3);
    *out += width + depth + lanes + rounds + tile + plain + level + shade;  // KERNEL
}

struct Odd {
    int own;
    __device__ __noinline__ int get() {
        return own + shade;  // MEMBER
    }
};

struct Even {
    int own, shade;
    __device__ __noinline__ int get() {
        Odd odd = {100 + (int)threadIdx.x};
        if (threadIdx.x % 2) own += odd.get();
        return own + shade;
    }
};

__global__ void members(int *out) {
    Even even = {200 + (int)threadIdx.x, 80};
    atomicAdd(out, even.get());
}

int main() {
    int *out;
    cudaMalloc(&out, sizeof *out);
    cudaMemset(out, 0, sizeof *out);
    hidden<<<1, 1>>>(out);
    members<<<1, 2>>>(out);
    return cudaDeviceSynchronize();
}
