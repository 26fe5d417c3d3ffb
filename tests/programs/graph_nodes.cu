// Graph nodes other than kernels, copies and memsets, and the update that takes any kind of node.
#include "modes.h"

static cudaStream_t stream;
static unsigned *result;

template <class Work> cudaGraph_t captured(Work work) {
    cudaGraph_t graph;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    work();
    CHECK(cudaStreamEndCapture(stream, &graph));
    return graph;
}

static cudaGraphExec_t instantiate(cudaGraph_t graph, unsigned long long flags = 0) {
    cudaGraphExec_t exec;
    CHECK(cudaGraphInstantiateWithFlags(&exec, graph, flags));
    return exec;
}

static void launch(cudaGraphExec_t exec, int times) {
    for (int round = 0; round < times; ++round) {
        CHECK(cudaGraphLaunch(exec, stream));
        print_digest("launched", result);
    }
}

static unsigned *fill_scratch(size_t size) {
    unsigned *scratch;
    CHECK(cudaMallocAsync(&scratch, size, stream));
    CHECK(cudaMemsetAsync(scratch, 2, kBytes, stream));
    mix<<<1, kCount, 0, stream>>>(scratch, result, 1);
    mix<<<1, kCount, 0, stream>>>(result, scratch, 2);
    return scratch;
}

static void freed_inside() {
    launch(instantiate(captured([] {
        CHECK(cudaFreeAsync(fill_scratch(kBytes), stream));
        CHECK(cudaFreeAsync(fill_scratch(5 << 20), stream));
    })), 3);
}

static void outliving() {
    unsigned *kept;
    cudaGraph_t graph = captured([&] { kept = fill_scratch(kBytes); });
    cudaGraphExec_t exec = instantiate(graph, cudaGraphInstantiateFlagAutoFreeOnLaunch);
    for (int round = 0; round < 3; ++round) {
        launch(exec, 1);
        mix<<<1, kCount, 0, stream>>>(result, kept, 3);
        print_digest("kept", kept);
        if (round > 0) CHECK(cudaFreeAsync(kept, stream));
    }
    print_digest("freed", result);
}

// The host function fills the source of the copy that follows it.
static void host_function(bool in_graph) {
    static unsigned *pinned;
    CHECK(cudaMallocHost(&pinned, kBytes));
    memset(pinned, 0, kBytes);
    unsigned *staged = zeroed();
    auto work = [&] {
        CHECK(cudaLaunchHostFunc(stream, [](void *) { pinned[3] += 5; }, nullptr));
        CHECK(cudaMemcpyAsync(staged, pinned, kBytes, cudaMemcpyHostToDevice, stream));
        mix<<<1, kCount, 0, stream>>>(result, staged, 1);
    };
    if (in_graph) return launch(instantiate(captured(work)), 3);
    for (int round = 0; round < 3; ++round) work();
    print_digest("launched", result);
}

static void set_params() {
    cudaGraph_t graph = captured([] { mix<<<1, kCount, 0, stream>>>(result, result, 1); });
    cudaGraphNode_t node;
    size_t count = 1;
    CHECK(cudaGraphGetNodes(graph, &node, &count));
    cudaGraphExec_t exec = instantiate(graph);
    launch(exec, 1);
    unsigned salt = 77;
    void *values[] = {&result, &result, &salt};
    cudaGraphNodeParams changed = {cudaGraphNodeTypeKernel};
    changed.kernel.func = (void *)mix, changed.kernel.kernelParams = values;
    changed.kernel.gridDim = dim3(1), changed.kernel.blockDim = dim3(kCount / 2);
    CHECK(cudaGraphExecNodeSetParams(exec, node, &changed));
    launch(exec, 2);
}

