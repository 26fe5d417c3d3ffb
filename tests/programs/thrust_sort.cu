// No bug: it sorts, scans and sums with Thrust, checks the results on the host, and prints "ok".
#include <algorithm>
#include <cstdio>
#include <numeric>
#include <thrust/device_vector.h>
#include <thrust/scan.h>
#include <thrust/sort.h>
#include <vector>

int main() {
    std::vector<int> expected(20000), got(expected.size());
    for (size_t i = 0; i < expected.size(); ++i) expected[i] = i * 7919 % 10007;
    thrust::device_vector<int> values(expected.begin(), expected.end());
    thrust::sort(values.begin(), values.end());
    int total = thrust::reduce(values.begin(), values.end());
    thrust::inclusive_scan(values.begin(), values.end(), values.begin());
    thrust::copy(values.begin(), values.end(), got.begin());

    std::sort(expected.begin(), expected.end());
    std::partial_sum(expected.begin(), expected.end(), expected.begin());
    puts(got == expected && total == expected.back() ? "ok" : "FAIL");
}
