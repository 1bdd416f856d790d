function(weft_configure_library target)
  target_compile_features(${target} PUBLIC cxx_std_23)
  target_include_directories(${target}
    PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
    PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  target_link_libraries(${target} PUBLIC weft::boost PkgConfig::weft_libfabric Threads::Threads
    PRIVATE PkgConfig::weft_openssl ${CMAKE_DL_LIBS})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  # Position-independent code would otherwise keep the compiler from inlining the library's own functions, and send
  # the calls among them through the PLT.
  target_compile_options(${target} PRIVATE -fno-semantic-interposition)
  target_link_options(${target} PRIVATE LINKER:-Bsymbolic-functions)
  # Packing two pointers into a vector register takes more instructions than storing each.
  target_compile_options(${target} PRIVATE -fno-tree-slp-vectorize)
  # Guessing a virtual call's target adds more instructions to the path of a small message than it saves.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-devirtualize-speculatively>)
  target_precompile_headers(${target} PRIVATE
    <algorithm> <chrono> <deque> <expected> <filesystem> <format> <functional> <map> <memory> <mutex> <ranges>
    <unordered_map> <vector> <boost/intrusive/list.hpp> <boost/intrusive/set.hpp> <boost/intrusive/unordered_set.hpp>)
  weft_configure_target(${target})
endfunction()

# This layer runs only during set-up and has no assertions, so it is compiled once, with little optimisation.
file(GLOB sources CONFIGURE_DEPENDS diagnosis/*.cpp)
add_library(weft-diagnosis OBJECT ${sources})
target_compile_options(weft-diagnosis PRIVATE $<$<CONFIG:Release,RelWithDebInfo>:-O1>)
weft_configure_library(weft-diagnosis)
if(WEFT_UNITY_BUILD)
  set_target_properties(weft-diagnosis PROPERTIES DISABLE_PRECOMPILE_HEADERS ON) # Only one unit would use it.
endif()

# Defines a target that compiles the library. The tests define a second one, with assertions.
function(weft_add_library target)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/diagnosis/[^/]*$")
  add_library(${target} ${sources})
  weft_configure_library(${target})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:weft-diagnosis>)
endfunction()

weft_add_library(weft)
add_library(weft::weft ALIAS weft)
set_target_properties(weft PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_definitions(weft PRIVATE $<$<BOOL:${WEFT_ASSERTIONS}>:WEFT_ASSERTIONS>)

# Its compiled half is in weft, and needs no protozero. Only its headers do.
add_library(weft-rpc INTERFACE)
add_library(weft::rpc ALIAS weft-rpc)
set_target_properties(weft-rpc PROPERTIES EXPORT_NAME rpc)
target_link_libraries(weft-rpc INTERFACE weft)
if(WEFT_PROTOZERO_INCLUDE_DIR)
  target_include_directories(weft-rpc SYSTEM INTERFACE $<BUILD_INTERFACE:${WEFT_PROTOZERO_INCLUDE_DIR}>)
endif()
