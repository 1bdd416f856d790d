# With LD_PRELOAD or LD_LIBRARY_PATH, it stands in for the driver in any program.
add_library(weft-test-cuda-driver SHARED driver/driver.cpp)
target_include_directories(weft-test-cuda-driver PRIVATE ../.. ${PROJECT_SOURCE_DIR}/lib)
target_link_libraries(weft-test-cuda-driver PRIVATE Threads::Threads)
set_target_properties(weft-test-cuda-driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/driver CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
weft_configure_target(weft-test-cuda-driver)

# With WEFT_TEST_GPU set, the same tests run on the installed driver.
weft_add_test_program(weft-cuda-tests RPC LIBRARIES ${CMAKE_DL_LIBS})
target_compile_definitions(weft-cuda-tests PRIVATE WEFT_TEST_CUDA_DRIVER="$<TARGET_FILE:weft-test-cuda-driver>")
add_dependencies(weft-cuda-tests weft-test-cuda-driver)
weft_discover_tests(weft-cuda-tests)
weft_discover_tests(weft-cuda-tests ON shared-memory FILTER "*:-CudaOverRails.*")
weft_discover_tests(weft-cuda-tests ON strict-nic FILTER "*:-CudaOverRails.*")
weft_discover_tests(weft-cuda-tests ON copying-rdm-rails FILTER "*/hd:*/dh:*/dd")
weft_discover_tests(weft-cuda-tests ON tls FILTER "*.PutsGets*/dd")
