# Runs of the test programs in other environments: on verbs, on other providers and on other versions of libfabric.
# Each has a label, and a preset of the same name. Labels that end in -quick are the subsets that CI runs.
set(conda ${PROJECT_BINARY_DIR}/conda)
set(vm ${PROJECT_SOURCE_DIR}/test/softroce-vm)
set(tests $<TARGET_FILE:weft-tests> --gtest_brief=1)
set(rpc_tests $<TARGET_FILE:weft-rpc-tests> --gtest_brief=1)
set(vm_properties RUN_SERIAL ON) # The emulated machine needs a core to itself.

if(WEFT_SANITIZE STREQUAL "thread")
  set(options PROPERTIES TIMEOUT 1800)
  weft_add_extended_test(Tsan.Threads LABELS tsan ${options} COMMAND weft-thread-tests --gtest_brief=1)
  weft_add_extended_test(Tsan.Library LABELS tsan-all ${options} COMMAND ${tests})
  foreach(transport tcp shared-memory rdm-rails)
    list(GET weft_transport_${transport} 1 setting)
    weft_add_extended_test(Tsan.Threads.${transport} LABELS tsan-all ${options} ENVIRONMENT_MODIFICATION ${setting}
      COMMAND weft-thread-tests --gtest_brief=1 --gtest_filter=Channel*:PubSub*:Rpc*)
  endforeach()
  return()
elseif(WEFT_SANITIZE)
  weft_add_extended_test(Asan.Binding LABELS asan-quick COMMAND weft-binding-tests --gtest_brief=1)
  # This build has no free lists, which hide some effects of a failed allocation.
  weft_add_extended_test(Asan.FailedAllocations LABELS asan-quick
    COMMAND weft-fault-tests --gtest_brief=1 --gtest_filter=*Alloc*)
  return()
elseif(NOT WEFT_BUILD_SAMPLES)
  return()
endif()

foreach(name libfabric-1.22 libfabric-2 psm3)
  add_test(NAME Conda.${name} CONFIGURATIONS Extended COMMAND ${PROJECT_SOURCE_DIR}/scripts/install-conda ${conda} ${name})
  set_tests_properties(Conda.${name} PROPERTIES FIXTURES_SETUP ${name} RESOURCE_LOCK conda)
endforeach()

weft_add_extended_test(Package LABELS package
  COMMAND ${PROJECT_SOURCE_DIR}/test/checks/package/run ${PROJECT_BINARY_DIR})

# verbs. Starting a process is slow under emulation, so each program runs whole.
# weft_add_verbs_test(NAME PROGRAM FILTER LABEL...)
function(weft_add_verbs_test name program filter)
  # The fault tests open a dozen connectionless endpoints in each of two processes, and each pins about 40 MiB.
  weft_add_extended_test(Verbs.${name} LABELS verbs ${ARGN}
    PROPERTIES ${vm_properties} ENVIRONMENT SOFTROCE_MEMORY=4096
    COMMAND env WEFT_TEST_PROVIDER=verbs ${vm} $<TARGET_FILE:${program}> --gtest_brief=1 --gtest_filter=${filter})
endfunction()

# Splits a program in two. Only the whole suite runs the tests that match `slow_filter`.
function(weft_add_verbs_tests program slow_filter)
  weft_add_verbs_test(${program} ${program} -${slow_filter} verbs-quick)
  weft_add_verbs_test(${program}.slow ${program} ${slow_filter})
endfunction()

