// Copies with a shape, memory of the host's that kernels use in place, and memory that they should not use.
#include "modes.h"
#include <csetjmp>
#include <csignal>
#include <sys/mman.h>
#include <unistd.h>
#include <vector>

static void shaped() {
    constexpr int kSide = 16;
    static unsigned host[kSide][kSide][kSide];
    for (int i = 0; i < kSide * kSide * kSide; ++i) host[i / kCount][i / kSide % kSide][i % kSide] = i;
    unsigned *plane, *result = zeroed();
    size_t pitch, row = sizeof(host[0][0]);
    CHECK(cudaMallocPitch(&plane, &pitch, kBytes, kSide));
    CHECK(cudaMemset2D(plane, pitch, 3, kBytes, kSide));
    CHECK(cudaMemcpy2D(plane + 5, pitch, host[2], row, row / 2, kSide, cudaMemcpyHostToDevice));
    mix<<<1, kCount>>>(result, plane + 3 * pitch / sizeof(unsigned), 1);
    CHECK(cudaMemcpy2DAsync(result, row, plane + 2, pitch, row / 2, kSide, cudaMemcpyDeviceToDevice));

    cudaPitchedPtr box;
    cudaExtent whole = make_cudaExtent(kBytes, kSide, kSide);
    CHECK(cudaMalloc3D(&box, whole));
    CHECK(cudaMemset3D(box, 1, whole));
    cudaMemcpy3DParms in = {}, out = {};
    in.srcPtr = out.dstPtr = make_cudaPitchedPtr(host, row, row, kSide);
    in.dstPtr = out.srcPtr = box;
    in.srcPos = make_cudaPos(4, 2, 3), in.dstPos = make_cudaPos(8, 0, 0), out.dstPos = make_cudaPos(0, 1, 1);
    in.extent = out.extent = make_cudaExtent(row / 2, 5, 7);
    in.kind = out.kind = cudaMemcpyDefault;
    CHECK(cudaMemcpy3D(&in));
    mix<<<1, kCount>>>((unsigned *)box.ptr, result, 2);
    CHECK(cudaMemcpy3D(&out));
    CHECK(cudaMemcpy(result, host[1], kBytes, cudaMemcpyHostToDevice));
    print_digest("shaped", result);
}

#if CUDART_VERSION >= 13000
static void batched() {
    unsigned *a = zeroed(), *b = zeroed(), *c = zeroed(), *pinned;
    cudaStream_t stream;
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaMallocHost(&pinned, 2 * kBytes));
    for (int i = 0; i < 2 * kCount; ++i) pinned[i] = 7 * i;
    mix<<<1, kCount, 0, stream>>>(a, a, 1);
    void *to[] = {b, c, pinned + kCount};
    const void *from[] = {pinned, a, a};
    size_t sizes[] = {kBytes, kBytes / 2, kBytes}, first = 0;
    cudaMemcpyAttributes attributes = {cudaMemcpySrcAccessOrderStream};
    CHECK(cudaMemcpyBatchAsync(to, from, sizes, 3, &attributes, &first, 1, stream));
    mix<<<1, kCount, 0, stream>>>(c, b, 2);
    print_digest("device", c);
    print_digest("host", pinned + kCount);
}
#endif

// A freed allocation is handed out again in its stream, with no wait, and keeps what it held.
static void pools() {
    cudaStream_t stream;
    cudaMemPool_t pool;
    cudaMemPoolProps properties = {cudaMemAllocationTypePinned, cudaMemHandleTypeNone, {cudaMemLocationTypeDevice, 0}};
    unsigned long long kept = 1ull << 30;
    unsigned *result = zeroed(), *first, *again;
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaMemPoolCreate(&pool, &properties));
    for (int round = 0; round < 4; ++round) {
        if (round == 2) CHECK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept));
        CHECK(cudaMallocFromPoolAsync(&first, kBytes, pool, stream));
        CHECK(cudaMemsetAsync(first, round, kBytes, stream));
        mix<<<1, kCount, 0, stream>>>(first, result, 1);
        CHECK(cudaFreeAsync(first, stream));
        CHECK(cudaMallocFromPoolAsync(&again, kBytes, pool, stream));
        REQUIRE(again == first);
        mix<<<1, kCount, 0, stream>>>(result, again, 2);
        CHECK(cudaFreeAsync(again, stream));
        print_digest("pooled", result);
    }
    CHECK(cudaMemPoolTrimTo(pool, 0));
    CHECK(cudaMemPoolDestroy(pool));
}

// The host changes `values` before each of several launches.
template <class Launch> void feed(unsigned *values, Launch launch) {
    unsigned *result = zeroed();
    for (int round = 0; round < 4; ++round) {
        for (int i = round; i < kCount; i += 2) values[i] = round * i + 1;
        launch(result);
        CHECK(cudaDeviceSynchronize());
    }
    print_digest("fed", result);
}

__global__ void follow(unsigned *to, unsigned *const *stored) {
    to[threadIdx.x] = to[threadIdx.x] * 31 + (*stored)[threadIdx.x]++;
}

