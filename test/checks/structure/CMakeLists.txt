add_test(NAME Structure.LayersIncludeOnlyLowerLayers COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/layers ${PROJECT_SOURCE_DIR})

separate_arguments(compiler_flags UNIX_COMMAND "${CMAKE_CXX_FLAGS}")
add_test(NAME Structure.HeadersReportUnsupportedToolchain
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/toolchain_error ${PROJECT_SOURCE_DIR} ${CMAKE_CXX_COMPILER} ${compiler_flags})

set_tests_properties(Structure.LayersIncludeOnlyLowerLayers Structure.HeadersReportUnsupportedToolchain
  PROPERTIES LABELS no-provider)
