# The harness replaces malloc, as the sanitizers do.
if(WEFT_SANITIZE)
  return()
endif()

find_package(CLI11 REQUIRED)

add_subdirectory(rpc_peers)
add_subdirectory(pubsub_peers)

# The command line, the runner and the reports are never timed, so they keep WEFT_TEST_FLAGS. As an archive they are
# linked last, and the timed code keeps its own copies of inline functions.
file(GLOB untimed_sources CONFIGURE_DEPENDS harness/*.cpp)
list(FILTER untimed_sources EXCLUDE REGEX "/(clock|heap|session)\\.cpp$")
add_library(weft-bench-harness STATIC ${untimed_sources})
target_include_directories(weft-bench-harness PUBLIC .)
target_link_libraries(weft-bench-harness PUBLIC weft::rpc weft-test-support PRIVATE CLI11::CLI11)
weft_configure_target(weft-bench-harness)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/(pubsub|rpc)_peers/")
list(REMOVE_ITEM sources ${untimed_sources})
add_executable(weft-bench ${sources})
target_include_directories(weft-bench PRIVATE ${PROJECT_SOURCE_DIR}/samples)
target_link_libraries(weft-bench PRIVATE weft-bench-harness PkgConfig::weft_openssl ${CMAKE_DL_LIBS})
target_compile_definitions(weft-bench PRIVATE WEFT_STRICT_NIC="$<TARGET_FILE:weft-strict-nic>"
  WEFT_NEWEST_UCX="${PROJECT_BINARY_DIR}/conda/ucx/bin/ucx_perftest")
add_dependencies(weft-bench weft-strict-nic)
target_compile_options(weft-bench PRIVATE -O2 -DNDEBUG) # Overrides WEFT_TEST_FLAGS.
target_precompile_headers(weft-bench PRIVATE <boost/asio.hpp> <weft/weft.hpp> <format> <print>)
set_target_properties(weft-bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
weft_configure_target(weft-bench)

# Every scenario must run. Counts do not depend on the machine's load, so their targets must hold too; times do.
function(weft_add_bench_test name)
  add_test(NAME Bench.${name}
    COMMAND weft-bench ${ARGN} --rounds 1 --seconds 0.005 --sizes 3000,700K --except 10,000 --check counts)
  set_tests_properties(Bench.${name} PROPERTIES LABELS bench SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()

# Callgrind uses one core, so these run beside other tests.
weft_add_bench_test(InstructionCountsMeetTargets instructions/)
weft_add_bench_test(RdmCostGrowsLinearly growth/rdm)
weft_add_bench_test(OtherCostsGrowLinearly growth/ --skip growth/rdm)
weft_add_bench_test(MemoryCountsMeetTargets allocations/ memory/)
weft_add_bench_test(OtherScenariosRun --skip instructions/,growth/,allocations/,memory/)
# Both processes of a scenario spin.
set_tests_properties(Bench.MemoryCountsMeetTargets Bench.OtherScenariosRun PROPERTIES RUN_SERIAL ON)
