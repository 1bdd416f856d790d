#pragma once

#include <rdma/fi_domain.h>

#include "stress/strict_nic/provider/interposer.hpp"

namespace weft::test::strict_nic {

struct domain : interposer<domain> {
  table_patch<fi_ops_domain> domain_ops;
  table_patch<fi_ops_mr> mr_ops;
  bool is_nic = false;  ///< If false, only `memory_requirements` are enforced.
  bool has_hmem = false;
  bool caches_keys = false;   ///< If true, a registration allows reads and writes, and outlives its close.
  bool has_shm_path = false;  ///< If true, an address vector holds at most 256 peers of this host.
};

}  // namespace weft::test::strict_nic
