# `cpack` in the build directory makes one .deb, with the library, its headers and the programs.
set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_MAINTAINER "The weft developers")
set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS
  "libfabric-dev (>= ${WEFT_MIN_LIBFABRIC}), libboost-dev (>= ${WEFT_MIN_BOOST}) | libboost1.81-dev, libssl-dev, pkgconf")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS libprotozero-dev)
include(CPack)
