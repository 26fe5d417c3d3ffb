// Long loops, for the benchmark and the checks of checkpoints: long_runs MODE KIB LENGTH.
// LENGTH is a number of steps, a time such as 20s, or "stdin": until the standard input is closed.
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <vector>

#include "modes.h"

constexpr size_t kPageWords = (64 << 10) / sizeof(unsigned);
static size_t words;

static double now() {
    return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

template <class Step> void repeat(Step step) {
    char *unit;
    const double length = strtod(arguments[3], &unit);
    CHECK(cudaDeviceSynchronize());
    printf("started %d\n", getpid()), fflush(stdout);
    const double began = now();
    pollfd input = {0, POLLIN};
    unsigned steps = 0;
    while (!*unit ? steps < length : unit[1] ? poll(&input, 1, 0) == 0 : now() - began < length) step(steps++);
    CHECK(cudaDeviceSynchronize());
    printf("steps %u\nseconds %.6f\nended %.6f\n", steps, now() - began, now());
}

__device__ unsigned scramble(unsigned long long x) {
    x = (x ^ x >> 31) * 0xd6e8feb86659fd93ull;
    return (x ^ x >> 29) * 0xd6e8feb86659fd93ull >> 32;
}

// No two pages are alike, and none compresses.
__global__ void randomise(unsigned *data, size_t count, unsigned seed) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        data[i] = scramble(i + data[i] + ((size_t)seed << 40) + 1);
    }
}

static void randomise_on(cudaStream_t stream, unsigned *data, size_t count, unsigned seed) {
    randomise<<<std::min<size_t>(4096, (count + 255) / 256), 256, 0, stream>>>(data, count, seed);
}

static unsigned *random_words(size_t count = words) {
    unsigned *data = zeroed(count);
    randomise_on(0, data, count, 0);
    return data;
}

// Each block changes 1 KiB of a page of its own, `stride` pages from the last.
__global__ void touch(unsigned *data, size_t pages, unsigned stride, unsigned step) {
    unsigned &word = data[(blockIdx.x * stride + step % stride) % pages * kPageWords + threadIdx.x];
    word = scramble(word + step);
}

__global__ void empty() {}

static void launches() {
    empty<<<1, 1>>>();
    repeat([](unsigned) { empty<<<1, 1>>>(); });
}

__global__ void to_unit_floats(unsigned *data) {
    unsigned &word = data[(size_t)blockIdx.x * blockDim.x + threadIdx.x];
    word = __float_as_uint((word >> 8) / 16777216.0f);
}

// A lattice of coupled chaotic maps: it never settles, so every page changes at every step.
__global__ void diffuse(float *next, const float *cells, unsigned width, unsigned height) {
    unsigned x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y;
    auto at = [&](unsigned x, unsigned y) { return cells[(y & height - 1) * width + (x & width - 1)]; };
    float mean = 0.9f * at(x, y) + 0.025f * (at(x - 1, y) + at(x + 1, y) + at(x, y - 1) + at(x, y + 1));
    next[y * width + x] = 3.99f * mean * (1 - mean);
}

// The size is a power of two. The host never waits.
static void stencil() {
    unsigned *grids[] = {random_words(words / 2), zeroed(words / 2)};
    const unsigned width = std::min<size_t>(16384, words / 8), height = words / 2 / width;
    to_unit_floats<<<words / 2 / 256, 256>>>(grids[0]);
    repeat([&](unsigned step) {
        diffuse<<<dim3(width / 256, height), 256>>>((float *)grids[~step & 1], (float *)grids[step & 1], width, height);
    });
    print_digest("digest", grids[0]);
}

static size_t nearly_all_free_bytes() {
    size_t free, total;
    CHECK(cudaMemGetInfo(&free, &total));
    return free - (64 << 20);
}

// Fills all pages, and then changes the same 1% of them again and again. Prints each slow step and its time.
template <bool kFillsCard> static void sparse() {
    unsigned *data = random_words();
    if (kFillsCard) zeroed<char>(nearly_all_free_bytes());
    const size_t pages = words / kPageWords;
    std::vector<std::pair<unsigned, double>> slow;
    touch<<<1, 256>>>(data, pages, 100, 0);
    repeat([&](unsigned step) {
        const double began = now();
        touch<<<(pages + 99) / 100, 256>>>(data, pages, 100, 100 * step);
        CHECK(cudaDeviceSynchronize());
        if (double took = now() - began; took > 5e-4) slow.push_back({step, took});
        usleep(100);
    });
    for (auto [step, took] : slow) printf("slow %u %.6f\n", step, took);
}

// Each launch changes one page.
static void small_steps() {
    unsigned *data = random_words();
    repeat([&](unsigned step) { touch<<<1, 256>>>(data, words / kPageWords, words / kPageWords, step); });
    print_digest("digest", data);
}

static void idle_steps() {
    random_words();
    launches();
}

// Each launch has an input that is unlike any other, and an output.
static void inputs() {
    unsigned *sum = zeroed(), *data = zeroed(words);
    std::vector<unsigned> batch(words);
    repeat([&](unsigned step) {
        for (unsigned &word : batch) word = mrand48();
        CHECK(cudaMemcpy(data, batch.data(), words * sizeof(unsigned), cudaMemcpyHostToDevice));
        mix<<<1, kCount>>>(sum, data, step);
        CHECK(cudaMemcpy(batch.data(), sum, kBytes, cudaMemcpyDeviceToHost));
    });
}

