// No bug: it runs the kernel below through the driver API alone, from the image that argv[1] names, and
// prints "total 1488". Build the image with -ptx, -cubin or -fatbin, and the program with -cudart none.
#ifdef __CUDA_ARCH__
__device__ int total;
extern "C" __global__ void add_up(const int *values, int factor) { atomicAdd(&total, factor * values[threadIdx.x]); }
#else
#include <cstdio>
#include <cstdlib>
#include <cuda.h>
#include <dlfcn.h>

static decltype(&cuGetProcAddress) get_address;

static void *find(const char *name) {
    void *function = nullptr;
    get_address(name, &function, CUDA_VERSION, CU_GET_PROC_ADDRESS_DEFAULT, nullptr);
    return function;
}

static void check(CUresult status, const char *call) {
    const char *name;
    if (status == CUDA_SUCCESS) return;
    ((decltype(&cuGetErrorName))find("cuGetErrorName"))(status, &name);
    printf("FAIL: %s: %s\n", call, name), exit(1);
}

#define CALL(name, ...) check(((decltype(&name))find(#name))(__VA_ARGS__), #name)

int main(int, char **argv) {
    get_address = (decltype(get_address))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
    CUcontext context;
    CUmodule module;
    CUfunction kernel;
    CUdeviceptr values, total;
    CUmemGenericAllocationHandle memory;
    CALL(cuInit, 0);
    CALL(cuCtxCreate, &context, nullptr, 0, 0);
    CALL(cuModuleLoad, &module, argv[1]);
    CALL(cuModuleGetFunction, &kernel, module, "add_up");
    CALL(cuModuleGetGlobal, &total, nullptr, module, "total");

    const size_t size = 2 << 20;
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, {}, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CALL(cuMemAddressReserve, &values, size, 0, 0, 0);
    CALL(cuMemCreate, &memory, size, &properties, 0);
    CALL(cuMemMap, values, size, 0, memory, 0);
    CALL(cuMemSetAccess, values, size, &access, 1);

    int host[32], factor = 3, result;
    for (int i = 0; i < 32; ++i) host[i] = i;
    void *parameters[] = {&values, &factor};
    CALL(cuMemcpyHtoD, values, host, sizeof(host));
    CALL(cuLaunchKernel, kernel, 1, 1, 1, 32, 1, 1, 0, nullptr, parameters, nullptr);
    CALL(cuMemcpyDtoH, &result, total, sizeof(result));
    CALL(cuMemUnmap, values, size);
    CALL(cuCtxDestroy, context);
    printf("total %d\n", result);
}
#endif
