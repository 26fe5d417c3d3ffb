// Launches from known lines, inside NVTX ranges of every form. With a count, it times empty launches instead.
#include <nvtx3/nvToolsExt.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

__global__ void tick() {}

__attribute__((noinline)) void descend(int depth) {
    // Together these make GCC realign the stack, as some of cuBLAS's functions do.
    alignas(64) char aligned[64];
    asm volatile("" ::"r"(aligned), "r"(__builtin_alloca(1 + depth % 8)) : "memory");
    if (depth > 0) descend(depth - 1);
    else tick<<<1, 1>>>();  // DEEP
    asm volatile("");
}

int main(int argc, char** argv) {
    if (argc > 2) {
        int count = atoi(argv[1]), depth = atoi(argv[2]);
        descend(depth);
        auto start = std::chrono::steady_clock::now();
        for (int i = 0; i < count; i++) descend(depth);
        std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
        printf("%.2f us a launch\n", taken.count() / count);
        return cudaDeviceSynchronize();
    }
    tick<<<1, 1>>>();  // FIRST
    nvtxRangePushA("outer\x1b");
    for (int i = 0; i < 2; i++) descend(3);  // LOOP

    nvtxDomainHandle_t domain = nvtxDomainCreateA("solver");
    nvtxEventAttributes_t range = {};
    range.version = NVTX_VERSION;
    range.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
    range.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
    range.message.registered = nvtxDomainRegisterStringA(domain, "sweep");
    nvtxDomainRangePushEx(domain, &range);
    range.messageType = NVTX_MESSAGE_TYPE_UNICODE;
    range.message.unicode = L"wid\u00e9";
    nvtxRangePushEx(&range);
    descend(0);
    std::thread([] { descend(0); }).join();
    nvtxRangePop();
    nvtxRangePop();
    descend(0);
    nvtxDomainRangePop(domain);
    nvtxRangePop();  // One too many.

    for (int i = 0; i < 1000; i++) nvtxRangePushA("deep");
    for (int i = 0; i < 999; i++) nvtxRangePop();
    descend(1000);
    return cudaDeviceSynchronize();
}
