set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  # Not installed, so that the package does not depend on one MPI.
  weft_add_sample(weft-mpi-client NO_INSTALL LIBRARIES MPI::MPI_CXX)
else()
  message(STATUS "No MPI found: weft-mpi-client is not built")
endif()
