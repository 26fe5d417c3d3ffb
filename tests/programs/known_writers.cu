// Writes to memory in random ways, and keeps its own account of who last wrote each byte.
//   known_writers SEED   prints "ADDRESS SIZE WRITER" for some words, as they are before the last launch
//   known_writers far    prints the same for one word, which 100,000 launches that store beside it leave alone
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <cuda_runtime.h>
#include <map>
#include <random>
#include <string>

#define CHECK(call) check((call), __LINE__)
static void check(cudaError_t status, int line) {
    if (status != cudaSuccess) printf("unexpected error, line %d: %s\n", line, cudaGetErrorString(status)), exit(2);
}

constexpr int kBytes = 256, kBlocks = 3, kThreads = 40, kOperations = 90, kQuestions = 14, kFar = 100000;

enum Way { kByte, kShort, kWord, kLong, kVector, kSame, kAddZero, kExchange, kAndBack, kWays };
constexpr int kSizes[kWays] = {1, 2, 4, 8, 16, 4, 4, 8, 4};

// The address comes in two parts, so that no parameter points into the buffer.
__global__ void store(size_t high, size_t low, Way way, int block, int thread, unsigned value) {
    if (blockIdx.x != block || threadIdx.x != thread) return;
    char *place = (char *)(high << 24 | low);
    volatile unsigned *word = (unsigned *)place;
    if (way == kByte) *place = value;
    if (way == kShort) *(short *)place = value;
    if (way == kWord) *word = value;
    if (way == kLong) *(size_t *)place = value * 0x100000001ull;
    if (way == kVector) *(uint4 *)place = make_uint4(value, value + 1, value + 2, value + 3);
    if (way == kSame) *word = *word;
    if (way == kAddZero) atomicAdd((unsigned *)place, 0);
    if (way == kExchange) atomicExch((unsigned long long *)place, value);
    if (way == kAndBack) {
        unsigned old = *word;
        *word = ~old;
        *word = old;
    }
}

// Each thread writes over the word of the one before it, and a barrier keeps them in order.
__global__ void relay(unsigned *word, int last) {
    for (int turn = 0; turn <= last; ++turn) {
        if (threadIdx.x == turn) *(volatile unsigned *)word = 7;
        __syncthreads();
    }
}

__global__ void look(const char *buffer, int *sum) { atomicAdd(sum, buffer[threadIdx.x]); }

struct Account {
    struct Entry {
        int time;
        std::string writer;
    };
    std::map<char *, Entry> bytes;
    int time = 0, launches = 0;

    void note(char *start, int size, const std::string &writer) {
        ++time;
        for (int i = 0; i < size; ++i) bytes[start + i] = {time, writer};
    }
    void event(char *start, int size, const char *what) {
        note(start, size, std::string(what) + "*before launch " + std::to_string(launches));
    }
    void launch(char *start, int size, int block, int thread) {
        char text[99];
        snprintf(text, sizeof text, "launch %d *block (%d,0,0) thread (%d,0,0)", launches++, block, thread);
        note(start, size, text);
    }
    void print(char *start, int size) {
        const Entry *last = &bytes[start];
        for (int i = 1; i < size; ++i)
            if (bytes[start + i].time > last->time) last = &bytes[start + i];
        printf("%p %d %s\n", start, size, last->writer.c_str());
    }
};

int main(int argc, char **argv) {
    bool is_far = argc > 1 && !strcmp(argv[1], "far");
    std::mt19937 random(argc > 1 ? atoi(argv[1]) : 0);
    auto below = [&](int limit) { return int(random() % limit); };
    Account account;
    cudaStream_t stream;
    char *buffers[2];
    int *sum;
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaMalloc(&sum, sizeof(int)));
    CHECK(cudaMalloc(&buffers[0], kBytes));
    CHECK(cudaMallocAsync(&buffers[1], kBytes, stream));
    for (char *buffer : buffers) account.event(buffer, kBytes, "the allocation");

    auto place = [&](int size) { return buffers[below(2)] + below(kBytes / size) * size; };
    auto store_at = [&](char *to, Way way) {
        int block = below(kBlocks), thread = below(kThreads);
        store<<<kBlocks, kThreads, 0, stream>>>((size_t)to >> 24, (size_t)to & 0xffffff, way, block, thread, below(3));
        account.launch(to, kSizes[way], block, thread);
    };
    auto store_somewhere = [&] {
        Way way = Way(below(kWays));
        store_at(place(kSizes[way]), way);
    };
    auto fill = [&] {
        char *to = place(16) + below(8);
        int size = 1 + below(8);
        CHECK(cudaMemsetAsync(to, below(2), size, stream));
        account.event(to, size, "a memset");
    };

    if (is_far) {
        store_at(buffers[0], kWord);
        store_at(buffers[0], kSame);
        for (int i = 0; i < kFar; ++i) store_at(buffers[0] + 4, kWord);
    }
    for (int operation = 0; operation < kOperations && !is_far; ++operation) {
        int size = 1 + below(12), kind = below(24), last = below(kThreads);
        char *to = place(16) + below(4), *from = place(16), host[16] = {char(below(2))};
        if (kind < 10) store_somewhere();
        else if (kind < 12) fill();
        else if (kind < 14) {
            CHECK(cudaMemcpyAsync(to, host, size, cudaMemcpyHostToDevice, stream));
            account.event(to, size, "a copy from the host");
        } else if (kind < 16 && abs(to - from) > 16) {
            CHECK(cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream));
            account.event(to, size, "a copy on the device");
        } else if (kind == 16) {
            to = buffers[0] + below(24);
            CHECK(cudaMemset2DAsync(to, 64, 0, 5, 3, stream));
            for (int row = 0; row < 3; ++row) account.event(to + 64 * row, 5, "a memset");
        } else if (kind == 17 && below(2)) {
            CHECK(cudaFreeAsync(buffers[1], stream));
            CHECK(cudaMallocAsync(&buffers[1], kBytes, stream));
            account.event(buffers[1], kBytes, "the allocation");
        } else if (kind == 18 || kind == 19) {
            cudaGraph_t graph;
            cudaGraphExec_t runnable;
            CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
            store_somewhere(), fill(), store_somewhere();
            CHECK(cudaStreamEndCapture(stream, &graph));
            CHECK(cudaGraphInstantiate(&runnable, graph, 0));
            CHECK(cudaGraphLaunch(runnable, stream));
        } else if (kind == 20) {
            relay<<<1, kThreads, 0, stream>>>((unsigned *)from, last);
            account.launch(from, 4, 0, last);
        } else {
            look<<<1, kBytes, 0, stream>>>(buffers[below(2)], sum);
            ++account.launches;
        }
    }
    look<<<1, 1, 0, stream>>>(buffers[0], sum);
    CHECK(cudaStreamSynchronize(stream));
    if (is_far) account.print(buffers[0], 4);
    for (int question = 0; question < kQuestions && !is_far; ++question) {
        int size = 1 << below(4);
        account.print(place(size), size);
    }
    return 0;
}
