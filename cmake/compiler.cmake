# Sets `output` to the name of the translation unit that compiles `source`: its directory, or a group of directories.
# Most of a file's compile time goes to templates that the other files instantiate too. In exchange, names with internal
# linkage must be unique in their unit.
function(weft_get_unity_group output source)
  cmake_path(ABSOLUTE_PATH source NORMALIZE)
  cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
  cmake_path(GET source PARENT_PATH group)
  if(group MATCHES "^(lib/[a-z]+)/")
    set(group ${CMAKE_MATCH_1})
  elseif(group MATCHES "^test/features/(asio|event_loop|setup|text_and_metrics)$")
    set(group test/integration)
  elseif(group MATCHES "^test/features/" AND NOT group MATCHES "/(rdm_endpoint|rpc)$")
    set(group test/features)
  endif()
  string(MAKE_C_IDENTIFIER "in/${group}" group)
  set(${output} ${group} PARENT_SCOPE)
endfunction()

# Enables the project's warnings for one target, and compiles its sources in unity groups.
# Neither setting reaches the code of weft's users.
function(weft_configure_target target)
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wconversion -Woverloaded-virtual
    -Wno-missing-field-initializers # Option structs are meant to be initialised in part.
    # GCC reports this wrongly where Asio's allocator for coroutine frames is partly inlined.
    $<$<CXX_COMPILER_ID:GNU>:-Wno-mismatched-new-delete>
    # clang reports Boost 1.81's uses of std::aligned_storage in the file that instantiates them.
    $<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>
    $<$<BOOL:${WEFT_WERROR}>:-Werror>)
  if(NOT WEFT_UNITY_BUILD)
    return()
  endif()
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    weft_get_unity_group(group ${source})
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # GCC treats the files of such a unit as headers.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()

# Compiles `target` with the precompiled header of `owner`, unless that has none.
function(weft_reuse_precompiled_header target owner)
  if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
    target_precompile_headers(${target} REUSE_FROM ${owner})
  endif()
endfunction()

if(PROJECT_IS_TOP_LEVEL AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # With Asio's templates, GCC otherwise spends about a sixth of its time in garbage collection.
  add_compile_options(--param=ggc-min-heapsize=2097152)
endif()

if(WEFT_SANITIZE)
  add_compile_options(-fsanitize=${WEFT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  if(WEFT_SANITIZE MATCHES undefined)
    add_compile_options(-fno-sanitize=vptr) # It needs a pipe, and some tests exhaust the descriptors.
  endif()
  add_link_options(-fsanitize=${WEFT_SANITIZE})
  add_compile_definitions(WEFT_SANITIZED)
  # ThreadSanitizer does not model atomic_thread_fence, which Asio and the shared-memory rings use.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
endif()