// The order of the additions differs from run to run on a GPU.
__global__ void add_up(float *sum, const unsigned *data) {
    atomicAdd(sum, 1.0f / (1 + data[blockIdx.x * blockDim.x + threadIdx.x] % 1000));
}

static void unrepeatable() {
    unsigned *data = random_words(), *sums = zeroed();
    repeat([&](unsigned step) {
        add_up<<<words / 256, 256>>>((float *)sums, data);
        mix<<<1, kCount>>>(data, sums, step);
    });
}

static cudaStream_t new_stream() {
    cudaStream_t stream;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

// Both always have work, and nothing orders them. The host stays 64 launches ahead.
static void two_streams() {
    unsigned *data[] = {random_words(), random_words()};
    cudaStream_t streams[] = {new_stream(), new_stream()};
    cudaEvent_t done[64];
    for (cudaEvent_t &event : done) CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    repeat([&](unsigned step) {
        CHECK(cudaEventSynchronize(done[step % 64]));
        randomise_on(streams[step % 2], data[step % 2], words, step);
        CHECK(cudaEventRecord(done[step % 64], streams[step % 2]));
    });
}

__global__ void await_host(volatile unsigned *flag, unsigned *late) {
    for (unsigned naps = 0; !*flag; __nanosleep(100000)) {
        if (++naps == 100000) return void(*late = 1);
    }
}

// A kernel waits for the host, which first waits for another stream.
static void waiting() {
    unsigned *data = random_words(), *late = zeroed(), *flag;
    CHECK(cudaMallocHost(&flag, sizeof *flag));
    cudaStream_t waiter = new_stream(), worker = new_stream();
    // Loading a kernel waits for the GPU.
    empty<<<1, 1>>>();
    repeat([&](unsigned step) {
        *(volatile unsigned *)flag = 0;
        await_host<<<1, 1, 0, waiter>>>(flag, late);
        usleep(20000);
        empty<<<1, 1, 0, waiter>>>();
        randomise_on(worker, data, words, step);
        CHECK(cudaStreamSynchronize(worker));
        *(volatile unsigned *)flag = 1;
        CHECK(cudaStreamSynchronize(waiter));
    });
    CHECK(cudaMemcpy(flag, late, sizeof *flag, cudaMemcpyDeviceToHost));
    REQUIRE(*flag == 0);
}

// A capture is open nearly all the time.
static void capturing() {
    unsigned *data = random_words();
    cudaStream_t stream = new_stream();
    repeat([&](unsigned step) {
        cudaGraph_t graph;
        cudaGraphExec_t exec;
        CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        randomise_on(stream, data, words, step);
        usleep(20000);
        CHECK(cudaStreamEndCapture(stream, &graph));
        CHECK(cudaGraphInstantiate(&exec, graph));
        CHECK(cudaGraphLaunch(exec, stream));
        CHECK(cudaGraphExecDestroy(exec));
        CHECK(cudaGraphDestroy(graph));
    });
}

// Memory comes and goes while cuts are queued and checkpoints drain.
static void freeing() {
    unsigned *data = random_words();
    repeat([&](unsigned step) {
        unsigned *scratch;
        CHECK(step % 2 ? cudaMalloc(&scratch, 4 << 20) : cudaMallocAsync(&scratch, 4 << 20, 0));
        CHECK(cudaMemsetAsync(scratch, step, 4 << 20));
        for (unsigned round = 0; round < 20; ++round) randomise_on(0, data, words, step);
        mix<<<1, kCount>>>(data, scratch, step);
        CHECK(step % 2 ? cudaFree(scratch) : cudaFreeAsync(scratch, 0));
    });
}

// Now and then it takes all the memory that the driver calls free, and that must never be less than at first.
static void greedy() {
    unsigned *data = random_words();
    const size_t at_first = nearly_all_free_bytes();
    repeat([&](unsigned step) {
        randomise_on(0, data, words, step);
        CHECK(cudaDeviceSynchronize());
        REQUIRE(nearly_all_free_bytes() + (32 << 20) >= at_first);
        if (step % 100 == 99) {
            void *all;
            CHECK(cudaMalloc(&all, nearly_all_free_bytes()));
            CHECK(cudaFree(all));
        }
        usleep(5000);
    });
}

// The rest of the GPU's memory is in use too. The host never waits.
static void full() {
    unsigned *data = random_words(), *rest;
    const size_t size = nearly_all_free_bytes();
    CHECK(cudaMalloc(&rest, size));
    CHECK(cudaMemset(rest, 7, size));
    repeat([&](unsigned step) {
        randomise_on(0, data, words, step);
        mix<<<1, kCount>>>(rest + size / sizeof(unsigned) - kCount, data, step);
    });
}

int main(int count, char **given) {
    if (count != 4) return fprintf(stderr, "usage: long_runs MODE KIB LENGTH\n"), 2;
    words = atoll(given[2]) * 1024 / sizeof(unsigned);
    return run_mode(given, {{"launches", launches}, {"stencil", stencil}, {"sparse", sparse<false>},
                            {"sparse-full", sparse<true>},
                            {"small-steps", small_steps}, {"inputs", inputs}, {"unrepeatable", unrepeatable},
                            {"two-streams", two_streams}, {"waiting", waiting}, {"capturing", capturing},
                            {"freeing", freeing}, {"greedy", greedy}, {"full", full}, {"idle-steps", idle_steps}});
}
