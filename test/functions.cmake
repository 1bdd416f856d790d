# weft_add_test_program(NAME [RPC] [SOURCES file...] [LIBRARIES target...])
# A GoogleTest program on the fixtures. The default SOURCES are those in the calling directory.
function(weft_add_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 program RPC "" "SOURCES;LIBRARIES")
  if(NOT program_SOURCES)
    file(GLOB program_SOURCES CONFIGURE_DEPENDS *.cpp)
  endif()
  add_executable(${name} ${program_SOURCES})
  target_link_libraries(${name} PRIVATE ${program_LIBRARIES} weft-test-fixtures)
  if(program_RPC)
    target_include_directories(${name} SYSTEM PRIVATE ${WEFT_PROTOZERO_INCLUDE_DIR})
  endif()
  weft_reuse_precompiled_header(${name} weft-test-fixtures)
  weft_configure_target(${name})
endfunction()

# weft_add_compile_test(NAME SOURCE [FLAGS flag...] [PROPERTIES ...])
# A test that runs the compiler on SOURCE, without generating code.
function(weft_add_compile_test name source)
  cmake_parse_arguments(PARSE_ARGV 2 test "" "" "FLAGS;PROPERTIES")
  separate_arguments(flags UNIX_COMMAND "${CMAKE_CXX_FLAGS}")
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT CMAKE_DISABLE_PRECOMPILE_HEADERS AND NOT CMAKE_CONFIGURATION_TYPES)
    # The test programs' precompiled header. GCC parses its text instead if the flags are incompatible.
    list(APPEND flags $<TARGET_PROPERTY:GTest::gtest,INTERFACE_COMPILE_OPTIONS>
      $<LIST:TRANSFORM,$<TARGET_PROPERTY:weft-test-fixtures,COMPILE_DEFINITIONS>,PREPEND,-D>
      -include $<TARGET_PROPERTY:weft-test-fixtures,BINARY_DIR>/CMakeFiles/weft-test-fixtures.dir/cmake_pch.hxx)
  endif()
  set(include_directories $<TARGET_PROPERTY:weft-test-fixtures,INCLUDE_DIRECTORIES> ${WEFT_PROTOZERO_INCLUDE_DIR})
  add_test(NAME ${name} COMMAND_EXPAND_LISTS
    COMMAND ${CMAKE_CXX_COMPILER} ${flags} ${test_FLAGS} "-I$<JOIN:${include_directories},;-I>" -std=c++23 -fsyntax-only -x c++ ${source})
  set_tests_properties(${name} PROPERTIES LABELS no-provider ${test_PROPERTIES})
endfunction()

# For each transport: the prefix of its tests' names, and the setting that puts channels and streams on it.
set(weft_transport_tcp "" WEFT_TEST_PROVIDER=string_append:)
set(weft_transport_shared-memory SharedMemory. WEFT_TEST_SHARED_MEMORY=set:1)
set(weft_transport_rdm-rails RdmRails. WEFT_TEST_RDM_RAILS=set:rxm)
set(weft_transport_copying-rdm-rails CopyingRdmRails. WEFT_TEST_RDM_RAILS=set:rxm-copying)
set(weft_transport_tls Encrypted. WEFT_TEST_TLS=set:encrypt)
set(weft_transport_tls-authenticated Authenticated. WEFT_TEST_TLS=set:authenticate)
set(weft_transport_strict-nic StrictNic. LD_PRELOAD=path_list_append:$<TARGET_FILE:weft-strict-nic>)

# weft_discover_tests(TARGET [ON transport] [FILTER gtest_filter])
# Adds the program's tests to the default suite, labelled with the transport (default: tcp). On tcp each case is a test
# with its own process. On the other transports each suite is, because starting a process costs more than most cases.
function(weft_discover_tests target)
  cmake_parse_arguments(PARSE_ARGV 1 tests "" "ON;FILTER" "")
  if(NOT DEFINED tests_ON)
    set(tests_ON tcp)
  elseif(tests_ON STREQUAL strict-nic)
    if(WEFT_SANITIZE)
      return() # A sanitized library cannot be preloaded into the tools that tests start.
    endif()
    add_dependencies(${target} weft-strict-nic)
  endif()
  list(GET weft_transport_${tests_ON} 0 prefix)
  list(GET weft_transport_${tests_ON} 1 setting)
  set(properties LABELS ${tests_ON} ENVIRONMENT_MODIFICATION ${setting} FAIL_REGULAR_EXPRESSION "cannot be preloaded")
  if(NOT DEFINED tests_FILTER)
    set(tests_FILTER *)
  endif()
  if(tests_ON STREQUAL tcp OR CMAKE_CONFIGURATION_TYPES) # The script below names the program of one configuration.
    gtest_discover_tests(${target} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
      TEST_PREFIX "${prefix}" TEST_FILTER ${tests_FILTER} PROPERTIES ${properties})
    return()
  endif()
  list(JOIN properties "]] [[" properties)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${target}-${tests_ON}.cmake)
  file(GENERATE OUTPUT ${script} CONTENT "include([[${CMAKE_CURRENT_FUNCTION_LIST_DIR}/discover_suites.cmake]])
weft_add_suites([[$<TARGET_FILE:${target}>]] ${prefix} [[${tests_FILTER}]] [[${properties}]])\n")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${script})
endfunction()

# weft_add_extended_test(NAME LABELS label... [CONDA environment] [SHARDS count] [PROPERTIES ...] COMMAND ...)
# A test outside the default suite: `ctest -C Extended -L LABEL` runs it, as the presets do. CONDA installs that
# environment into <build>/conda first. SHARDS splits a GoogleTest program into that many tests.
function(weft_add_extended_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "CONDA;SHARDS" "LABELS;PROPERTIES;COMMAND")
  set(names ${name})
  if(test_SHARDS)
    math(EXPR last_index "${test_SHARDS} - 1")
    set(names "")
    foreach(index RANGE ${last_index})
      list(APPEND names ${name}/${index})
    endforeach()
  endif()
  foreach(name IN LISTS names)
    add_test(NAME ${name} CONFIGURATIONS Extended WORKING_DIRECTORY ${PROJECT_BINARY_DIR} COMMAND ${test_COMMAND})
    # A filter that matches no test is an error.
    set_tests_properties(${name} PROPERTIES LABELS "${test_LABELS}" FIXTURES_REQUIRED "${test_CONDA}" TIMEOUT 10800
      FAIL_REGULAR_EXPRESSION "= *\\] 0 tests from" ${test_PROPERTIES})
    if(test_SHARDS)
      list(FIND names ${name} index)
      set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT GTEST_TOTAL_SHARDS=${test_SHARDS} GTEST_SHARD_INDEX=${index})
    endif()
  endforeach()
endfunction()
