// The rows of the fault matrix: every operation of every object type.

#pragma once

#include <string>
#include <vector>

#include "stress/faults/object_adapter.hpp"

namespace weft::test::faults {

struct matrix_row {
  std::string name;
  object_type object;
  operation_type operation;
  std::size_t size;

  /// The operation that the peer runs concurrently.
  [[nodiscard]] operation_type get_peer_operation() const;

  [[nodiscard]] bool is_one_of(std::initializer_list<operation_type> verbs) const;
  [[nodiscard]] bool is_asynchronous() const { return !is_one_of({operation_type::open, operation_type::expose}); }
  [[nodiscard]] bool has_peer() const {
    return operation != operation_type::open && object != object_type::buffer_pool;
  }
  [[nodiscard]] bool is_listening() const { return get_peer_operation() == operation_type::connect; }
  [[nodiscard]] bool is_handshake() const { return is_listening() || operation == operation_type::connect; }

  /// Whether the operation can be restarted after each success.
  [[nodiscard]] bool is_repeatable() const;
};

/// If `WEFT_FAULT_CELLS` is set, returns only the rows whose names contain its value.
std::vector<matrix_row> get_matrix_rows();

}  // namespace weft::test::faults
