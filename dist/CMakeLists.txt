upcast_library(dist . MPI::MPI_C)
