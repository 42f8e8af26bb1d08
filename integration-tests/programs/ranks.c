/* Sums the MPI ranks, and then waits up to 300 s for the file `stop`. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, rank_count, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) {
        printf("%d ranks sum to %d\n", rank_count, sum);
        fflush(stdout);
    }
    for (int poll_count = 0; poll_count < 30000 && access("stop", F_OK) != 0; poll_count++) {
        usleep(10000);
    }
    return MPI_Finalize();
}
