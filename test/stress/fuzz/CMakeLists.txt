# libFuzzer comes with clang. The preset `fuzz` builds these, with the sanitizers, and runs them.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  return()
endif()

# The parts of the library that read outside input, built again so that the fuzzer sees their branches.
set(lib ${PROJECT_SOURCE_DIR}/lib)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS
  ${lib}/base/*.cpp ${lib}/channel/protocol/*.cpp ${lib}/pubsub/protocol/*.cpp
  ${lib}/rpc/protocol/*.cpp ${lib}/tagged/protocol/*.cpp ${lib}/tls/*.cpp)
add_library(weft-fuzzed STATIC EXCLUDE_FROM_ALL ${sources}
  ${lib}/memory/extents.cpp ${lib}/memory/ticket.cpp ${lib}/tagged/contact_file.cpp
  ${lib}/transport/copy_access.cpp ${lib}/transport/message_queue.cpp ${lib}/transport/overflow_protocol.cpp
  ${lib}/transport/shared_copy.cpp ${lib}/transport/shm/guarded_copy.cpp)
target_include_directories(weft-fuzzed PUBLIC ${PROJECT_SOURCE_DIR}/include ${lib})
# Only its headers: Debian's libfabric brings signal handlers that would take a crash from the fuzzer.
target_include_directories(weft-fuzzed SYSTEM PUBLIC ${weft_libfabric_INCLUDE_DIRS})
target_compile_definitions(weft-fuzzed PUBLIC _GLIBCXX_ASSERTIONS WEFT_ASSERTIONS)
target_link_libraries(weft-fuzzed PUBLIC weft::boost PkgConfig::weft_openssl)
target_compile_options(weft-fuzzed PUBLIC -O1 -fsanitize=fuzzer-no-link)
set_target_properties(weft-fuzzed PROPERTIES EXPORT_COMPILE_COMMANDS OFF) # clang-tidy has seen them.
weft_configure_target(weft-fuzzed)

file(GLOB seed_directories LIST_DIRECTORIES true ${PROJECT_SOURCE_DIR}/test/formats/version*)
add_custom_target(weft-fuzzers)
foreach(name channel pubsub queue rail rdm ring rpc text tls)
  add_executable(weft-fuzz-${name} EXCLUDE_FROM_ALL ${name}.cpp)
  target_link_libraries(weft-fuzz-${name} PRIVATE weft-fuzzed)
  target_link_options(weft-fuzz-${name} PRIVATE -fsanitize=fuzzer)
  weft_configure_target(weft-fuzz-${name})
  add_dependencies(weft-fuzzers weft-fuzz-${name})
  weft_add_extended_test(Fuzz.${name} LABELS fuzz PROPERTIES TIMEOUT 0
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run $<TARGET_FILE:weft-fuzz-${name}> ${PROJECT_BINARY_DIR}/${name} ${seed_directories})
endforeach()
target_include_directories(weft-fuzz-rdm PRIVATE ../..)
target_include_directories(weft-fuzz-rpc PRIVATE ../..)
target_include_directories(weft-fuzz-rpc SYSTEM PRIVATE ${WEFT_PROTOZERO_INCLUDE_DIR})
