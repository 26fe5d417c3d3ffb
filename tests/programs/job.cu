// Ranks in a line, each with a part of one field. At one step, one rank takes the root of a negative number. The NaN spreads,
// and rank 0 aborts when it reads one. The first argument says how ranks pass values, and the second is that rank.
//
// With -DWITH_MPI it is a program for mpirun. Otherwise named pipes in the working folder stand in for MPI.
#include <cmath>
#include <csignal>
#include <cuda_runtime.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "modes.h"

static int rank, ranks;

#ifdef WITH_MPI
#include <mpi.h>

static void trade(int other, const void *sent, void *received, int size) {
    CHECK(MPI_Sendrecv(sent, size, MPI_BYTE, other, 0, received, size, MPI_BYTE, other, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
}
#else
static void trade(int other, const void *sent, void *received, int size) {
    static int pipes[256][2];
    for (int way : {0, 1}) {
        char name[32];
        snprintf(name, sizeof name, "pipe-%d-%d", way ? other : rank, way ? rank : other);
        if (!pipes[other][way]) mkfifo(name, 0600), pipes[other][way] = open(name, O_RDWR);
    }
    REQUIRE(write(pipes[other][0], sent, size) == size && read(pipes[other][1], received, size) == size);
}

extern "C" __attribute__((noinline)) int MPI_Barrier(int) { return pause() + 1; }
#define MPI_COMM_WORLD 0
#endif

// A field has rows of kWidth cells. Its first and last row are halos.
constexpr int kWidth = 32, kRows = 3, kCells = (kRows + 2) * kWidth, kRow = kWidth * sizeof(float);
constexpr int kSteps = 14, kOddStep = 3, kOddCell = 2 * kWidth + 5;

__global__ void start(float *field, int rank) { field[threadIdx.x] = 1 + rank + threadIdx.x * 0.01f; }

__global__ void react(float *field, int odd_cell) {
    int cell = kWidth + threadIdx.x;
    float excess = cell == odd_cell ? -field[cell] : field[cell];
    field[cell] += 0.1f * sqrtf(excess);  // MAKES IT
}

__global__ void spread(float *to, const float *from) {
    int cell = kWidth + threadIdx.x;
    to[cell] = 0.5f * from[cell] + 0.25f * (from[cell - kWidth] + from[cell + kWidth]);
}

__global__ void copy_row(float *to, const float *from) { to[threadIdx.x] = from[threadIdx.x]; }

static float *field, *next;

// Each side has a neighbour, the row that it is sent, and the halo that it fills.
template <class Pass> void each_side(Pass pass) {
    if (rank > 0) pass(rank - 1, field + kWidth, field, 0);
    if (rank + 1 < ranks) pass(rank + 1, field + kRows * kWidth, field + (kRows + 1) * kWidth, 1);
}

static void meet_neighbours() {
    char token = 0, answer;
    CHECK(cudaDeviceSynchronize());
    each_side([&](int other, float *, float *, int) { trade(other, &token, &answer, 1); });
}

template <class Exchange> void simulate(Exchange exchange) {
    field = zeroed<float>(kCells), next = zeroed<float>(kCells);
    start<<<1, kCells>>>(field, rank), start<<<1, kCells>>>(next, rank);
    for (int step = 0; step < kSteps; ++step) {
        react<<<1, kRows * kWidth>>>(field, step == kOddStep && rank == atoi(arguments[2]) ? kOddCell : -1);
        exchange(step);
        spread<<<1, kRows * kWidth>>>(next, field);
        std::swap(field, next);
    }
    float cells[kCells];
    CHECK(cudaMemcpy(cells, field, sizeof cells, cudaMemcpyDeviceToHost));
    for (float cell : cells) {
        if (rank == 0 && std::isnan(cell)) puts("a cell is not a number"), fflush(stdout), abort();
    }
}

static void through_host(float *sent, float *received) {
    simulate([&](int) {
        each_side([&](int other, float *row, float *halo, int) {
            CHECK(cudaMemcpyAsync(sent, row, kRow, cudaMemcpyDeviceToHost));
            CHECK(cudaStreamSynchronize(0));
            trade(other, sent, received, kRow);
            CHECK(cudaMemcpy(halo, received, kRow, cudaMemcpyHostToDevice));
        });
    });
}

static void pageable() {
    float sent[kWidth], received[kWidth];
    through_host(sent, received);
}

static void pinned() {
    float *rows;
    CHECK(cudaMallocHost(&rows, 2 * kRow));
    through_host(rows, rows + kWidth);
}

// Each rank has a box with a row for each neighbour to write.
static void shared() {
    float *box = zeroed<float>(2 * kWidth), *boxes[2] = {};
    simulate([&](int step) {
        each_side([&](int other, float *row, float *, int side) {
            cudaIpcMemHandle_t own, theirs;
            if (step == 0) CHECK(cudaIpcGetMemHandle(&own, box));
            if (step == 0) trade(other, &own, &theirs, sizeof own);
            if (step == 0) CHECK(cudaIpcOpenMemHandle((void **)&boxes[side], theirs, cudaIpcMemLazyEnablePeerAccess));
            copy_row<<<1, kWidth>>>(boxes[side] + (1 - side) * kWidth, row);
        });
        meet_neighbours();
        each_side([&](int, float *, float *halo, int side) { copy_row<<<1, kWidth>>>(halo, box + side * kWidth); });
        meet_neighbours();
    });
}

// It is named as NCCL's kernels are. The hosts have gathered what it adds up, in memory whose address only a table has.
__global__ void ncclDevKernel_AllReduce(float *cells, float *const *table) {
    cells[threadIdx.x] = 0.5f * cells[threadIdx.x] + 0.25f * (table[0][threadIdx.x] + table[0][kWidth + threadIdx.x]);
}

static void collective(int skipped_step) {
    float sent[kWidth], *gathered, **table = zeroed<float *>(1);
    CHECK(cudaMallocHost(&gathered, 2 * kRow));
    memset(gathered, 0, 2 * kRow);
    CHECK(cudaMemcpy(table, &gathered, sizeof gathered, cudaMemcpyHostToDevice));
    simulate([&](int step) {
        CHECK(cudaMemcpy(sent, field + 2 * kWidth, kRow, cudaMemcpyDeviceToHost));
        each_side([&](int other, float *, float *, int side) { trade(other, sent, gathered + side * kWidth, kRow); });
        if (step != skipped_step) ncclDevKernel_AllReduce<<<1, kWidth>>>(field + 2 * kWidth, table);  // REDUCES
    });
}

// No rank makes a NaN here. Those that have not skipped a collective wait until a signal ends them.
static void skipping() {
    bool skips = rank == atoi(arguments[2]);
    arguments[2] = const_cast<char *>("-1");
    collective(skips ? kOddStep : -1);
    CHECK(cudaDeviceSynchronize());
    sigevent ending = {{}, SIGTERM, SIGEV_SIGNAL};
    itimerspec soon = {{}, {2, 0}};
    timer_t timer;
    CHECK(timer_create(CLOCK_MONOTONIC, &ending, &timer) || timer_settime(timer, 0, &soon, nullptr));
    if (!skips) MPI_Barrier(MPI_COMM_WORLD);  // WAITS
    else sleep(10);
}

int main(int count, char **given) {
    REQUIRE(count == 3 && getenv("OMPI_COMM_WORLD_RANK"));
    rank = atoi(getenv("OMPI_COMM_WORLD_RANK")), ranks = atoi(getenv("OMPI_COMM_WORLD_SIZE"));
    alarm(120);
#ifdef WITH_MPI
    CHECK(MPI_Init(&count, &given));
#endif
    int status = run_mode(given, {{"pageable", pageable},
                                  {"pinned", pinned},
                                  {"shared", shared},
                                  {"collective", [] { collective(-1); }},
                                  {"skipping", skipping}});
#ifdef WITH_MPI
    CHECK(MPI_Finalize());
#endif
    return status;
}
