// Two ranks take turns to change a buffer that rank 0 owns. The second argument is a path for the socket that
// joins them. Link it with -lcuda.
#include "modes.h"
#include <cuda.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

constexpr int kTurns = 6;
static int rank, peer;
static unsigned *own;

static void meet() {
    sockaddr_un address = {AF_UNIX};
    REQUIRE(arguments[2] && getenv("OMPI_COMM_WORLD_RANK"));
    strncpy(address.sun_path, arguments[2], sizeof(address.sun_path) - 1);
    rank = atoi(getenv("OMPI_COMM_WORLD_RANK"));
    peer = socket(AF_UNIX, SOCK_STREAM, 0);
    alarm(60);
    if (rank == 0) {
        CHECK(bind(peer, (sockaddr *)&address, sizeof(address)) || listen(peer, 1));
        peer = accept(peer, nullptr, nullptr);
        unlink(address.sun_path);
    } else {
        while (connect(peer, (sockaddr *)&address, sizeof(address))) usleep(10000);
    }
    own = zeroed();
}

template <class T> void pass(int from, T &value) {
    REQUIRE((rank == from ? write(peer, &value, sizeof(T)) : read(peer, &value, sizeof(T))) == sizeof(T));
}

static void barrier() {
    char token = 0;
    pass(0, token), pass(1, token);
}

static unsigned *share_by_ipc() {
    void *shared;
    cudaIpcMemHandle_t handle;
    if (rank == 0) CHECK(cudaIpcGetMemHandle(&handle, shared = zeroed(2 * kCount)));
    CHECK(cudaDeviceSynchronize());
    pass(0, handle);
    if (rank == 1) CHECK(cudaIpcOpenMemHandle(&shared, handle, cudaIpcMemLazyEnablePeerAccess));
    return (unsigned *)shared;
}

static void pass_descriptor(int &descriptor) {
    char token = 0;
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
    iovec data = {&token, 1};
    msghdr message = {nullptr, 0, &data, 1, control, sizeof(control)};
    cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &descriptor, sizeof(int));
    REQUIRE((rank == 0 ? sendmsg(peer, &message, 0) : recvmsg(peer, &message, 0)) == 1);
    memcpy(&descriptor, CMSG_DATA(header), sizeof(int));
}

static unsigned *share_virtual() {
    constexpr size_t kSize = 2 << 20;
    constexpr auto kKind = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, kKind, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle memory;
    CUdeviceptr shared;
    int descriptor = -1;
    if (rank == 0) CHECK(cuMemCreate(&memory, kSize, &properties, 0));
    if (rank == 0) CHECK(cuMemExportToShareableHandle(&descriptor, memory, kKind, 0));
    pass_descriptor(descriptor);
    if (rank == 1) CHECK(cuMemImportFromShareableHandle(&memory, (void *)(size_t)descriptor, kKind));
    CHECK(cuMemAddressReserve(&shared, kSize, 0, 0, 0));
    CHECK(cuMemMap(shared, kSize, 0, memory, 0));
    CHECK(cuMemSetAccess(shared, kSize, &access, 1));
    if (rank == 0) CHECK(cuMemsetD8(shared, 0, kBytes));
    return (unsigned *)shared;
}

static void take_turn(unsigned *shared, int turn) {
    mix<<<1, kCount>>>(own, shared, turn);
    mix<<<1, kCount>>>(shared, own, turn);
}

// The owner must outlive the other's use of its memory.
static void finish() {
    mix<<<1, kCount>>>(own, own, 0);
    print_digest(rank ? "rank 1" : "rank 0", own);
    barrier();
}

static void through_host(unsigned *shared) {
    for (int turn = 0; turn < kTurns; ++turn) {
        if (turn % 2 == rank) take_turn(shared, turn);
        CHECK(cudaDeviceSynchronize());
        barrier();
    }
    finish();
}

// The hosts agree only that an event has been recorded, and never wait for the GPU.
static void through_events(unsigned *shared) {
    cudaEvent_t done[2];
    for (int owner : {0, 1}) {
        cudaIpcEventHandle_t handle;
        if (rank == owner) CHECK(cudaEventCreate(&done[owner], cudaEventInterprocess | cudaEventDisableTiming));
        if (rank == owner) CHECK(cudaIpcGetEventHandle(&handle, done[owner]));
        pass(owner, handle);
        if (rank != owner) CHECK(cudaIpcOpenEventHandle(&done[owner], handle));
    }
    for (int turn = 0; turn < kTurns; ++turn) {
        if (turn % 2 == rank) {
            if (turn > 0) CHECK(cudaStreamWaitEvent(0, done[1 - rank]));
            take_turn(shared, turn);
            CHECK(cudaEventRecord(done[rank]));
        }
        barrier();
    }
    finish();
}

__global__ void await_turn(unsigned *own, volatile unsigned *shared, unsigned turn) {
    volatile unsigned &current = shared[kCount];
    for (int tries = 0; threadIdx.x == 0 && current != turn && tries < 20000000; ++tries) __nanosleep(100);
    __syncthreads();
    own[threadIdx.x] = own[threadIdx.x] * 31 + shared[threadIdx.x] + current + threadIdx.x;
    shared[threadIdx.x] = own[threadIdx.x];
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0) current = turn + 1;
}

static void through_flag(unsigned *shared) {
    for (int turn = rank; turn < kTurns; turn += 2) await_turn<<<1, kCount>>>(own, shared, turn);
    finish();
}

// Rank 1 faults, and rank 0 then fails for want of a peer.
static void failing() {
    mix<<<1, kCount>>>(own, rank ? own + (1ll << 36) : own, 0);
    barrier();
    CHECK(cudaDeviceSynchronize());
    char token;
    pass(1, token);
}

int main(int, char **given) {
    return run_mode(given, {{"host", [] { meet(), through_host(share_by_ipc()); }},
                            {"events", [] { meet(), through_events(share_by_ipc()); }},
                            {"flag", [] { meet(), through_flag(share_by_ipc()); }},
                            {"failing", [] { meet(), failing(); }},
                            {"virtual", [] { meet(), through_host(share_virtual()); }}});
}
