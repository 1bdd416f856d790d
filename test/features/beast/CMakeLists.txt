# Separate from weft-tests, since these need OpenSSL and weft-bridge.
find_package(OpenSSL REQUIRED)

weft_add_test_program(weft-beast-tests LIBRARIES OpenSSL::SSL)
if(WEFT_BUILD_SAMPLES)
  target_compile_definitions(weft-beast-tests PRIVATE WEFT_HAS_SAMPLES)
  add_dependencies(weft-beast-tests weft-bridge)
endif()
weft_discover_tests(weft-beast-tests)
weft_discover_tests(weft-beast-tests ON shared-memory)
