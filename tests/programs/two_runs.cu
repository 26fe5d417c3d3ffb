// One small simulation, which each argument changes in one way. With -DCHANGED, one line of a kernel is another.
// two_runs.json has the pairs of runs that `rewarp diff` is tried on: their arguments, the mark of B's first line that differs,
// and parts of the JSON. Those that differ `is_by_chance` are run until the first lines that they print do.
#include <cuda_runtime.h>
#include <vector>

#include "modes.h"

// About 20 ms of one thread's time on a GPU. The emulator's tests scale it down, and the number of sums too.
#ifndef SLOW
#define SLOW 4000000
#define SUMMING_BLOCKS 1024
#endif

constexpr int kCells = 1024, kThreads = 128, kBlocks = kCells / kThreads, kBins = 16;
constexpr int kOddStep = 7, kOddCell = 333;

static bool has(const char *option) {
    for (char **word = arguments + 1; *word; ++word) {
        if (!strcmp(*word, option)) return true;
    }
    return false;
}

// Seven bytes after `is_on` are padding.
struct Settings {
    bool is_on;
    double gain;
    const float *source;
};

// Kernels find the field through this, which is in device memory.
struct Table {
    float *field, *last_cell;
};

__global__ void fill_table(Table *table, float *field) { *table = {field, field + kCells - 1}; }

__global__ void heat(const Table *table, Settings settings, float rate) {
    int cell = blockIdx.x * blockDim.x + threadIdx.x;
    float source = settings.source[cell];  // LOADS SOURCE
    float power = source * rate;           // USES RATE
    if (settings.is_on) table->field[cell] += power * (float)settings.gain;
}

__global__ void spread(float *to, const float *from) {
    int cell = blockIdx.x * blockDim.x + threadIdx.x;
    float left = from[(cell + kCells - 1) % kCells], right = from[(cell + 1) % kCells];
#ifdef CHANGED
    float sides = left + 1.25f * right;  // CHANGED
#else
    float sides = left + 0.75f * right;  // UNCHANGED
#endif
    to[cell] = 0.5f * from[cell] + 0.25f * sides;
}

__global__ void damp(float *field) {
    field[blockIdx.x * blockDim.x + threadIdx.x] *= 0.5f;  // DAMPS
}

__global__ void peek(float *copy, const float *field) { copy[threadIdx.x] = field[threadIdx.x]; }

__global__ void clip(float *field, float limit) {
    int cell = blockIdx.x * blockDim.x + threadIdx.x;
    if (field[cell] > limit) field[cell] = 0;  // CLIPS
}

__global__ void reorder(float *to, const float *from, const int *places) {
    int cell = blockIdx.x * blockDim.x + threadIdx.x;
    int place = places[cell];  // LOADS PLACE
    to[place] = from[cell];
}

// The runs get their arrays from a pool, from allocations at other addresses, or plainly.
struct Arrays {
    float *source, *field, *next;
    Table *table;

    Arrays() {
        float **all[] = {&source, &field, &next};
        if (has("moved")) {
            // It leaves other bytes in what is allocated next.
            float *earlier = zeroed<float>(1 << 16);
            CHECK(cudaMemset(earlier, 0x5a, 4 << 16));
            zeroed<char>(3 << 20), zeroed<float>(100);
            CHECK(cudaFree(earlier));
            std::swap(all[0], all[2]);
        }
        if (has("swapped")) std::swap(all[0], all[1]);
        float *pool = has("pool") ? zeroed<float>(4 * kCells) : nullptr;
        for (int nth = 0; nth < 3; ++nth) {
            *all[nth] = pool + nth * kCells;
            // Nothing writes the second half.
            if (!pool) CHECK(cudaMalloc(all[nth], 2 * kCells * sizeof(float)));
        }
        CHECK(cudaMalloc(&table, sizeof *table));
        CHECK(cudaMemset(field, 0, kCells * sizeof(float)));
    }
};

