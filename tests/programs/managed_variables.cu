// `__managed__` variables, and an allocation that the host fills while a kernel runs. It checks its own results.
#include "modes.h"

__managed__ unsigned step = 5, table[kCount] = {1, 2, 3}, total;
__managed__ unsigned *chosen;

__global__ void advance() {
    table[threadIdx.x] += step + (chosen ? chosen[threadIdx.x] : 0);
    if (threadIdx.x == 2) total += table[2];
}

static void variables() {
    REQUIRE(step == 5 && table[2] == 3 && total == 0);
    advance<<<1, kCount>>>();
    CHECK(cudaDeviceSynchronize());
    REQUIRE(table[2] == 8 && total == 8);
    step = 100, table[7] = 1;
    CHECK(cudaMallocManaged(&chosen, kBytes));
    for (int i = 0; i < kCount; ++i) chosen[i] = i;
    advance<<<1, kCount>>>();
    unsigned copied;
    CHECK(cudaMemcpyFromSymbol(&copied, total, sizeof(copied)));
    REQUIRE(copied == 118 && table[7] == 108);
    puts("ok");
}

// Each device adds to the same variables.
static void devices() {
    for (int device = 0; device < 2; ++device) {
        CHECK(cudaSetDevice(device));
        advance<<<1, kCount>>>();
        CHECK(cudaDeviceSynchronize());
    }
    REQUIRE(table[2] == 13 && total == 8 + 13);
    puts("ok");
}

static void reset() {
    for (unsigned round = 1; round <= 3; ++round) {
        CHECK(cudaFree(nullptr));
        CHECK(cudaMemcpyToSymbol(step, &round, sizeof(round)));
        table[2] = 3, total = 0;
        advance<<<1, kCount>>>();
        CHECK(cudaDeviceSynchronize());
        REQUIRE(total == 3 + round);
        CHECK(cudaDeviceReset());
    }
    puts("ok");
}

__global__ void dawdle(unsigned *values) {
    for (int i = 0; i < 50000; ++i) values[0] = values[0] * 3 + 1, __threadfence();
}

static void filled_meanwhile() {
    unsigned *busy = zeroed(), *input, *output;
    CHECK(cudaMallocManaged(&input, kBytes));
    CHECK(cudaMallocManaged(&output, kBytes));
    for (unsigned round = 0; round < 3; ++round) {
        dawdle<<<1, 1>>>(busy);
        for (int i = 0; i < kCount; ++i) input[i] = round * i, output[i] = round;
        mix<<<1, kCount>>>(output, input, 1);
        CHECK(cudaDeviceSynchronize());
        REQUIRE(output[10] == round * 41 + 11);
    }
    puts("ok");
}

int main(int, char **given) {
    return run_mode(given, {{"variables", variables}, {"devices", devices}, {"reset", reset},
                            {"filled-meanwhile", filled_meanwhile}});
}