string(JOIN : slow_tests
  # These hardly depend on the provider.
  *SharedMemory* *PoolReader.* InvalidPoolPeer.* MappedPool.* MessageQueue.* QueuedMessages.* PeerInOtherNamespace.*
  SameHost.* SocketCompatibility/tcp.* Tokens.* WithTimeout.* HostName.* Seed/* TlsRecords.* MultiplexedRail.*
  OverflowRail.* HandshakeScheduler.* TlsAddresses.* TlsRequestTag.*
  # These start processes or move much data.
  ChannelMessages.Gibibyte* ChannelRails.Slow* ChannelRails.SurvivesCut* NotificationOverRails.* ManyPeers*
  PubSubRails.* PubSub.Stopped* PubSub.Queues* PubSub.Limits* PubSub.Random* PubSub.OtherThreads* PubSub.Certificates*
  TlsWire.* TlsLoad.* TlsRegistration.* TlsOnPath.* TlsCapture.* RdmBetweenHosts.* On/RdmHazard.* On/RdmPeers.* On/RdmGuarantee.Frozen*
  On/RdmGuarantee.Encrypted*)
weft_add_verbs_tests(weft-tests ${slow_tests})
weft_add_verbs_tests(weft-rpc-tests "RpcCodec*:RpcBacklog*:RpcThreads.*:RpcCoroutineReuse.*:RpcBlockingHandlers.*:\
RpcLifecycle.Rolling*:RpcReplicas.Rolling*:RpcReplicas.Stopped*:RpcClientStreams.Try*:RpcClientStreams.Slow*")
weft_add_verbs_tests(weft-beast-tests Embedding.*:Layers.Curl*)
weft_add_verbs_tests(weft-fault-tests FaultMatrix.*:Shortage.*)
weft_add_verbs_tests(weft-strict-nic-tests MrMode.*)
weft_add_verbs_tests(weft-sample-tests "Object*:SmallObjectStore.*:*DaqSamples.*:Mpi*:DataServer.*:Perf*:*CommandLine.*:\
CopySample.*:EchoSamples*:ReadmeSample.*:Signals/*:Bridge*:Kv*Sample.*:DoctorBetweenHosts.*")
weft_add_extended_test(Verbs.EncryptedRails LABELS verbs PROPERTIES ${vm_properties}
  COMMAND env WEFT_TEST_PROVIDER=verbs ${vm} env WEFT_TEST_TLS=encrypt ${tests}
          --gtest_filter=ChannelRails.Messages*:ChannelRails.SurvivesCut*:ChannelRails.Killed*)
weft_add_verbs_test(weft-cuda-tests weft-cuda-tests *)
weft_add_verbs_test(weft-soak-tests weft-soak-tests *)

# Connectionless providers.
set(channels_fabrics PubSub.*:RdmRail*:Channel*:SocketCompatibility/weft.*:On/Extents.*/channel*)
set(channels_fabrics-quick PubSub.Every*:RdmRail*:ChannelBulk.*:ChannelPeer.Transfers*:On/Extents.*/channel*)
set(calls_fabrics Rpc*)
set(calls_fabrics-quick RpcMemory.*:RpcBetweenHosts.*)
set(needs_connections ChannelHandshake.*:RpcCodec.*)
set(needs_ip_addresses ChannelRails.*:ChannelLinkFailure.*)
set(two_fabrics_on_one_thread # psm3 cannot connect these.
  PubSub.Certificates*:PubSub.SubscriberThat*Shutdown*:PubSub.ShutdownReleasesPort*:ChannelBulk.*:RpcIdleClient.*)

# weft_add_provider_tests(NAME CONDA_ENVIRONMENT EXCLUDED_FILTER LAUNCHER...)
function(weft_add_provider_tests name environment excluded)
  foreach(label fabrics fabrics-quick)
    # On psm3 the tests spend most of their time waiting, so two shards halve it.
    set(options LABELS ${label} CONDA ${environment} SHARDS 2)
    weft_add_extended_test(${label}.${name}.Channels ${options}
      COMMAND ${ARGN} ${tests} --gtest_filter=${channels_${label}}:-${needs_connections}:${excluded})
    weft_add_extended_test(${label}.${name}.Calls ${options}
      COMMAND ${ARGN} ${rpc_tests} --gtest_filter=${calls_${label}}:-${needs_connections}:${excluded})
  endforeach()
endfunction()

weft_add_provider_tests(psm3 psm3 ${needs_ip_addresses}:${two_fabrics_on_one_thread}
  ${PROJECT_SOURCE_DIR}/test/psm3-host ${conda}/psm3)
# Excluded: a test that needs two fabrics on one thread.
weft_add_extended_test(fabrics.psm3.Endpoints LABELS fabrics CONDA psm3
  COMMAND ${PROJECT_SOURCE_DIR}/test/psm3-host ${conda}/psm3 ${tests}
          --gtest_filter=On/Rdm.*:On/RdmPeers.*:On/RdmGuarantee.*:-*WithoutAddress*)

# The stress tests of rdm_endpoint, on verbs and on psm3. The label `verbs` covers the former in its whole programs.
# weft_add_endpoint_test(NAME PROGRAM FILTER)
function(weft_add_endpoint_test name program filter)
  set(command $<TARGET_FILE:${program}> --gtest_brief=1 --gtest_filter=${filter})
  weft_add_extended_test(endpoints.verbs.${name} LABELS endpoints PROPERTIES ${vm_properties}
    COMMAND env WEFT_FAULT_CELLS=rdm_endpoint SOFTROCE_MEMORY=4096 WEFT_TEST_PROVIDER=verbs ${vm} ${command})
  weft_add_extended_test(endpoints.psm3.${name} LABELS endpoints fabrics CONDA psm3
    COMMAND env WEFT_FAULT_CELLS=rdm_endpoint ${PROJECT_SOURCE_DIR}/test/psm3-host ${conda}/psm3 ${command})
