# A separate program, since it replaces operator new and two of libfabric's functions.
weft_add_test_program(weft-fault-tests LIBRARIES ${CMAKE_DL_LIBS})
weft_discover_tests(weft-fault-tests)
weft_discover_tests(weft-fault-tests ON shared-memory FILTER "FaultMatrix.*:Shortage.*")
