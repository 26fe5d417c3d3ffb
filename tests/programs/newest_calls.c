// Calls that came with CUDA 13.1 and 13.2, found as a runtime finds them. A host function fills 2 rows of 2 numbers, which are
// copied to the device, doubled there, and copied back with a gap between the rows. DRIVER_HEADER is a cuda.h that has them.
#include DRIVER_HEADER
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static __typeof__(cuGetProcAddress) *get_address;

static void *find(const char *name) {
    void *function = NULL;
    get_address(name, &function, 13020, 0, NULL);
    if (!function) printf("FAIL: no %s\n", name), exit(1);
    return function;
}

#define CALL_AS(name, declared, ...) check(((__typeof__(declared) *)find(name))(__VA_ARGS__), name)
#define CALL(name, ...) CALL_AS(#name, name, __VA_ARGS__)
static void check(CUresult status, const char *name) {
    if (status != CUDA_SUCCESS) printf("FAIL: %s: status %d\n", name, status), exit(1);
}

static const char kDouble[] =
    ".version 7.0\n.target sm_75\n.address_size 64\n"
    ".visible .entry twice(.param .u64 numbers) {\n"
    "    .reg .b64 %at; .reg .b32 %x;\n"
    "    ld.param.u64 %at, [numbers]; mov.u32 %x, %tid.x; mad.wide.u32 %at, %x, 4, %at;\n"
    "    ld.u32 %x, [%at]; add.u32 %x, %x, %x; st.u32 [%at], %x; ret;\n"
    "}\n";

static void fill(void *data) {
    int *numbers = data;
    numbers[0] = 1, numbers[1] = 2, numbers[2] = 6, numbers[3] = 7;
}

int main(void) {
    get_address = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
    CUcontext context;
    CUmodule module;
    CUfunction twice;
    CUstream stream;
    CUdeviceptr numbers;
    int *given, results[2][3] = {{0}};
    CALL(cuInit, 0);
    CALL(cuDevicePrimaryCtxRetain, &context, 0);
    CALL(cuCtxSetCurrent, context);
    CALL(cuModuleLoadData, &module, kDouble);
    CALL(cuModuleGetFunction, &twice, module, "twice");
    CALL(cuStreamCreate, &stream, 0);
    CALL(cuMemAlloc, &numbers, 4 * sizeof(int));
    CALL(cuMemAllocHost, (void **)&given, 4 * sizeof(int));

    CUmemcpyAttributes in_order = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    CALL_AS("cuLaunchHostFunc", cuLaunchHostFunc_v2, stream, fill, given, 0);
    CALL(cuMemcpyWithAttributesAsync, numbers, (CUdeviceptr)given, 4 * sizeof(int), &in_order, stream);
    CALL(cuLaunchKernel, twice, 1, 1, 1, 4, 1, 1, 0, stream, (void *[]){&numbers}, NULL);
    CUDA_MEMCPY3D_BATCH_OP rows = {
        .src = {CU_MEMCPY_OPERAND_TYPE_POINTER, .op.ptr = {numbers}},
        .dst = {CU_MEMCPY_OPERAND_TYPE_POINTER, .op.ptr = {(CUdeviceptr)results, sizeof results[0]}},
        .extent = {2 * sizeof(int), 2, 1},
        .srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
    };
    CALL(cuMemcpy3DWithAttributesAsync, &rows, 0, stream);
    CALL(cuStreamSynchronize, stream);
    printf("%d %d %d %d\n", results[0][0], results[0][1], results[1][0], results[1][1]);
}
