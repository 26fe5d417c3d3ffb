// What kernels do for themselves: allocate, print, read a clock, share memory in a cluster (from sm_90 on), and, when built with
// -rdc=true, launch other kernels.
#include "modes.h"
#include <unistd.h>

struct Link {
    Link *next;
    unsigned value;
};

__global__ void push(Link **lists, unsigned value) {
    // One thread at a time, so that each gets the same block in every run.
    for (int list = 0; list < 8; ++list) {
        Link *link = (Link *)malloc(sizeof(Link) + 40 * list);
        *link = {lists[list], value * 100 + list};
        lists[list] = link;
    }
}

__global__ void pop(Link **lists, unsigned *sums) {
    for (int list = 0; list < 8; ++list) {
        Link *first = lists[list];
        for (Link *link = first; link; link = link->next) sums[list] = sums[list] * 7 + link->value;
        lists[list] = first->next;
        free(first);
    }
}

__global__ void sum_firsts(Link *const *lists, unsigned *sums) { sums[threadIdx.x] += lists[threadIdx.x]->value; }

// The pauses leave time for checkpoints while blocks are in use. The last kernel only reads blocks: one that calls the
// allocator does not repeat from a checkpoint, since some of the allocator's state is not in the heap.
static void heap() {
    Link **lists = zeroed<Link *>(8);
    unsigned *sums = zeroed();
    for (int round = 0; round < 6; ++round) {
        push<<<1, 1>>>(lists, round);
        push<<<1, 1>>>(lists, round + 10);
        pop<<<1, 1>>>(lists, sums);
        print_digest("lists", sums);
        usleep(30000);
    }
    sum_firsts<<<1, 8>>>(lists, sums);
    CHECK(cudaDeviceSynchronize());
}

// Streams take addresses of the driver's before the heap does.
static void heap_after_streams() {
    for (int i = 0; i < 40; ++i) {
        cudaStream_t stream;
        CHECK(cudaStreamCreate(&stream));
        unsigned *values = zeroed();
        mix<<<1, kCount, 0, stream>>>(values, values, i);
    }
    heap();
}

__global__ void tell(unsigned *counts, const char *name) {
    counts[0] += printf("%s %u %.2f %s\n", name ? name : "unnamed", counts[0], counts[0] / 4.0, "literal");
}

static void print() {
    unsigned *counts = zeroed();
    for (int round = 0; round < 3; ++round) tell<<<1, 1>>>(counts, nullptr);
    print_digest("told", counts);
}

__global__ void pass_along(unsigned *values) {
#if __CUDA_ARCH__ >= 900
    __shared__ unsigned own;
    own = values[blockIdx.x] * 3 + blockIdx.x;
    __cluster_barrier_arrive(), __cluster_barrier_wait();
    unsigned next = (__clusterRelativeBlockRank() + 1) % __clusterSizeInBlocks();
    values[blockIdx.x] = *(unsigned *)__cluster_map_shared_rank(&own, next);
    __cluster_barrier_arrive(), __cluster_barrier_wait();
#endif
}

static void clusters() {
    unsigned *values = zeroed();
    for (unsigned size : {2, 4}) {
        cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
        cluster.val.clusterDim = {size, 1, 1};
        cudaLaunchConfig_t config = {dim3(16), dim3(1), 0, nullptr, &cluster, 1};
        CHECK(cudaLaunchKernelEx(&config, pass_along, values));
        print_digest("passed", values);
    }
}

__global__ void stamp(unsigned *values) { asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(values[7])); }

// No two runs store the same.
static void unrepeatable() {
    unsigned *values = zeroed(), *others = zeroed();
    mix<<<1, kCount>>>(values, values, 1);
    stamp<<<1, 1>>>(values);
    mix<<<1, kCount>>>(others, others, 2);
    print_digest("others", others);
}

#ifdef __CUDACC_RDC__
__global__ void spawn(unsigned *values, int depth) {
    values[depth] += 9;
    mix<<<1, kCount, 0, cudaStreamTailLaunch>>>(values, values, depth);
    if (depth > 0) spawn<<<1, 1>>>(values, depth - 1);
}

__global__ void delegate(unsigned *values) {
    values[9] += 5;
    mix<<<1, kCount>>>(values, values, 7);
}

static void children() {
    unsigned *values = zeroed();
    for (int round = 0; round < 3; ++round) {
        spawn<<<1, 1>>>(values, 2);
        print_digest("spawned", values);
    }
    delegate<<<1, 1>>>(values);
    print_digest("delegated", values);
}

__global__ void lend(unsigned **slot, unsigned *values) {
    *slot = (unsigned *)malloc(kBytes);
    for (int i = 0; i < kCount; ++i) (*slot)[i] = i;
    mix<<<1, kCount>>>(*slot, values, 3);
}

__global__ void collect(unsigned **slot, unsigned *values) { values[threadIdx.x] += (*slot)[threadIdx.x]; }

// Nested launches take addresses of the driver's before the heap does, and the more may be pending the more they take.
static void heap_and_children() {
    if (arguments[2]) CHECK(cudaDeviceSetLimit(cudaLimitDevRuntimePendingLaunchCount, atoi(arguments[2])));
    unsigned **slot = zeroed<unsigned *>(1), *values = zeroed();
    lend<<<1, 1>>>(slot, values);
    collect<<<1, kCount>>>(slot, values);
    print_digest("collected", values);
}
#endif

int main(int, char **given) {
    return run_mode(given, {{"heap", heap}, {"heap-after-streams", heap_after_streams}, {"printf", print}, {"clock", unrepeatable},
#ifdef __CUDACC_RDC__
                            {"children", children}, {"heap-and-children", heap_and_children},
#endif
                            {"clusters", clusters}});
}
