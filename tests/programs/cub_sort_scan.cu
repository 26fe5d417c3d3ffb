// No bug: it sorts pairs and scans with CUB, checks the results on the host, and prints "ok".
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <numeric>
#include <vector>

int main(int argc, char **argv) {
    int count = argc > 1 ? atoi(argv[1]) : 20000;
    std::vector<unsigned> expected(count), got(count);
    for (int i = 0; i < count; ++i) expected[i] = i * 2654435761u;
    unsigned *in, *keys, *values, *sums;
    for (unsigned **buffer : {&in, &keys, &values, &sums}) cudaMalloc(buffer, count * sizeof(unsigned));
    cudaMemcpy(in, expected.data(), count * sizeof(unsigned), cudaMemcpyHostToDevice);

    size_t sorting = 0, scanning = 0;
    cub::DeviceRadixSort::SortPairs(nullptr, sorting, in, keys, in, values, count);
    cub::DeviceScan::InclusiveSum(nullptr, scanning, values, sums, count);
    void *scratch;
    cudaMalloc(&scratch, std::max(sorting, scanning));
    cub::DeviceRadixSort::SortPairs(scratch, sorting, in, keys, in, values, count);
    cub::DeviceScan::InclusiveSum(scratch, scanning, values, sums, count);
    cudaMemcpy(got.data(), sums, count * sizeof(unsigned), cudaMemcpyDeviceToHost);

    std::sort(expected.begin(), expected.end());
    std::partial_sum(expected.begin(), expected.end(), expected.begin());
    puts(got == expected ? "ok" : "FAIL");
}
