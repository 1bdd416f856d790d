add_subdirectory(collect)
add_subdirectory(consume)
add_subdirectory(readout)
add_subdirectory(send)
