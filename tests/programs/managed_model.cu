// Threads do random things to managed memory, and the same to a plain copy, and compare the two. The argument is a seed.
// Each thread has streams, and slices that begin at any byte: of allocations of its own, and of some that all share.
// The host touches a slice only after it has waited for the work on it, so the program has no races.
#include "modes.h"
#include <algorithm>
#include <random>
#include <thread>
#include <unistd.h>
#include <utility>
#include <vector>

using Byte = unsigned char;
constexpr int kSteps = 60;

struct Slice {
    Byte *bytes;
    std::vector<Byte> model;
    cudaStream_t stream;
    bool is_busy = false;
};

__host__ __device__ Byte stirred(Byte own, Byte other, size_t at) { return own * 5 + other + at; }

// A disguised pointer is given with its bits inverted.
__global__ void stir(size_t to, size_t from, size_t disguise, size_t len, size_t stride) {
    Byte *own = (Byte *)(to ^ disguise), *other = (Byte *)(from ^ disguise);
    for (size_t at = threadIdx.x * stride; at < len; at += blockDim.x * stride) own[at] = stirred(own[at], other[at], at);
}

struct Flip {
    Byte *bytes;
    size_t len;
};

static void flip(void *given) {
    Flip *range = (Flip *)given;
    for (size_t at = 0; at < range->len; ++at) range->bytes[at] ^= 0x5a;
    delete range;
}

class Worker {
public:
    Worker(unsigned seed, std::vector<Slice> shared) : random(seed), slices(std::move(shared)) {}

    void run() {
        CHECK(pipe(ends));
        CHECK(cudaStreamCreateWithFlags(&streams[0], cudaStreamNonBlocking));
        CHECK(cudaEventCreate(&event));
        streams[1] = cudaStreamPerThread;
        slices.push_back(allocated()), slices.push_back(allocated());
        for (Slice &slice : slices) slice.stream = streams[below(2)], fill(slice);
        for (int step = 0; step < kSteps; ++step) act(slices[below(slices.size())]);
        for (Slice &slice : slices) wait(slice), REQUIRE(std::equal(slice.model.begin(), slice.model.end(), slice.bytes));
    }

private:
    size_t below(size_t bound) { return random() % bound; }

    Slice allocated() {
        Slice slice{nullptr, std::vector<Byte>(1 + below(below(8) ? 20'000 : 1'500'000))};
        CHECK(cudaMallocManaged(&slice.bytes, slice.model.size()));
        return slice;
    }

    void fill(Slice &slice) {
        std::fill(slice.model.begin(), slice.model.end(), below(256));
        std::copy(slice.model.begin(), slice.model.end(), slice.bytes);
    }

    void wait(Slice &slice) {
        if (!std::exchange(slice.is_busy, false)) return;
        switch (below(4)) {
        case 0: CHECK(cudaEventRecord(event, slice.stream)); return CHECK(cudaEventSynchronize(event));
        case 1: while (cudaStreamQuery(slice.stream) == cudaErrorNotReady) usleep(50); return;
        case 2: return CHECK(cudaDeviceSynchronize());
        default: return CHECK(cudaStreamSynchronize(slice.stream));
        }
    }

    void act(Slice &slice) {
        size_t start = below(slice.model.size()), len = 1 + below(std::min<size_t>(slice.model.size() - start, 30'000));
        Byte *bytes = slice.bytes + start, *model = slice.model.data() + start;
        size_t action = below(12);
        if (action < 6) return queue(action, slice, bytes, model, len);
        wait(slice);
        if (action == 6) {
            REQUIRE(!memcmp(bytes, model, len));
        } else if (action == 7) {
            for (size_t at = 0, stride = 1 + below(5000); at < len; at += stride) bytes[at] = model[at] = below(256);
        } else if (action == 8) {
            for (size_t at = 0; at < len; at += 3) bytes[at] += 1, model[at] += 1;
        } else if (action == 9) {
            std::vector<Byte> seen(len);
            REQUIRE(write(ends[1], bytes, len) == (ssize_t)len && read(ends[0], seen.data(), len) == (ssize_t)len);
            REQUIRE(!memcmp(seen.data(), model, len));
        } else if (action == 10) {
            std::reverse(model, model + len);
            REQUIRE(write(ends[1], model, len) == (ssize_t)len && read(ends[0], bytes, len) == (ssize_t)len);
        } else if (&slice == &slices.back()) {
            CHECK(cudaFree(slice.bytes));
            slice = allocated(), slice.stream = streams[below(2)], fill(slice);
        } else {
            slice.stream = streams[below(2)];
        }
    }

    void queue(size_t action, Slice &slice, Byte *bytes, Byte *model, size_t len) {
        Slice &other = slices[below(slices.size())];
        bool has_source = &other != &slice && other.stream == slice.stream && other.model.size() >= len;
        Byte *source = has_source ? other.bytes : bytes, *source_model = has_source ? other.model.data() : model;
        slice.is_busy = true, other.is_busy |= has_source;
        if (action < 3) {
            size_t disguise = action == 0 ? ~size_t(0) : 0, stride = 1 + below(40);
            stir<<<1, 64, 0, slice.stream>>>((size_t)bytes ^ disguise, (size_t)source ^ disguise, disguise, len, stride);
            for (size_t at = 0; at < len; at += stride) model[at] = stirred(model[at], source_model[at], at);
        } else if (action == 3 && has_source) {
            CHECK(cudaMemcpyAsync(bytes, source, len, cudaMemcpyDefault, slice.stream));
            memcpy(model, source_model, len);
        } else if (action == 4) {
            CHECK(cudaLaunchHostFunc(slice.stream, flip, new Flip{bytes, len}));
            flip(new Flip{model, len});
        } else {
            int value = below(256);
            CHECK(cudaMemsetAsync(bytes, value, len, slice.stream));
            memset(model, value, len);
        }
    }

    std::mt19937 random;
    std::vector<Slice> slices;
    cudaStream_t streams[2];
    cudaEvent_t event;
    int ends[2];
};

int main(int, char **given) {
    std::mt19937 random(atoi(given[1]));
    std::vector<std::vector<Slice>> shared(1 + random() % 3);
    for (size_t most : {700, 40'000}) {
        size_t each = 1 + random() % most;
        Byte *all;
        CHECK(cudaMallocManaged(&all, each * shared.size()));
        for (auto &slices : shared) slices.push_back({all, std::vector<Byte>(each)}), all += each;
    }
    // So that even a seed with no other launch has one to verify.
    stir<<<1, 1>>>(0, 0, 0, 0, 1);
    std::vector<std::thread> threads;
    for (auto &slices : shared) threads.emplace_back([seed = random(), &slices] { Worker(seed, slices).run(); });
    for (std::thread &thread : threads) thread.join();
    CHECK(cudaDeviceSynchronize());
    puts("ok");
}
