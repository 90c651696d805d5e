upcast_library(dist . upcast_support MPI::MPI_C)
target_compile_definitions(upcast_dist PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)

if(UPCAST_HAS_CUDA)
  target_sources(upcast_dist PRIVATE cuda/gpu.cpp cuda/nccl_communicator.cpp)
  target_link_libraries(upcast_dist PRIVATE upcast::nccl)
endif()