static void by_hand() {
    static int calls;
    unsigned *a = zeroed(), *b = zeroed(), salt = 4;
    void *values[] = {&result, &b, &salt};
    cudaGraph_t graph;
    cudaGraphNode_t nodes[5];
    cudaMemsetParams fill = {a, 0, 0x0102, 2, kCount, 1};
    cudaHostNodeParams count = {[](void *) { ++calls; }};
    cudaKernelNodeParams kernel = {(void *)mix, dim3(1), dim3(kCount), 0, values};
    CHECK(cudaGraphCreate(&graph, 0));
    CHECK(cudaGraphAddMemsetNode(&nodes[0], graph, nullptr, 0, &fill));
    CHECK(cudaGraphAddMemcpyNode1D(&nodes[1], graph, nodes, 1, b, a, kBytes, cudaMemcpyDeviceToDevice));
    CHECK(cudaGraphAddHostNode(&nodes[2], graph, nullptr, 0, &count));
    CHECK(cudaGraphAddEmptyNode(&nodes[3], graph, nodes + 1, 2));
    CHECK(cudaGraphAddKernelNode(&nodes[4], graph, nodes + 3, 1, &kernel));
    cudaGraphExec_t exec = instantiate(graph);
    launch(exec, 1);
    fill.value = 0x0a0b;
    CHECK(cudaGraphExecMemsetNodeSetParams(exec, nodes[0], &fill));
    CHECK(cudaGraphExecMemcpyNodeSetParams1D(exec, nodes[1], b + 8, a, kBytes / 4, cudaMemcpyDeviceToDevice));
    CHECK(cudaGraphDestroy(graph));
    launch(exec, 2);
    CHECK(cudaGraphExecDestroy(exec));
    printf("%d calls\n", calls);
}

// Captures that go wrong run nothing, and leave their streams usable.
static void mistakes() {
    auto tell = [](cudaError_t status) { puts(cudaGetErrorName(status)); };
    cudaGraph_t graph;
    cudaStream_t side;
    cudaEvent_t fork;
    CHECK(cudaStreamCreate(&side));
    CHECK(cudaEventCreate(&fork));
    tell(cudaStreamBeginCapture(cudaStreamLegacy, cudaStreamCaptureModeGlobal));
    tell(cudaStreamEndCapture(stream, &graph));
    for (bool waits : {true, false}) {
        CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        CHECK(cudaEventRecord(fork, stream));
        CHECK(cudaStreamWaitEvent(side, fork));
        mix<<<1, kCount, 0, side>>>(result, result, 1);
        if (waits) tell(cudaStreamSynchronize(stream));
        tell(cudaStreamEndCapture(stream, &graph));
    }
    mix<<<1, kCount, 0, stream>>>(result, result, 2);
    print_digest("after", result);
}

#ifdef CONDITIONS
__global__ void decide(cudaGraphConditionalHandle condition, unsigned *turns) {
    cudaGraphSetConditional(condition, ++*turns % 3 != 0);
}

// A kernel decides whether the body runs. In a loop the body decides again.
static void conditional(cudaGraphConditionalNodeType type) {
    cudaGraph_t graph;
    cudaGraphNode_t first, node;
    cudaGraphNodeParams choice = {cudaGraphNodeTypeConditional};
    cudaGraphConditionalHandle &condition = choice.conditional.handle;
    unsigned *turns = zeroed(1);
    void *values[] = {&condition, &turns};
    cudaKernelNodeParams kernel = {(void *)decide, dim3(1), dim3(1), 0, values};
    CHECK(cudaGraphCreate(&graph, 0));
    CHECK(cudaGraphConditionalHandleCreate(&condition, graph));
    CHECK(cudaGraphAddKernelNode(&first, graph, nullptr, 0, &kernel));
    choice.conditional.type = type, choice.conditional.size = 1;
#if CUDART_VERSION >= 13000
    CHECK(cudaGraphAddNode(&node, graph, &first, nullptr, 1, &choice));
#else
    CHECK(cudaGraphAddNode(&node, graph, &first, 1, &choice));
#endif
    cudaGraph_t body = choice.conditional.phGraph_out[0];
    CHECK(cudaStreamBeginCaptureToGraph(stream, body, nullptr, nullptr, 0, cudaStreamCaptureModeGlobal));
    mix<<<1, kCount, 0, stream>>>(result, result, 1);
    if (type == cudaGraphCondTypeWhile) decide<<<1, 1, 0, stream>>>(condition, turns);
    CHECK(cudaStreamEndCapture(stream, &body));
    launch(instantiate(graph), 4);
    mix<<<1, kCount, 0, stream>>>(result, result, 2);
    print_digest("after", result);
}
#endif

int main(int, char **given) {
    result = zeroed();
    CHECK(cudaStreamCreate(&stream));
    return run_mode(given, {{"freed-inside", freed_inside}, {"outliving", outliving},
                            {"host", [] { host_function(true); }},
                            {"host-function", [] { host_function(false); }},
#ifdef CONDITIONS
                            {"if", [] { conditional(cudaGraphCondTypeIf); }},
                            {"while", [] { conditional(cudaGraphCondTypeWhile); }},
#endif
                            {"set-params", set_params}, {"by-hand", by_hand}, {"mistakes", mistakes}});
}
