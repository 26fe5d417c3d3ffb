// Several contexts, devices and processes, and calls that only the driver has. Link it with -lcuda.
#include "modes.h"
#include <cuda.h>
#include <sys/wait.h>
#include <unistd.h>

static void two_contexts() {
    CUcontext contexts[2];
    unsigned *values[2], *copies[2];
    CHECK(cuInit(0));
    for (int i = 0; i < 2; ++i) {
#if CUDA_VERSION >= 13000
        CHECK(cuCtxCreate(&contexts[i], nullptr, 0, 0));
#else
        CHECK(cuCtxCreate(&contexts[i], 0, 0));
#endif
        values[i] = zeroed(), copies[i] = zeroed();
    }
    for (int round = 0; round < 6; ++round) {
        int own = round % 2, other = 1 - own;
        CHECK(cuCtxSetCurrent(contexts[own]));
        CHECK(cuMemcpyPeer((CUdeviceptr)copies[own], contexts[own], (CUdeviceptr)values[other], contexts[other], kBytes));
        mix<<<1, kCount>>>(values[own], copies[own], round);
        print_digest("mixed", values[own]);
    }
    CHECK(cuCtxDestroy(contexts[0]));
    mix<<<1, kCount>>>(values[1], values[1], 9);
    print_digest("alone", values[1]);
}

// Each device takes its neighbour's values, first by a copy and then in place.
static void devices() {
    int count;
    unsigned *values[8], *copies[8];
    CHECK(cudaGetDeviceCount(&count));
    REQUIRE(count >= 2 && count <= 8);
    for (int own = 0; own < count; ++own) {
        CHECK(cudaSetDevice(own));
        values[own] = zeroed(), copies[own] = zeroed();
    }
    for (int round = 0; round < 2 * count; ++round) {
        int own = round % count, other = (own + count - 1) % count;
        CHECK(cudaSetDevice(own));
        if (round < count) CHECK(cudaMemcpyPeer(copies[own], own, values[other], other, kBytes));
        else CHECK(cudaDeviceEnablePeerAccess(other, 0));
        mix<<<1, kCount>>>(values[own], round < count ? copies[own] : values[other], round);
        print_digest("mixed", values[own]);
    }
}

// Each wait is queued before the write that ends it.
static void memory_operations() {
    unsigned *a = zeroed(), *b = zeroed();
    CUdeviceptr flag = (CUdeviceptr)zeroed();
    cudaStream_t waiter, writer;
    CHECK(cudaStreamCreateWithFlags(&waiter, cudaStreamNonBlocking));
    CHECK(cudaStreamCreateWithFlags(&writer, cudaStreamNonBlocking));
    // Loading a kernel waits for every stream, so it is loaded before any stream waits.
    mix<<<1, kCount>>>(a, a, 0);
    CHECK(cudaDeviceSynchronize());
    for (unsigned round = 1; round <= 3; ++round) {
        CHECK(cuStreamWaitValue32(waiter, flag, round, CU_STREAM_WAIT_VALUE_GEQ));
        mix<<<1, kCount, 0, waiter>>>(a, b, round);
        mix<<<1, kCount, 0, writer>>>(b, b, round);
        CHECK(cuStreamWriteValue64(writer, (CUdeviceptr)(b + 2), 0x1122334455667788 * round, 0));
        CUstreamBatchMemOpParams write = {CU_STREAM_MEM_OP_WRITE_VALUE_32};
        write.writeValue.address = flag, write.writeValue.value = round;
        if (round == 2) CHECK(cuStreamBatchMemOp(writer, 1, &write, 0));
        else CHECK(cuStreamWriteValue32(writer, flag, round, 0));
        print_digest("ordered", a);
    }
}

