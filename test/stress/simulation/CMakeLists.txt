# Shared with test/formats.
add_library(weft-simulated-network STATIC network.cpp)
target_include_directories(weft-simulated-network PUBLIC ../.. ${PROJECT_SOURCE_DIR}/lib)
target_link_libraries(weft-simulated-network PUBLIC weft-asserting)
target_compile_definitions(weft-simulated-network PUBLIC WEFT_ASSERTIONS)
target_compile_options(weft-simulated-network PRIVATE -O1)
weft_configure_target(weft-simulated-network)

# The protocols of channels, calls and tagged messages without a provider.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/network\\.cpp$")
add_executable(weft-simulation ${sources})
target_link_libraries(weft-simulation PRIVATE weft-simulated-network GTest::gmock_main)
target_compile_options(weft-simulation PRIVATE -O1)
weft_configure_target(weft-simulation)
gtest_discover_tests(weft-simulation DISCOVERY_MODE PRE_TEST PROPERTIES LABELS no-provider)
