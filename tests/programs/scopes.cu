// Names that mean different things in different places, base classes, and text.
struct Mass { int mass; };
struct Charge { int charge; };
struct Ion : Mass, Charge { int state; };

__device__ int rate = 1;
__device__ char tag[] = "hello";
namespace fine { __constant__ int step = 2; __device__ int rate = 3; enum { kOrder = 4 }; }
namespace coarse { __constant__ int step = 5; enum { kOrder = 6 }; }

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
    return step + rate + order + first() + second();  // FINE
}
}

namespace coarse {
template <class T> __global__ void read(T *out) {
    auto order = kOrder;
    *out += step + rate + order;  // COARSE
}
}

__global__ void begin(int *out) {
    Ion ion, *whole = &ion;
    ion.mass = 7, ion.charge = 8, ion.state = 9;
    Charge *part = whole;
    const char *word = "short";
    *out = fine::read() + part->charge + word[0] + tag[0];  // BEGIN
}

int main() {
    int *out;
    cudaMalloc(&out, sizeof *out);
    begin<<<1, 1>>>(out);
    coarse::read<<<1, 1>>>(out);  // LAUNCH
    return cudaDeviceSynchronize();
}
