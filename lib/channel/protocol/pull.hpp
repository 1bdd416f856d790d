#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "base/node_allocated.hpp"
#include "channel/protocol/session_context.hpp"

namespace weft::detail::protocol {

class pull;

/// Reads a range of a message in host memory, for the `device_transport` that performs the whole pull.
class partial_pull final : public job, public list_hook<partial_pull> {
 public:
  /// `buffers` receive the `size` bytes at `offset` of the message.
  partial_pull(pull& parent, std::span<const segment> buffers, std::uint64_t offset, std::uint64_t size);

 private:
  friend pull;

  const rail_state* select_rail(rail_state& main) override;
  void resolve_chunk(chunk& part) override;
  void on_chunk_transferred(const chunk& part) override;
  void on_chunk_dropped(const chunk& part) noexcept override;

  pull& parent_;
  const std::uint64_t offset_;
};

/// Reads a rendezvous message from the sender's memory, and requests missing keys.
class pull final : public job, public node_allocated {
 public:
  /// `buffers` must hold the whole message. `key_request_count` outlives the pull, so that no id is reused.
  /// `device_reader` is the owner of `buffers` if they have device memory, and otherwise null.
  pull(session_context& context, const frame::rendezvous_request& request, std::span<const segment> buffers,
       std::uint64_t& key_request_count, const internal_receive* device_reader);

  /// Also requires that no partial pull reads from the sender.
  [[nodiscard]] bool is_finished() const noexcept {
    return job::is_finished() && (partial_pulls_.empty() || !has_partial_chunks());
  }
  [[nodiscard]] const internal_receive* get_device_reader() const noexcept { return device_reader_; }

  // These return false if no chunk waits for the response. They throw `failure`.
  bool on(const frame::key_reply& reply);
  bool on(const frame::inline_data& response, const_segment bytes);

  /// Adds the message to the statistics of the rails that carried it, locally and at the sender.
  void record_stats();
  /// Appends the rail of each chunk, including those of the partial pulls.
  void collect_rails(std::vector<rail_id>& rails) const;

 private:
  friend partial_pull;

  struct path {
    rail_id rail = rail_id::none;  // The rail on which `message_address` is valid.
    rma_address message_address{};
    rail_id latest_rail = rail_id::none;
    std::uint64_t bytes = 0;
  };

  const rail_state* select_rail(rail_state& main) override { return context_.bulk.select_rail(main); }
  void resolve_chunk(chunk& part) override { resolve_address(part, part.offset); }
  void resolve_address(chunk& part, std::uint64_t message_offset);
  void on_chunk_transferred(const chunk& part) override;
  path& get_path(const chunk& part) noexcept { return paths_[get_path_index(part.rail)]; }
  [[nodiscard]] chunk* find_waiting_chunk(key_request_id id) const noexcept;
  [[nodiscard]] bool has_partial_chunks() const noexcept;

  session_context& context_;
  rendezvous_id message_id_;
  std::uint64_t& key_request_count_;
  const internal_receive* device_reader_;
  std::array<path, max_paths> paths_{};
  list<partial_pull, partial_pull> partial_pulls_;
};

}  // namespace weft::detail::protocol
