// Arrays, and the textures and surfaces that kernels reach them through.
#include "modes.h"

constexpr int kSide = 16, kDepth = 4;
static const cudaChannelFormatDesc kFormat = cudaCreateChannelDesc<float>();
static float *result;

enum Shape { kLinear, kFlat, kSolid, kLayered, kMipmapped };

__global__ void sample(float *to, cudaTextureObject_t texture, Shape shape) {
    int i = threadIdx.x;
    float x = (i % kSide + 0.3f) / kSide, y = (i / kSide + 0.8f) / kSide;
    to[i] = to[i] / 2 + (shape == kLinear    ? tex1Dfetch<float>(texture, i)
                         : shape == kFlat    ? tex2D<float>(texture, x, y)
                         : shape == kSolid   ? tex3D<float>(texture, x, y, x * y)
                         : shape == kLayered ? tex2DLayered<float>(texture, x, y, i % kDepth)
                                             : tex2DLod<float>(texture, x, y, i % 5 / 2.0f));
}

__global__ void brighten(cudaSurfaceObject_t surface) {
    int x = threadIdx.x % kSide * sizeof(float), y = threadIdx.x / kSide;
    surf2Dwrite(surf2Dread<float>(surface, x, y) * 1.5f + y, surface, x, y);
}

static float *texels(int seed) {
    static float values[kCount * kDepth];
    for (int i = 0; i < kCount * kDepth; ++i) values[i] = (i * 37 + seed) % 101;
    return values;
}

static void fill(cudaArray_t array, size_t side, size_t depth, int seed) {
    cudaMemcpy3DParms copy = {};
    copy.srcPtr = make_cudaPitchedPtr(texels(seed), side * sizeof(float), side, side);
    copy.dstArray = array, copy.extent = {side, side, depth}, copy.kind = cudaMemcpyHostToDevice;
    CHECK(cudaMemcpy3D(&copy));
}

static cudaResourceDesc filled_array(size_t depth, unsigned flags, int seed) {
    cudaResourceDesc resource = {cudaResourceTypeArray};
    CHECK(cudaMalloc3DArray(&resource.res.array.array, &kFormat, {kSide, kSide, depth}, flags));
    fill(resource.res.array.array, kSide, depth ? depth : 1, seed);
    return resource;
}

static cudaTextureObject_t texture_of(const cudaResourceDesc &resource) {
    cudaTextureDesc sampler = {};
    if (resource.resType != cudaResourceTypeLinear) {
        sampler.filterMode = sampler.mipmapFilterMode = cudaFilterModeLinear;
        sampler.addressMode[1] = cudaAddressModeMirror;
        sampler.normalizedCoords = 1, sampler.maxMipmapLevelClamp = 2;
    }
    cudaTextureObject_t texture;
    CHECK(cudaCreateTextureObject(&texture, &resource, &sampler, nullptr));
    return texture;
}

static void show(cudaTextureObject_t texture, Shape shape) {
    sample<<<1, kCount>>>(result, texture, shape);
    print_digest("sampled", result);
}

static void linear() {
    cudaResourceDesc line = {cudaResourceTypeLinear}, plane = {cudaResourceTypePitch2D};
    line.res.linear = {zeroed<float>(), kFormat, kBytes};
    CHECK(cudaMemcpy(line.res.linear.devPtr, texels(1), kBytes, cudaMemcpyHostToDevice));
    show(texture_of(line), kLinear);
    auto &it = plane.res.pitch2D = {nullptr, kFormat, kSide, kSide};
    size_t row = kSide * sizeof(float);
    CHECK(cudaMallocPitch(&it.devPtr, &it.pitchInBytes, row, kSide));
    CHECK(cudaMemcpy2D(it.devPtr, it.pitchInBytes, texels(2), row, row, kSide, cudaMemcpyHostToDevice));
    show(texture_of(plane), kFlat);
}

static void arrays() {
    show(texture_of(filled_array(0, 0, 1)), kFlat);
    show(texture_of(filled_array(kDepth, 0, 2)), kSolid);
    show(texture_of(filled_array(kDepth, cudaArrayLayered, 3)), kLayered);
}

static void mipmapped() {
    cudaResourceDesc resource = {cudaResourceTypeMipmappedArray};
    CHECK(cudaMallocMipmappedArray(&resource.res.mipmap.mipmap, &kFormat, {kSide, kSide, 0}, 3));
    for (int level = 0; level < 3; ++level) {
        cudaArray_t array;
        CHECK(cudaGetMipmappedArrayLevel(&array, resource.res.mipmap.mipmap, level));
        fill(array, kSide >> level, 1, level);
    }
    show(texture_of(resource), kMipmapped);
    CHECK(cudaFreeMipmappedArray(resource.res.mipmap.mipmap));
}

// Handles are reused, so a replay that starts late must give each the value that it had.
static void out_of_order() {
    cudaTextureObject_t textures[6];
    for (int i = 0; i < 6; ++i) textures[i] = texture_of(filled_array(0, 0, i));
    for (int i : {3, 0, 4}) CHECK(cudaDestroyTextureObject(textures[i]));
    show(textures[5], kFlat);
    for (int i : {0, 4}) textures[i] = texture_of(filled_array(0, 0, 10 + i));
    CHECK(cudaDestroyTextureObject(textures[1]));
    for (int i : {4, 2, 0, 5}) show(textures[i], kFlat);
}

// Textures come and go, each on a new array, as in a program that makes one for every frame.
static void frames() {
    for (int frame = 0; frame < 70; ++frame) {
        cudaResourceDesc resource = filled_array(frame % 3 ? 0 : kDepth, 0, frame);
        cudaTextureObject_t texture = texture_of(resource);
        sample<<<1, kCount>>>(result, texture, frame % 3 ? kFlat : kSolid);
        CHECK(cudaDeviceSynchronize());
        CHECK(cudaDestroyTextureObject(texture));
        CHECK(cudaFreeArray(resource.res.array.array));
    }
    show(texture_of(filled_array(0, 0, 1)), kFlat);
}

static void surfaces() {
    cudaResourceDesc resource = filled_array(0, cudaArraySurfaceLoadStore, 1), copy = filled_array(0, 0, 2);
    cudaSurfaceObject_t surface;
    CHECK(cudaCreateSurfaceObject(&surface, &resource));
    cudaTextureObject_t texture = texture_of(resource);
    for (int round = 0; round < 3; ++round) {
        brighten<<<1, kCount>>>(surface);
        show(texture, kFlat);
    }
    size_t row = kSide * sizeof(float);
    cudaArray_t from = resource.res.array.array, to = copy.res.array.array;
    CHECK(cudaMemcpy2DArrayToArray(to, 8, 1, from, 0, 3, row / 2, kSide / 2));
    CHECK(cudaMemcpy2DFromArray(result, row, to, 0, 0, row, kSide, cudaMemcpyDeviceToDevice));
    show(texture_of(copy), kFlat);
    CHECK(cudaDestroySurfaceObject(surface));
}

int main(int, char **given) {
    result = zeroed<float>();
    return run_mode(given, {{"linear", linear}, {"arrays", arrays}, {"mipmapped", mipmapped},
                            {"out-of-order", out_of_order}, {"frames", frames}, {"surfaces", surfaces}});
}
