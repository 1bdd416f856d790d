# Separate from weft-tests, which shows that the rest of weft needs no protozero.
find_package(PkgConfig REQUIRED)
pkg_check_modules(protobuf REQUIRED IMPORTED_TARGET protobuf)

weft_add_test_program(weft-rpc-tests RPC LIBRARIES rapidcheck PkgConfig::protobuf)
weft_discover_tests(weft-rpc-tests)
weft_discover_tests(weft-rpc-tests ON shared-memory FILTER "Rpc*:-RpcCodec*:RpcFailureTexts.*")
weft_discover_tests(weft-rpc-tests ON rdm-rails FILTER "Rpc*:-RpcCodec*:RpcFailureTexts.*")
weft_discover_tests(weft-rpc-tests ON strict-nic FILTER "RpcMemory.*:RpcStreams.*")

# Each case must give exactly one error, which matches the pattern. GCC names the type before the error, and clang in it.
foreach(case "UNSUPPORTED;(unsupported_field|is_void_v)<(std::)?(__cxx11::)?list<int.*specialise weft::rpc::codec"
             "ARRAY;(unsupported_field|is_void_v)<inner>.*C array")
  list(GET case 0 name)
  list(GET case 1 pattern)
  weft_add_compile_test(RpcCompileError.${name} ${CMAKE_CURRENT_SOURCE_DIR}/compile_errors.cpp.in FLAGS -D${name}
    PROPERTIES PASS_REGULAR_EXPRESSION "${pattern}" FAIL_REGULAR_EXPRESSION "error: .*error: ")
endforeach()

# One compilation for all cases. It must give as many errors as there are cases, each with the text of one of them.
set(misuse ${CMAKE_CURRENT_SOURCE_DIR}/misuse.cpp.in)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${misuse})
file(READ ${misuse} source)
string(REGEX MATCHALL "// expect: [^\n]*" texts "${source}")
list(TRANSFORM texts REPLACE "// expect: " "")
list(LENGTH texts count)
list(JOIN texts "|" any_text)
string(REPEAT "error: [^\n]*(${any_text}).*" ${count} expected_errors)
string(REPEAT "error: .*" ${count} any_errors)
weft_add_compile_test(RpcCompileError.MISUSE ${misuse}
  PROPERTIES PASS_REGULAR_EXPRESSION "${expected_errors}" FAIL_REGULAR_EXPRESSION "${any_errors}error: ")
