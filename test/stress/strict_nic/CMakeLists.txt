# It replaces two of libfabric's functions, in a program that links it first or has it in LD_PRELOAD.
file(GLOB provider_sources CONFIGURE_DEPENDS provider/*.cpp)
add_library(weft-strict-nic SHARED ${provider_sources})
target_include_directories(weft-strict-nic PUBLIC ../.. PRIVATE ${weft_libfabric_INCLUDE_DIRS})
target_link_libraries(weft-strict-nic PRIVATE weft::boost Threads::Threads ${CMAKE_DL_LIBS})
# Benchmarks run on it too. So it overrides WEFT_TEST_FLAGS, and has a name that they count as the provider's.
target_compile_options(weft-strict-nic PRIVATE -O3 -DNDEBUG -ftls-model=initial-exec)
set_target_properties(weft-strict-nic PROPERTIES
  OUTPUT_NAME strict-nic CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
weft_configure_target(weft-strict-nic)

add_library(weft-fake-verbs MODULE fake_verbs/devices.cpp)
weft_configure_target(weft-fake-verbs)

weft_add_test_program(weft-strict-nic-tests LIBRARIES weft-strict-nic)
target_compile_definitions(weft-strict-nic-tests PRIVATE WEFT_FAKE_VERBS="$<TARGET_FILE:weft-fake-verbs>"
  WEFT_TEST_CUDA_DRIVER="$<TARGET_FILE:weft-test-cuda-driver>")
target_include_directories(weft-strict-nic-tests PRIVATE ${PROJECT_SOURCE_DIR}/samples)
add_dependencies(weft-strict-nic-tests weft-fake-verbs weft-test-cuda-driver)
weft_discover_tests(weft-strict-nic-tests)
