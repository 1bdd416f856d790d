if(NOT WEFT_BUILD_SAMPLES)
  return()
endif()

weft_add_test_program(weft-sample-tests)
target_include_directories(weft-sample-tests PRIVATE ${PROJECT_SOURCE_DIR}/samples)
target_compile_definitions(weft-sample-tests PRIVATE WEFT_TEST_CUDA_DRIVER="$<TARGET_FILE:weft-test-cuda-driver>")
add_dependencies(weft-sample-tests weft-samples weft-test-cuda-driver)
weft_discover_tests(weft-sample-tests)