// One piece of memory at two addresses.
static void aliases() {
    constexpr size_t kSize = 2 << 20;
    unsigned *result = zeroed();
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, {}, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle memory;
    CUdeviceptr start;
    CHECK(cuMemCreate(&memory, kSize, &properties, 0));
    CHECK(cuMemAddressReserve(&start, 2 * kSize, 0, 0, 0));
    for (size_t offset : {size_t(0), kSize}) CHECK(cuMemMap(start + offset, kSize, 0, memory, 0));
    CHECK(cuMemSetAccess(start, 2 * kSize, &access, 1));
    CHECK(cuMemsetD8(start, 1, kBytes));
    for (int round = 0; round < 4; ++round) {
        mix<<<1, kCount>>>((unsigned *)(start + round % 2 * kSize), result, round);
        mix<<<1, kCount>>>(result, (unsigned *)(start + (round + 1) % 2 * kSize), round);
    }
    print_digest("aliased", result);
    CHECK(cuMemUnmap(start, 2 * kSize));
}

static void work() {
    static unsigned *values = zeroed();
    mix<<<1, kCount>>>(values, values, 1);
    print_digest("worked", values);
}

static void in_child(void (*run)()) {
    int status;
    if (fork() == 0) run(), exit(0);
    REQUIRE(wait(&status) > 0 && status == 0);
}

// No child uses the GPU.
static void forks() {
    in_child([] {});
    work();
    in_child([] { _exit(0); });
    in_child([] { execlp("true", "true", nullptr), _exit(1); });
    work();
}

// Three programs use the GPU: a child, this one, and the one that it becomes.
static void execs() {
    in_child(work);
    work();
    execl(arguments[0], arguments[0], "work", nullptr);
    exit(1);
}

// After more input than a container's /dev/shm holds, lists what this process and its parent have there.
static void shared_memory() {
    constexpr size_t kSize = 96 << 20;
    auto *input = (unsigned *)malloc(kSize), *values = zeroed(kSize / sizeof(unsigned));
    for (size_t i = 0; i < kSize / sizeof(unsigned); ++i) input[i] = i;
    CHECK(cudaMemcpy(values, input, kSize, cudaMemcpyHostToDevice));
    work();
    for (int process : {getpid(), getppid()}) {
        char command[100];
        snprintf(command, sizeof(command), "cd /proc/%d && (cat maps; ls -l fd) | grep -c /dev/shm", process);
        REQUIRE(system(command) >= 0);
    }
}

extern "C" CUresult cuGraphicsGLRegisterBuffer(CUgraphicsResource *, unsigned buffer, unsigned flags);

// There is no OpenGL context, so the driver refuses.
static void graphics() {
    CUgraphicsResource resource;
    work();
    REQUIRE(cuGraphicsGLRegisterBuffer(&resource, 1, 0) != CUDA_SUCCESS);
    work();
}

#if CUDA_VERSION >= 13000
// rewarp does not record this kind of copy, and the second launch depends on it.
static void unsupported() {
    unsigned *a = zeroed(), *b = zeroed();
    cudaStream_t stream;
    CHECK(cudaStreamCreate(&stream));
    mix<<<1, kCount>>>(a, a, 1);
    print_digest("before", a);
    CUDA_MEMCPY3D_BATCH_OP copy = {{CU_MEMCPY_OPERAND_TYPE_POINTER}, {CU_MEMCPY_OPERAND_TYPE_POINTER}, {kBytes, 1, 1},
                                   CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    copy.src.op.ptr.ptr = (CUdeviceptr)a, copy.dst.op.ptr.ptr = (CUdeviceptr)b;
    CHECK(cuMemcpy3DBatchAsync(1, &copy, 0, stream));
    mix<<<1, kCount, 0, stream>>>(a, b, 2);
    print_digest("after", a);
}
#endif

int main(int, char **given) {
    return run_mode(given, {{"two-contexts", two_contexts}, {"devices", devices},
                            {"memory-operations", memory_operations}, {"aliases", aliases}, {"work", work}, {"fork", forks},
#if CUDA_VERSION >= 13000
                            {"unsupported", unsupported},
#endif
                            {"exec", execs}, {"shared-memory", shared_memory}, {"graphics", graphics}});
}
