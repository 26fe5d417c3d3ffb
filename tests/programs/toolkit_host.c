// A program for any shared CUDA runtime: toolkit_host FATBIN [LIMIT]. The fatbin has toolkit_kernels.cu, whose assert
// fails if LIMIT is under 930. NVIDIA's wheels of older toolkits have no nvcc, so this registers and launches the
// kernels as nvcc's host code does. It checks its own results.
#include <stdio.h>
#include <stdlib.h>

typedef struct { unsigned x, y, z; } dim3;
enum { kToDevice = 1, kToHost = 2, kAttachGlobal = 1, kRounds = 10, kFactor = 3 };

void **__cudaRegisterFatBinary(void *wrapper);
void __cudaRegisterFatBinaryEnd(void **image);
void __cudaUnregisterFatBinary(void **image);
char __cudaInitModule(void **image);
void __cudaRegisterFunction(void **image, void *stub, const char *symbol, const char *name, int threads, void *, void *,
                            void *, void *, void *);
void __cudaRegisterVar(void **image, void *shadow, const char *symbol, const char *name, int external, size_t size,
                       int constant, int global);
void __cudaRegisterManagedVar(void **image, void *pointer, const char *symbol, const char *name, int external,
                              size_t size, int constant, int global);
int cudaRuntimeGetVersion(int *version);
int cudaMalloc(void *pointer, size_t size);
int cudaMallocManaged(void *pointer, size_t size, unsigned flags);
int cudaMemcpyToSymbol(const void *symbol, const void *from, size_t size, size_t offset, int kind);
int cudaMemcpyFromSymbol(void *to, const void *symbol, size_t size, size_t offset, int kind);
int cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void **arguments, size_t shared, void *stream);
int cudaDeviceSynchronize(void);

#define CHECK(call) check(call, __LINE__)
static void check(int status, int line) {
    if (status != 0) printf("FAIL: line %d: status %d\n", line, status), exit(1);
}

// What stands for the kernels and variables on the host.
static char allocate, accumulate;
static unsigned launches, factor, *total;
static void **image;

static void unregister(void) { __cudaUnregisterFatBinary(image); }

static void register_image(const char *path) {
    static _Alignas(8) char fatbin[1 << 20];
    static struct { int magic, version; void *fatbin, *unused; } wrapper = {0x466243b1, 1, fatbin, NULL};
    FILE *file = fopen(path, "rb");
    CHECK(!file || !fread(fatbin, 1, sizeof fatbin, file) || !feof(file));
    image = __cudaRegisterFatBinary(&wrapper);
    __cudaRegisterFunction(image, &allocate, "allocate", "allocate", -1, 0, 0, 0, 0, 0);
    __cudaRegisterFunction(image, &accumulate, "accumulate", "accumulate", -1, 0, 0, 0, 0, 0);
    __cudaRegisterVar(image, &launches, "launches", "launches", 0, sizeof launches, 0, 0);
    __cudaRegisterVar(image, &factor, "factor", "factor", 0, sizeof factor, 1, 0);
    __cudaRegisterManagedVar(image, &total, "total", "total", 0, sizeof *total, 0, 0);
    __cudaRegisterFatBinaryEnd(image);
    atexit(unregister);
}

int main(int count, char **given) {
    CHECK(count < 2);
    register_image(given[1]);
    unsigned limit = count > 2 ? atoi(given[2]) : 930, value = kFactor, **slot, *sums;
    int version;
    CHECK(cudaRuntimeGetVersion(&version));
    CHECK(!__cudaInitModule(image) || *total != 1000);
    CHECK(cudaMemcpyToSymbol(&factor, &value, sizeof value, 0, kToDevice));
    CHECK(cudaMalloc(&slot, sizeof *slot));
    CHECK(cudaMallocManaged(&sums, 32 * sizeof *sums, kAttachGlobal));
    for (int lane = 0; lane < 32; ++lane) sums[lane] = 0;
    *total = 7;

    dim3 one = {1, 1, 1}, warp = {32, 1, 1};
    void *arguments[] = {&slot, &sums, &limit};
    CHECK(cudaLaunchKernel(&allocate, one, one, arguments, 0, NULL));
    for (int round = 0; round < kRounds; ++round) CHECK(cudaLaunchKernel(&accumulate, one, warp, arguments, 0, NULL));
    CHECK(cudaDeviceSynchronize());
    CHECK(cudaMemcpyFromSymbol(&value, &launches, sizeof value, 0, kToHost));
    CHECK(value != 1 + kRounds || sums[5] != 5 * kFactor * kRounds);
    CHECK(*total != 7 + 31 * kFactor * kRounds * (kRounds + 1) / 2);
    printf("runtime %d.%d ok\n", version / 1000, version % 1000 / 10);
}
