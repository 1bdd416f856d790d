find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
include(GoogleTest)
include(functions.cmake)

# The test programs link a library with assertions. The samples and the benchmarks link the one that is installed.
if(WEFT_ASSERTIONS)
  add_library(weft-asserting ALIAS weft)
else()
  weft_add_library(weft-asserting)
  target_compile_definitions(weft-asserting PRIVATE WEFT_ASSERTIONS)
  # A static library shares its inline functions with the program.
  target_compile_definitions(weft-asserting INTERFACE $<$<NOT:$<BOOL:${BUILD_SHARED_LIBS}>>:WEFT_ASSERTIONS>)
  target_compile_options(weft-asserting PRIVATE -Og)
endif()

# Optimising coroutine-heavy tests takes far longer than it saves.
separate_arguments(weft_test_flags UNIX_COMMAND "${WEFT_TEST_FLAGS}")
add_compile_options(${weft_test_flags})
add_compile_definitions(WEFT_SOURCE_DIRECTORY="${PROJECT_SOURCE_DIR}" WEFT_PROGRAM_DIRECTORY="${PROJECT_BINARY_DIR}/bin")

# Helpers that need neither Asio nor weft, and main().
file(GLOB sources CONFIGURE_DEPENDS support/*.cpp)
add_library(weft-test-support STATIC ${sources})
target_include_directories(weft-test-support PUBLIC .)
target_link_libraries(weft-test-support PUBLIC GTest::gmock Threads::Threads
  PRIVATE PkgConfig::weft_libfabric PkgConfig::weft_openssl)
weft_configure_target(weft-test-support)
# In its own object file, so that a program can define another main().
set_source_files_properties(support/main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Helpers that need them, and the precompiled header of the test programs.
file(GLOB sources CONFIGURE_DEPENDS support/fabric/*.cpp)
add_library(weft-test-fixtures STATIC ${sources})
target_include_directories(weft-test-fixtures PUBLIC ${PROJECT_SOURCE_DIR}/lib)
target_link_libraries(weft-test-fixtures PUBLIC weft-asserting weft-test-support)
target_precompile_headers(weft-test-fixtures PRIVATE
  <boost/asio.hpp> <boost/asio/experimental/awaitable_operators.hpp> <weft/weft.hpp> <gmock/gmock.h>
  <filesystem> <format> <fstream> <random> <ranges>)
weft_configure_target(weft-test-fixtures)

# A directory with a CMakeLists.txt builds its own programs. The other features make up weft-tests.
file(GLOB directories CONFIGURE_DEPENDS LIST_DIRECTORIES true RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} checks/* features/* stress/*)
foreach(directory IN LISTS directories ITEMS bench formats)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${directory}/CMakeLists.txt)
    add_subdirectory(${directory})
  else()
    file(GLOB sources CONFIGURE_DEPENDS ${directory}/*.cpp)
    list(APPEND feature_sources ${sources})
  endif()
endforeach()

weft_add_test_program(weft-tests SOURCES ${feature_sources} bench/harness/heap.cpp LIBRARIES rapidcheck)
weft_discover_tests(weft-tests)
# All but the tests of several rails, of link failures, and of handshakes that are forged on the network.
weft_discover_tests(weft-tests ON shared-memory FILTER "PubSub.*:Channel*:Tls.*:SocketCompatibility/weft.*:On/Extents.*/channel*:\
On/Extents.*/stream:Tokens.*:WithTimeout.*:-ChannelRails.*:ChannelAddresses.*:ChannelLinkFailure.*:ChannelHandshake.*")
weft_discover_tests(weft-tests ON rdm-rails
  FILTER "PubSub*:RdmRail*:Channel*:Tls.*:SocketCompatibility/weft.*:On/Extents.*/channel*:-ChannelHandshake.*")
weft_discover_tests(weft-tests ON copying-rdm-rails FILTER "PubSub.Every*:RdmRail*:ChannelBulk.*:ChannelPeer.*:ChannelNotification.*:On/Extents.*/channel*")
weft_discover_tests(weft-tests ON strict-nic FILTER "PubSub.*:Channel*:Tls.*:SocketCompatibility/weft.*")
# With a pre-shared key. OpenSSL allocates for each record.
weft_discover_tests(weft-tests ON tls FILTER "PubSub*:ChannelMessages.*:ChannelClose.*:ChannelBulk.*Cancel*:\
ChannelRails.*:SocketCompatibility/weft.*:ChannelAddresses.AddressCount*:On/Extents.*/channel*:-*DoesNotAllocate")
weft_discover_tests(weft-tests ON tls-authenticated
  FILTER "ChannelBulk.*Listener*:ChannelBulk.NoWriteAfter*:ChannelRails.*Striped*:ChannelRails.BrokenRail*")

# Subsets of those sources, for the short sanitizer runs.
file(GLOB sources CONFIGURE_DEPENDS features/asio/*.cpp)
weft_add_test_program(weft-binding-tests SOURCES ${sources} LIBRARIES rapidcheck)
set(sources ${feature_sources})
list(FILTER sources INCLUDE REGEX "thread_test\\.cpp$")
weft_add_test_program(weft-thread-tests RPC SOURCES ${sources} features/rpc/thread_test.cpp)
set_target_properties(weft-binding-tests weft-thread-tests PROPERTIES EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF)

add_subdirectory(environments)
