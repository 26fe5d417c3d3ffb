// Names that mean different things in different places, base classes, and text.
struct Mass { int mass; };
struct Charge { int charge; };
struct Ion : Mass, Charge { int state; };

__device__ int rate = 1;
__device__ char tag[] = "hello";
namespace fine { __constant__ int step = 2; __device__ int rate = 3; enum { kOrder = 4 }; struct Cell { int value; }; }
namespace coarse { __constant__ int step = 5; enum { kOrder = 6 }; struct Cell { long value; }; }

__device__ __noinline__ int first() {
    __shared__ int slot;
    slot = 11;
    return slot;
}

__device__ __noinline__ int second() {
    __shared__ int slot;
    slot = 22;
    return slot;  // SECOND
}

namespace fine {
__device__ __noinline__ int read() {
    auto order = kOrder;
    Cell cell = {order};
    return step + rate + cell.value + first() + second();  // FINE
}
}

namespace coarse {
template <class T> __global__ void read(T *out) {
    auto order = kOrder;
    Cell cell = {order};
    *out += step + rate + cell.value;  // COARSE
}
}

__global__ void begin(int *out) {
    Ion ion, *whole = &ion;
    ion.mass = 7, ion.charge = 8, ion.state = 9;
    Charge *part = whole;
    const char *word = "short";
    struct { unsigned low : 5; } flags = {17};
    *out = fine::read() + flags.low + part->charge + word[0] + tag[0];  // BEGIN
}

__device__ __noinline__ int odd_one() {
    int own = 100 + threadIdx.x;
    return own;  // ODD
}

__global__ void parted(int *out) {
    int own = 200 + threadIdx.x;
    if (threadIdx.x % 2) own += odd_one();
    atomicAdd(out, own);
}

int main() {
    int *out;
    cudaMalloc(&out, sizeof *out);
    begin<<<1, 1>>>(out);
    coarse::read<<<1, 1>>>(out);  // LAUNCH
    parted<<<1, 2>>>(out);
    return cudaDeviceSynchronize();
}