__global__ void store(unsigned **stored, unsigned *values) { *stored = values; }

// The pointer is the first of `count`, which the host copies. If that is 0, a kernel stores it.
static void stored_pointer(size_t count) {
    unsigned *values, **stored = zeroed<unsigned *>(count + 1);
    CHECK(cudaHostAlloc(&values, kBytes, cudaHostAllocMapped));
    memset(values, 0, kBytes);
    std::vector<unsigned *> table(count, values);
    if (count > 0) CHECK(cudaMemcpy(stored, table.data(), count * sizeof(values), cudaMemcpyHostToDevice));
    else store<<<1, 1>>>(stored, values);
    CHECK(cudaDeviceSynchronize());
    feed(values, [&](unsigned *result) { follow<<<1, kCount>>>(result, stored); });
}

static void large() {
    unsigned *all;
    CHECK(cudaHostAlloc(&all, 80 << 20, cudaHostAllocMapped));
    unsigned *values = all + (70 << 20) / sizeof(unsigned);
    memset(values, 0, kBytes);
    feed(values, [&](unsigned *result) { mix<<<1, kCount>>>(result, values, 1); });
}

static void *map_pages(size_t size, int protection) {
    return mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void registered() {
    unsigned *values = (unsigned *)map_pages(1 << 16, PROT_READ | PROT_WRITE), *on_device;
    int ends[2];
    CHECK(pipe(ends));
    CHECK(cudaHostRegister(values, 1 << 16, cudaHostRegisterMapped));
    CHECK(cudaHostGetDevicePointer(&on_device, values, 0));
    feed(values, [&](unsigned *result) {
        mix<<<1, kCount>>>(result, on_device, 1);
        CHECK(cudaDeviceSynchronize());
        REQUIRE(write(ends[1], "by a system call", 16) == 16 && read(ends[0], values + 9, 16) == 16);
        mix<<<1, kCount>>>(result, on_device, 2);
    });
    CHECK(cudaHostUnregister(values));
}

static void own_handler() {
    static sigjmp_buf recovery;
    signal(SIGSEGV, [](int) { siglongjmp(recovery, 1); });
    auto *forbidden = (volatile int *)map_pages(4096, PROT_NONE);
    unsigned *values;
    CHECK(cudaMallocHost(&values, kBytes));
    memset(values, 0, kBytes);
    feed(values, [&](unsigned *result) {
        mix<<<1, kCount>>>(result, values, 1);
        if (sigsetjmp(recovery, 1)) puts("caught");
        else *forbidden = 1;
    });
}

// What it reads is not defined, so it prints only what does not depend on that.
static void unset() {
    unsigned *result = zeroed(), *reused, *fresh;
    CHECK(cudaMalloc(&reused, kBytes));
    CHECK(cudaMemset(reused, 0x5a, kBytes));
    CHECK(cudaFree(reused));
    CHECK(cudaMalloc(&reused, kBytes));
    CHECK(cudaMalloc(&fresh, 8 << 20));
    mix<<<1, kCount>>>(result, reused, 1);
    mix<<<1, kCount>>>(result, fresh + (1 << 20), 2);
    unsigned seen[kCount];
    CHECK(cudaMemcpy(seen, result, kBytes, cudaMemcpyDeviceToHost));
    puts("read");
}

// 100 bytes are asked for and 1,024 are written, across the padding and into the next allocation.
static void overrun() {
    unsigned *result = zeroed(), *small = zeroed(25), *neighbour = zeroed();
    REQUIRE(neighbour > small && neighbour < small + kCount);
    mix<<<1, kCount>>>(result, result, 1);
    mix<<<1, kCount>>>(small, result, 2);
    print_digest("neighbour", neighbour);
    mix<<<1, kCount>>>(small, result, 3);
    print_digest("neighbour", neighbour);
}

__global__ void peek(unsigned *to, const unsigned *from, bool reads) { to[threadIdx.x] = reads ? *from : 1; }

// The kernel is given memory from malloc. It reads it only on a device that cannot, and so faults.
static void pageable() {
    int is_readable;
    CHECK(cudaDeviceGetAttribute(&is_readable, cudaDevAttrPageableMemoryAccess, 0));
    peek<<<1, kCount>>>(zeroed(), (unsigned *)calloc(kCount, sizeof(unsigned)), !is_readable);
    puts(cudaGetErrorName(cudaDeviceSynchronize()));
}

int main(int, char **given) {
    return run_mode(given, {{"shaped", shaped}, {"pools", pools},
#if CUDART_VERSION >= 13000
                            {"batched", batched},
#endif
                            {"stored-pointer", [] { stored_pointer(1); }},
                            {"long-table", [] { stored_pointer(20000); }},
                            {"kept-pointer", [] { stored_pointer(0); }},
                            {"large", large}, {"registered", registered},
                            {"own-handler", own_handler}, {"unset", unset}, {"overrun", overrun},
                            {"pageable", pageable}});
}
