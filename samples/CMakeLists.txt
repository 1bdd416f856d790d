find_package(CLI11 REQUIRED)

separate_arguments(weft_sample_flags UNIX_COMMAND "${WEFT_SAMPLE_FLAGS}")
add_compile_options(${weft_sample_flags})

# weft_add_sample(NAME [NO_INSTALL] [LIBRARIES target...])
# Builds the program NAME from the sources in the calling directory, into <build>/bin, and installs it.
# A NO_INSTALL program is built only with the tests, or as a named target.
function(weft_add_sample name)
  cmake_parse_arguments(PARSE_ARGV 1 sample NO_INSTALL "" LIBRARIES)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE weft-sample-common ${sample_LIBRARIES})
  weft_reuse_precompiled_header(${name} weft-sample-common)
  weft_configure_target(${name})
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
    INSTALL_RPATH $ORIGIN/${bin_to_lib})
  add_dependencies(weft-samples ${name})
  if(sample_NO_INSTALL)
    set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL $<NOT:$<BOOL:${WEFT_BUILD_TESTS}>>)
  elseif(WEFT_INSTALL)
    install(TARGETS ${name})
  endif()
endfunction()

add_custom_target(weft-samples)

# Every directory with a CMakeLists.txt is built: a new sample needs no entry here.
file(GLOB list_files CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(list_file IN LISTS list_files)
  cmake_path(GET list_file PARENT_PATH directory)
  add_subdirectory(${directory})
endforeach()
