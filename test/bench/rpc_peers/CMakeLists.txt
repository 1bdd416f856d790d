# The peers of the benchmarks of calls. Only ./dev bench builds them.
find_package(PkgConfig REQUIRED)

function(weft_add_rpc_peer name package)
  pkg_check_modules(${name} QUIET IMPORTED_TARGET ${package})
  if(NOT ${name}_FOUND)
    return()
  endif()
  add_executable(weft-bench-${name} EXCLUDE_FROM_ALL ${name}.cpp)
  target_link_libraries(weft-bench-${name} PRIVATE PkgConfig::${name})
  target_compile_options(weft-bench-${name} PRIVATE -O2 -DNDEBUG)
  # Cap'n Proto 0.9 is not valid C++20.
  set_target_properties(weft-bench-${name} PROPERTIES CXX_STANDARD 17 RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  weft_configure_target(weft-bench-${name})
  add_dependencies(weft-bench-peers weft-bench-${name})
endfunction()

add_custom_target(weft-bench-peers)
weft_add_rpc_peer(grpc grpc++)
weft_add_rpc_peer(capnp capnp-rpc)
