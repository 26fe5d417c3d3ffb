// For stepping: structures, classes, inheritance, references, enumerations and bit fields.
#include <cuda_runtime.h>

enum Phase { SOLID, LIQUID = 4, GAS };
enum class Axis : unsigned char { X, Y };

struct Point {
    float x, y;
};

struct Flags {
    unsigned hot : 1;
    int charge : 4;
};

class Body {
  public:
    __device__ Body(Point at, int id) : at(at), id(id) {}
    __device__ void shift(Axis axis, float by) {
        float &side = axis == Axis::X ? at.x : at.y;
        side += by;
    }

  protected:
    Point at;
    int id;
};

struct Particle : Body {
    Phase phase;
    __device__ Particle(const Point &at, int id) : Body(at, id), phase(SOLID) {}
    __device__ float height() const {
        return at.y * id;
    }
};

__device__ void melt(Particle &particle, const Flags &flags) {
    if (flags.hot)
        particle.phase = LIQUID;
}

__global__ void walk(float *out, Point origin) {
    int id = threadIdx.x + 3;
    Flags flags = {1, -2};
    Particle particle(origin, id);
    particle.shift(Axis::Y, 0.5f);
    melt(particle, flags);
    Phase phase = particle.phase;
    out[threadIdx.x] = particle.height() + phase;
}

int main() {
    float *out;
    cudaMalloc(&out, 4 * sizeof(float));
    walk<<<1, 4>>>(out, Point{1.5f, -2.0f});
    return cudaDeviceSynchronize();
}
