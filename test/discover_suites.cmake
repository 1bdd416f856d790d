# CTest includes this file, through weft_discover_tests.

# Adds one test for each suite of the GoogleTest `program`, which runs those of its cases that match `filter`.
# The remaining arguments are the tests' properties.
function(weft_add_suites program prefix filter)
  if(NOT EXISTS ${program})
    cmake_path(GET program FILENAME name)
    add_test(${prefix}${name}_NOT_BUILT ${program})
    return()
  endif()
  string(MD5 filter_hash ${filter})
  set(cache_file ${program}.${filter_hash}.txt)
  if(${program} IS_NEWER_THAN ${cache_file})
    execute_process(COMMAND ${program} --gtest_list_tests --gtest_filter=${filter}
      OUTPUT_VARIABLE listing TIMEOUT 60 COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX REPLACE " *#[^\n]*" "" listing "${listing}")
    file(WRITE ${cache_file} "${listing}")
  endif()
  file(READ ${cache_file} listing)
  # A suite is a line "NAME.", followed by an indented line for each case.
  string(REGEX MATCHALL "[^ \n]+\\.(\n  [^\n]+)+" suites "${listing}")
  foreach(cases IN LISTS suites)
    string(REPLACE "\n  " ";" cases "${cases}")
    list(POP_FRONT cases suite)
    list(TRANSFORM cases PREPEND ${suite})
    list(JOIN cases : cases)
    string(REGEX REPLACE "\\.$" "" name ${prefix}${suite})
    add_test(${name} ${program} --gtest_filter=${cases})
    set_tests_properties(${name} PROPERTIES ${ARGN})
  endforeach()
endfunction()
