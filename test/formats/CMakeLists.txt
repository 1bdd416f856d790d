# These use no provider. There is no point in running them in the VM, so the program is not named *-tests.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(weft-formats ${sources})
target_link_libraries(weft-formats PRIVATE weft-simulated-network GTest::gmock_main)
target_compile_definitions(weft-formats PRIVATE WEFT_FORMATS_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
weft_enable_warnings(weft-formats)
weft_compile_by_folder(weft-formats)
gtest_discover_tests(weft-formats DISCOVERY_MODE PRE_TEST)
