weft_add_test_program(weft-soak-tests RPC)

# The default suite has a few seconds of it. The label `soak` runs it for WEFT_SOAK_SECONDS (1200).
foreach(transport tcp shared-memory rdm-rails)
  weft_discover_tests(weft-soak-tests ON ${transport})
  list(GET weft_transport_${transport} 1 setting)
  weft_add_extended_test(LongSoak.${transport} LABELS soak PROPERTIES ENVIRONMENT_MODIFICATION ${setting} TIMEOUT 0
    COMMAND bash -c [[WEFT_SOAK_SECONDS=${WEFT_SOAK_SECONDS:-1200} exec "$0" --gtest_brief=1]] $<TARGET_FILE:weft-soak-tests>)
endforeach()
