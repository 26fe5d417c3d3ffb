// Correct programs in which the order of calls is not the order of work, or the host waits for only part of it.
// Link it with -lcuda.
#include "modes.h"
#include <cuda.h>
#include <thread>

static cudaStream_t streams[2];

// Long enough for the host to get ahead.
__global__ void dawdle(unsigned *values) {
    for (int i = 0; i < 20000; ++i) values[0] = values[0] * 3 + 1, __threadfence();
}

static cudaStream_t new_stream() {
    cudaStream_t stream;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

static cudaEvent_t mark(cudaStream_t stream) {
    cudaEvent_t event;
    CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    CHECK(cudaEventRecord(event, stream));
    return event;
}

static unsigned *pinned() {
    unsigned *values;
    CHECK(cudaMallocHost(&values, kBytes));
    return (unsigned *)memset(values, 0, kBytes);
}

static unsigned *managed() {
    unsigned *values;
    CHECK(cudaMallocManaged(&values, kBytes));
    return (unsigned *)memset(values, 0, kBytes);
}

static unsigned *on_device() {
    unsigned *values = zeroed();
    CHECK(cudaDeviceSynchronize());
    return values;
}

// The host refills one buffer while the other's stream is busy, and never waits for both.
static void double_buffered(unsigned *allocate()) {
    unsigned *buffers[] = {allocate(), allocate()}, *results[] = {on_device(), on_device()}, *busy = on_device();
    for (int round = 0; round < 6; ++round) {
        int own = round % 2;
        CHECK(cudaStreamSynchronize(streams[own]));
        for (int i = 0; i < kCount; i += 2) buffers[own][i] += round + i;
        dawdle<<<1, 1, 0, streams[own]>>>(busy + own);
        mix<<<1, kCount, 0, streams[own]>>>(buffers[own], results[own], round);
        mix<<<1, kCount, 0, streams[own]>>>(results[own], buffers[own], round);
    }
    for (unsigned *result : results) print_digest("buffered", result);
}

// The host waits for an event in the middle of a stream, and then changes what came before it.
static void up_to_an_event(unsigned *allocate()) {
    unsigned *values = allocate(), *result = on_device(), *busy = on_device();
    for (int round = 0; round < 3; ++round) {
        mix<<<1, kCount, 0, streams[0]>>>(values, result, round);
        cudaEvent_t used = mark(streams[0]);
        dawdle<<<1, 1, 0, streams[0]>>>(busy);
        CHECK(cudaEventSynchronize(used));
        values[round] += 1000;
        mix<<<1, kCount, 0, streams[0]>>>(result, values, round);
    }
    print_digest("changed", result);
}

// A stream waits for a flag that the host sets, after it has filled the input of work that is already queued.
static void released_by_host() {
    unsigned *flag = pinned(), *input = pinned(), *copied = pinned(), *staged = on_device(), *result = on_device();
    mix<<<1, kCount, 0, streams[0]>>>(result, result, 0);
    for (unsigned round = 1; round <= 3; ++round) {
        CHECK(cudaStreamSynchronize(streams[0]));
        CHECK(cuStreamWaitValue32(streams[0], (CUdeviceptr)flag, round, CU_STREAM_WAIT_VALUE_EQ));
        mix<<<1, kCount, 0, streams[0]>>>(result, input, round);
        CHECK(cudaMemcpyAsync(staged, copied, kBytes, cudaMemcpyHostToDevice, streams[0]));
        mix<<<1, kCount, 0, streams[0]>>>(result, staged, round);
        input[round] = 77 * round, copied[round] = 5 * round;
        __atomic_store_n(flag, round, __ATOMIC_RELEASE);
    }
    print_digest("released", result);
}

// One stream allocates and another frees. The host waits for neither.
static void pools_across_streams() {
    unsigned *result = on_device(), *busy = on_device(), *scratch;
    for (int round = 0; round < 6; ++round) {
        cudaStream_t maker = streams[round % 2], user = streams[1 - round % 2];
        dawdle<<<1, 1, 0, maker>>>(busy);
        CHECK(cudaMallocAsync(&scratch, kBytes << 4 * (round % 4), maker));
        CHECK(cudaMemsetAsync(scratch, round, kBytes, maker));
        CHECK(cudaStreamWaitEvent(user, mark(maker)));
        mix<<<1, kCount, 0, user>>>(result, scratch, round);
        CHECK(cudaFreeAsync(scratch, user));
    }
    print_digest("pooled", result);
}

// Each launch of the graph reads the pinned memory that the one before has written.
static void graph_after_graph() {
    unsigned *carried = pinned(), *staged = on_device(), *result = on_device(), *busy = on_device();
    cudaGraph_t graph;
    cudaGraphExec_t exec;
    carried[3] = 5;
    CHECK(cudaStreamBeginCapture(streams[0], cudaStreamCaptureModeGlobal));
    dawdle<<<1, 1, 0, streams[0]>>>(busy);
    CHECK(cudaMemcpyAsync(staged, carried, kBytes, cudaMemcpyHostToDevice, streams[0]));
    mix<<<1, kCount, 0, streams[0]>>>(result, staged, 1);
    CHECK(cudaMemcpyAsync(carried, result, kBytes, cudaMemcpyDeviceToHost, streams[0]));
    CHECK(cudaStreamEndCapture(streams[0], &graph));
    CHECK(cudaGraphInstantiateWithFlags(&exec, graph, 0));
    for (int round = 0; round < 4; ++round) CHECK(cudaGraphLaunch(exec, streams[0]));
    print_digest("carried", carried);
}

// One thread captures while another allocates, launches and waits.
static void beside_a_capture() {
    unsigned *result = on_device(), *own = on_device();
    cudaGraph_t graph;
    cudaGraphExec_t exec;
    CHECK(cudaStreamBeginCapture(streams[0], cudaStreamCaptureModeThreadLocal));
    mix<<<1, kCount, 0, streams[0]>>>(result, own, 1);
    std::thread([=] {
        unsigned *input = pinned(), *large;
        CHECK(cudaMalloc(&large, 4 << 20));
        input[1] = 9;
        mix<<<1, kCount, 0, streams[1]>>>(own, input, 2);
        CHECK(cudaStreamSynchronize(streams[1]));
    }).join();
    CHECK(cudaStreamEndCapture(streams[0], &graph));
    CHECK(cudaGraphInstantiateWithFlags(&exec, graph, 0));
    CHECK(cudaGraphLaunch(exec, streams[0]));
    print_digest("captured", result);
}

// Values go round the devices by asynchronous copies, with events between them. One device will do.
static void ring() {
    int count;
    unsigned *values[8], *received[8];
    cudaStream_t own[8];
    CHECK(cudaGetDeviceCount(&count));
    count = count < 8 ? count : 8;
    for (int at = 0; at < count; ++at) {
        CHECK(cudaSetDevice(at));
        values[at] = on_device(), received[at] = on_device(), own[at] = new_stream();
    }
    for (int round = 0; round < 6; ++round) {
        int from = round % count, to = (round + 1) % count;
        CHECK(cudaSetDevice(from));
        dawdle<<<1, 1, 0, own[from]>>>(values[from]);
        mix<<<1, kCount, 0, own[from]>>>(values[from], received[from], round);
        CHECK(cudaMemcpyPeerAsync(received[to], to, values[from], from, kBytes, own[from]));
        CHECK(cudaStreamWaitEvent(own[to], mark(own[from])));
    }
    print_digest("passed", values[5 % count]);
}

int main(int, char **given) {
    for (cudaStream_t &stream : streams) stream = new_stream();
    return run_mode(given, {{"buffered-pinned", [] { double_buffered(pinned); }},
                            {"buffered-managed", [] { double_buffered(managed); }},
                            {"event-pinned", [] { up_to_an_event(pinned); }},
                            {"event-managed", [] { up_to_an_event(managed); }},
                            {"released", released_by_host}, {"pools", pools_across_streams},
                            {"graphs", graph_after_graph}, {"capture", beside_a_capture}, {"ring", ring}});
}
