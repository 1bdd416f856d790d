find_package(OpenSSL REQUIRED COMPONENTS Crypto)
weft_add_sample(weft-doctor LIBRARIES OpenSSL::Crypto)
# It is never timed, and -O0 takes a third of the time to compile. GCC then rejects the precompiled header.
if(CMAKE_BUILD_TYPE STREQUAL Release AND NOT WEFT_SAMPLE_FLAGS MATCHES "-O0")
  target_compile_options(weft-doctor PRIVATE -O0)
  set_target_properties(weft-doctor PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
endif()
