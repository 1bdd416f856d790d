file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(weft-sample-common STATIC ${sources})
target_include_directories(weft-sample-common PUBLIC ..)
target_link_libraries(weft-sample-common PUBLIC weft::weft PRIVATE CLI11::CLI11)
target_compile_definitions(weft-sample-common PUBLIC WEFT_SAMPLE_VERSION="${PROJECT_VERSION}")
weft_configure_target(weft-sample-common)
# CLI11 and Boost.JSON are slow to optimise, and never timed.
set_source_files_properties(command_line.cpp json.cpp PROPERTIES
  COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
# Every program reuses it.
target_precompile_headers(weft-sample-common PRIVATE
  <boost/asio.hpp> <boost/asio/experimental/awaitable_operators.hpp> <weft/weft.hpp> <filesystem> <format>)
