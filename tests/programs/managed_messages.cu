// Two ranks swap managed buffers that kernels have just filled. Build it with -ccbin mpicxx.
#include "modes.h"
#include <mpi.h>

constexpr int kWords = 1 << 20;

__global__ void add_rank(int *values, int rank) { values[blockIdx.x * kCount + threadIdx.x] += rank + 1; }

int main(int count, char **given) {
    int rank, *own, *other;
    CHECK(MPI_Init(&count, &given));
    CHECK(MPI_Comm_rank(MPI_COMM_WORLD, &rank));
    for (int **values : {&own, &other}) {
        CHECK(cudaMallocManaged(values, kWords * sizeof(int)));
        CHECK(cudaMemset(*values, 0, kWords * sizeof(int)));
    }
    add_rank<<<kWords / kCount, kCount>>>(own, rank);
    CHECK(cudaDeviceSynchronize());
    CHECK(MPI_Sendrecv(own, kWords, MPI_INT, 1 - rank, 0, other, kWords, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD,
                       MPI_STATUS_IGNORE));
    add_rank<<<kWords / kCount, kCount>>>(other, rank);
    CHECK(cudaDeviceSynchronize());
    for (int i = 0; i < kWords; ++i) REQUIRE(other[i] == 3);
    puts("ok");
    return MPI_Finalize();
}
