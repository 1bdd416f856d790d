# The C++ blocks of the manual. Those of the tutorial make a program. Each of the others is the body of a coroutine.

# Appends each block of a page to `output`, between `before` and `after`, in which @ID@ stands for a unique name
# and @PAGE@ for the page's.
function(weft_append_blocks output page before after)
  file(READ ${page} rest)
  cmake_path(GET page STEM PAGE)
  string(MAKE_C_IDENTIFIER ${PAGE} PAGE)
  if(PAGE STREQUAL README)
    # Its first example is a part of samples/echo.
    string(REGEX MATCH "\n## .*" rest "${rest}")
    set(PAGE readme)
  endif()
  set(code "${${output}}")
  foreach(index RANGE 99)
    string(FIND "${rest}" "```cpp\n" start)
    if(start EQUAL -1)
      break()
    endif()
    math(EXPR start "${start} + 7")
    string(SUBSTRING "${rest}" ${start} -1 rest)
    string(FIND "${rest}" "```" length)
    string(SUBSTRING "${rest}" 0 ${length} block)
    set(ID ${PAGE}_block_${index})
    string(CONFIGURE "${before}" opening @ONLY)
    string(APPEND code "${opening}${block}${after}")
  endforeach()
  set(${output} "${code}" PARENT_SCOPE)
endfunction()

file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})
set(fragments "#include \"settings.hpp\"\n")
foreach(page IN LISTS pages)
  if(page MATCHES "/tutorial\\.md$")
    weft_append_blocks(tutorial ${page} "" "")
  else()
    weft_append_blocks(fragments ${page}
      "struct @ID@ : docs::@PAGE@_page {\nasio::awaitable<void> run() {\n" "co_return;\n}\n};\n")
  endif()
endforeach()
foreach(name tutorial fragments)
  set(file ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  file(WRITE ${file}.new "${${name}}")
  file(COPY_FILE ${file}.new ${file} ONLY_IF_DIFFERENT)
endforeach()

weft_add_compile_test(Docs.FragmentsCompile ${CMAKE_CURRENT_BINARY_DIR}/fragments.cpp FLAGS -I${CMAKE_CURRENT_SOURCE_DIR})

add_executable(weft-tutorial ${CMAKE_CURRENT_BINARY_DIR}/tutorial.cpp)
target_link_libraries(weft-tutorial PRIVATE weft::rpc)
set_target_properties(weft-tutorial PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
weft_configure_target(weft-tutorial)

add_test(NAME Docs.TutorialRuns COMMAND weft-tutorial)
set_tests_properties(Docs.TutorialRuns PROPERTIES LABELS shared-memory PASS_REGULAR_EXPRESSION "^the sum is 1000000, over shm\nby a call, it is 1000000\n$")

weft_add_compile_test(Docs.TicketOfTemporaryGrantWarns ${CMAKE_CURRENT_SOURCE_DIR}/temporary_grant.cpp.in
  PROPERTIES PASS_REGULAR_EXPRESSION "warning: .*revokes its ticket")
