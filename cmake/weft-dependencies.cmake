# The compiler and the libraries that weft needs. Used by its own build and by the installed weft-config.cmake.
set(WEFT_MIN_BOOST 1.81)
set(WEFT_MIN_LIBFABRIC 1.17)

# Ends the calling function with `text` in the variable that its error_variable names.
macro(_weft_return_error text)
  set(${error_variable} "${text}" PARENT_SCOPE)
  return()
endmacro()

# Defines the targets weft::boost, PkgConfig::weft_libfabric and Threads::Threads, and WEFT_PROTOZERO_INCLUDE_DIR if
# protozero is installed. Sets error_variable to a one-line message on failure, and clears it otherwise.
function(weft_find_dependencies error_variable)
  set(${error_variable} "" PARENT_SCOPE)

  set(min_version_GNU 16)
  set(min_version_Clang 22)
  if(NOT CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL "${min_version_${CMAKE_CXX_COMPILER_ID}}")
    _weft_return_error("weft needs GCC 16 or clang 22, but ${CMAKE_CXX_COMPILER} is version ${CMAKE_CXX_COMPILER_VERSION}.")
  endif()
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    include(CheckCXXSourceCompiles)
    check_cxx_source_compiles("#include <cstddef>\nstatic_assert(_GLIBCXX_RELEASE >= 16, \"\");\nint main() {}" WEFT_HAS_LIBSTDCXX_16)
    if(NOT WEFT_HAS_LIBSTDCXX_16)
      unset(WEFT_HAS_LIBSTDCXX_16 CACHE)
      _weft_return_error("weft needs the libstdc++ of GCC 16: add --gcc-install-dir=DIRECTORY to CMAKE_CXX_FLAGS.")
    endif()
  endif()

  find_package(Threads QUIET)
  find_package(PkgConfig QUIET)
  if(NOT Threads_FOUND OR NOT PkgConfig_FOUND)
    _weft_return_error("weft needs POSIX threads and pkg-config (Debian: pkgconf).")
  endif()
  pkg_check_modules(weft_libfabric QUIET IMPORTED_TARGET libfabric>=${WEFT_MIN_LIBFABRIC})
  if(NOT weft_libfabric_FOUND)
    _weft_return_error("weft needs libfabric ${WEFT_MIN_LIBFABRIC} or later: install it (Debian: libfabric-dev), or add its prefix to CMAKE_PREFIX_PATH.")
  endif()

  find_path(WEFT_PROTOZERO_INCLUDE_DIR protozero/basic_pbf_writer.hpp) # Only for weft::rpc.

  if(TARGET weft::boost)
    return()
  endif()
  # The project's own choice of Boost takes precedence.
  if(Boost_DIR AND NOT TARGET Boost::headers)
    find_package(Boost ${WEFT_MIN_BOOST} QUIET CONFIG)
  endif()
  if(TARGET Boost::headers)
    add_library(weft::boost INTERFACE IMPORTED)
    target_link_libraries(weft::boost INTERFACE Boost::headers)
    return()
  endif()
  # Not find_package: a header-only Boost, such as conda-forge's, has no CMake package, and the system's would be found.
  find_path(Boost_INCLUDE_DIR boost/version.hpp
    PATHS ${Boost_ROOT} ${BOOST_ROOT} ENV Boost_ROOT ENV BOOST_ROOT PATH_SUFFIXES include NO_DEFAULT_PATH)
  find_path(Boost_INCLUDE_DIR boost/version.hpp)
  set(advice "install them (Debian 12: libboost1.81-dev), or add their prefix to CMAKE_PREFIX_PATH")
  if(NOT Boost_INCLUDE_DIR)
    _weft_return_error("weft needs the headers of Boost ${WEFT_MIN_BOOST} or later: ${advice}.")
  endif()
  file(STRINGS ${Boost_INCLUDE_DIR}/boost/version.hpp version_line REGEX "^#define BOOST_LIB_VERSION")
  string(REGEX REPLACE "[^\"]*\"([0-9]+)_([0-9]+).*" "\\1.\\2" boost_version "${version_line}")
  if(boost_version VERSION_LESS WEFT_MIN_BOOST)
    set(old_directory ${Boost_INCLUDE_DIR})
    unset(Boost_INCLUDE_DIR CACHE)
    _weft_return_error("weft needs the headers of Boost ${WEFT_MIN_BOOST} or later, but ${old_directory} has ${boost_version}: ${advice}.")
  endif()
  if(NOT weft_FIND_QUIETLY)
    message(STATUS "weft uses Boost ${boost_version} in ${Boost_INCLUDE_DIR}")
  endif()
  add_library(weft::boost INTERFACE IMPORTED)
  target_include_directories(weft::boost INTERFACE ${Boost_INCLUDE_DIR})
endfunction()