static void simulate() {
    Arrays arrays;
    Settings settings;
    memset(&settings, has("moved") ? 0xa5 : 0, sizeof settings);
    settings.is_on = true, settings.gain = 1.5, settings.source = arrays.source;
    fill_table<<<1, 1>>>(arrays.table, arrays.field);
    std::vector<float> source(kCells);
    int odd_step = has("very-long") ? 2100 : has("long") ? 200 : kOddStep;
    for (int step = 0; step < odd_step + 5 + has("longer"); ++step) {
        bool is_odd = step == odd_step;
        for (int cell = 0; cell < kCells; ++cell) source[cell] = 1 + (cell + step) % 8;
        if (is_odd && has("byte")) reinterpret_cast<char *>(&source[kOddCell])[2] ^= 0x10;
        CHECK(cudaMemcpy(arrays.source, source.data(), kCells * sizeof(float), cudaMemcpyHostToDevice));  // UPLOADS
        settings.gain = is_odd && has("member") ? 2.5 : 1.5;
        settings.source = is_odd && has("wild") ? nullptr : arrays.source + (is_odd && has("pointer"));
        heat<<<kBlocks, kThreads>>>(arrays.table, settings, is_odd && has("rate") ? 0.375f : 0.25f);
        if (is_odd && has("added")) damp<<<kBlocks, kThreads>>>(arrays.field);
        if (has("peeking")) peek<<<1, 32>>>(arrays.next, arrays.field);
        spread<<<kBlocks - (is_odd && has("grid")), kThreads>>>(arrays.next, arrays.field);
        CHECK(cudaMemcpy(arrays.field, arrays.next, kCells * sizeof(float), cudaMemcpyDeviceToDevice));
    }
    clip<<<kBlocks, kThreads>>>(arrays.field, has("limit") ? 1.0f : 1e9f);
        print_digest("field", arrays.field, kCells * sizeof(float));
    if (!has("reordered")) return;
    std::vector<int> places(kCells);
    for (int cell = 0; cell < kCells; ++cell) places[cell] = cell;
    if (has("index")) std::swap(places[kOddCell], places[kOddCell + 201]);
    int *on_device = zeroed<int>(kCells);
    CHECK(cudaMemcpy(on_device, places.data(), kCells * sizeof(int), cudaMemcpyHostToDevice));
    reorder<<<kBlocks, kThreads>>>(arrays.next, arrays.field, on_device);
}

__global__ void linger(unsigned *never, int rounds) {
    unsigned h = 1;
    for (int k = 0; k < rounds; ++k) h = (h ^ (h >> 13)) * 1664525u + 1013904223u;
    if (h == 0) *never = 1;
}

__global__ void produce(unsigned *to, unsigned value) { to[threadIdx.x] = value; }

__global__ void consume(unsigned *to, const unsigned *from) {
    to[threadIdx.x] = from[threadIdx.x] + 1;  // CONSUMES
}

// Nothing orders the consumer after the producer. The argument `late` decides which of them is held up.
static void race() {
    unsigned *shared = zeroed(), *result = zeroed(), *never = zeroed();
    cudaStream_t streams[2];
    for (cudaStream_t &stream : streams) CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    // A kernel's first launch waits for the GPU.
    linger<<<1, 1>>>(never, 1), produce<<<1, 32>>>(shared, 5), consume<<<1, 32>>>(result, shared);
    CHECK(cudaDeviceSynchronize());
    linger<<<1, 1, 0, streams[0]>>>(never, has("late") ? SLOW : 1);
    produce<<<1, 32, 0, streams[0]>>>(shared, 70);
    linger<<<1, 1, 0, streams[1]>>>(never, has("late") ? 1 : SLOW);
    consume<<<1, 32, 0, streams[1]>>>(result, shared);
    print_digest("result", result);
}

__global__ void add_up(float *bins) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    atomicAdd(&bins[index % kBins], 1.0f / (1 + index * 7919u % 9973));  // ADDS
}

__global__ void to_unit(float *bins) { bins[threadIdx.x] = 0.1f + 0.8f * bins[threadIdx.x] / (1 + bins[threadIdx.x]); }

__global__ void logistic(float *bins, float rate) { bins[threadIdx.x] *= rate * (1 - bins[threadIdx.x]); }

// The sums differ by rounding. A rate of 3.9 makes that grow, and 2.5 makes it die away.
static void sums() {
    float *bins = zeroed<float>(kBins);
    produce<<<1, 32>>>(zeroed(), 1);
    add_up<<<SUMMING_BLOCKS, kThreads>>>(bins);
    print_digest("sums", bins, kBins * sizeof(float));
    to_unit<<<1, kBins>>>(bins);
    for (int step = 0; step < 60; ++step) {
        logistic<<<1, kBins>>>(bins, has("chaotic") ? 3.9f : step == 40 && has("rate") ? 2.75f : 2.5f);
    }
    print_digest("bins", bins, kBins * sizeof(float));
}

// The host's store is overwritten soon, and no output shows it. Run it only under the recorder.
static void passing() {
    float *values;
    CHECK(cudaMallocManaged(&values, kThreads * sizeof(float)));
    for (int step = 0; step < 12; ++step) {
        for (int cell = 0; cell < kThreads; ++cell) values[cell] = step == kOddStep && cell == 9 && has("byte") ? 77 : cell;
        damp<<<1, kThreads>>>(values);
        CHECK(cudaDeviceSynchronize());
    }
}

int main(int, char **given) {
    return run_mode(given, {{"simulate", simulate}, {"race", race}, {"sums", sums}, {"passing", passing}});
}