endfunction()

weft_add_endpoint_test(FaultMatrix weft-fault-tests FaultMatrix.*)
weft_add_endpoint_test(Soak weft-soak-tests Soak.*)
weft_add_endpoint_test(Mpi weft-sample-tests MpiJob.*:DataServer.*)

foreach(provider efa cxi opx)
  # The emulations run on ofi_rxm, whose variables weft does not set for these provider names.
  weft_add_provider_tests(${provider} libfabric-2 ${needs_ip_addresses}
    env LD_LIBRARY_PATH=${conda}/libfabric-2/lib LD_PRELOAD=$<TARGET_FILE:weft-strict-nic>
    WEFT_NIC_EMULATED_PROVIDER=${provider} WEFT_TEST_RDM_RAILS=${provider}
    FI_OFI_RXM_CM_PROGRESS_INTERVAL=0 FI_AV_REMOVE_CLEANUP=1)
endforeach()

weft_add_extended_test(fabrics.EmulatedProvider LABELS fabrics fabrics-quick CONDA libfabric-2
  COMMAND env LD_LIBRARY_PATH=${conda}/libfabric-2/lib $<TARGET_FILE:weft-strict-nic-tests> --gtest_filter=EmulatedProvider.*)

weft_add_extended_test(fabrics.IntelMpi LABELS fabrics fabrics-quick CONDA psm3
  COMMAND ${PROJECT_SOURCE_DIR}/test/intel-mpi ${conda}/psm3 $<TARGET_FILE:weft-sample-tests> --gtest_filter=MpiStartOrder.*)

set(on_verbs_rxm PROPERTIES ${vm_properties} COMMAND env WEFT_TEST_PROVIDER=verbs WEFT_TEST_RDM_RAILS=rxm ${vm})
weft_add_extended_test(fabrics.VerbsRxm.Channels LABELS fabrics
  ${on_verbs_rxm} ${tests} --gtest_filter=${channels_fabrics}:-${needs_connections})
weft_add_extended_test(fabrics.VerbsRxm.Calls LABELS fabrics
  ${on_verbs_rxm} ${rpc_tests} --gtest_filter=${calls_fabrics}:-${needs_connections})
weft_add_extended_test(fabrics-quick.VerbsRxm.Channels LABELS fabrics-quick
  ${on_verbs_rxm} ${tests} --gtest_filter=RdmRail.ChannelsBeyond*:ChannelBulk.NoWriteAfter*:ChannelMessages.LargeMessageIsZeroCopy)

# Newer versions of libfabric, under the programs that were built for the oldest.
set(with_libfabric ${CMAKE_CURRENT_SOURCE_DIR}/with-libfabric $<TARGET_FILE:weft-tests>)
foreach(name libfabric-1.22 libfabric-2)
  weft_add_extended_test(matrix.${name} LABELS matrix CONDA ${name} PROPERTIES RUN_SERIAL ON
    COMMAND ${with_libfabric} ${conda}/${name} ${CMAKE_CTEST_COMMAND} --test-dir test --parallel --timeout 300
            --output-on-failure --no-tests=error --label-exclude "no-provider|bench")
  weft_add_extended_test(matrix-quick.${name} LABELS matrix-quick CONDA ${name}
    COMMAND ${with_libfabric} ${conda}/${name} ${tests}
            --gtest_filter=*Rdm*:Channel*:*Transfer*:*RemoteAccess*:EventLoop*:SpeculativePoller*:TimerPolling.*:Listener.*:Tls.*:TlsRecords.*:-*Rails*:*SilentPeer*:*Suspended*)
endforeach()
weft_add_extended_test(matrix.VerbsOnLibfabric2 LABELS matrix matrix-quick CONDA libfabric-2 PROPERTIES ${vm_properties}
  COMMAND ${with_libfabric} ${conda}/libfabric-2 env WEFT_TEST_PROVIDER=verbs ${vm} ${tests}
          --gtest_filter=UnreachableHost.*:LatePort.*:ChannelCost.*:*NotReady*prompt:*ManyPeers*:SameHost.ManyConcurrent*:Connection.*:*Transfer.*:*RemoteAccess*)
