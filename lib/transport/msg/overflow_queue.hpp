// Packets for a peer that has stopped posting receives, as specified in docs/protocol.md. They stay in registered
// memory, from which the peer reads them when it polls again, even if this process no longer does.

#pragma once

#include <deque>

#include "base/mapped_pages.hpp"
#include "memory/registrar.hpp"

namespace weft::detail {

struct overflow_layout {
  // Offsets in the control page.
  static constexpr std::size_t end_position = 0;
  static constexpr std::size_t read_position = 64;
  static constexpr std::size_t doorbell_count = 72;
  static constexpr std::size_t chunk_table = 128;

  static constexpr std::size_t control_size = 4096;
  static constexpr std::size_t chunk_size = std::size_t{16} << 10U;
  static constexpr std::size_t chunk_count = 240;
  static constexpr std::size_t address_size = 16;  ///< Of a table entry, and of a doorbell.
  static constexpr std::size_t record_header_size = sizeof(std::uint32_t);

  static constexpr std::size_t get_entry_offset(std::uint64_t position) noexcept {
    return chunk_table + position / chunk_size % chunk_count * address_size;
  }
  static constexpr std::uint64_t get_next_chunk(std::uint64_t position) noexcept {
    return (position / chunk_size + 1) * chunk_size;
  }
};

/// The sending end of an overflow queue. Once the peer has emptied it, it pins only its control page.
class overflow_writer {
 public:
  explicit overflow_writer(registrar& registry) noexcept : registrar_(registry) {}

  /// Makes space for a packet of `size` bytes. Returns false if the queue is full, or no memory can be pinned.
  bool reserve(std::size_t size) noexcept;
  /// Publishes a packet after `reserve`. Returns whether the peer needs a doorbell.
  bool append(const_segment bytes) noexcept;
  /// Frees the chunks and returns true, if the peer has read every packet.
  bool try_release() noexcept;

  [[nodiscard]] rma_address get_control_address() const noexcept { return control_->get_address(); }

 private:
  struct block {
    block(registrar& registry, std::size_t size, ofi::access_flags access)
        : pages(size), registration(registry.register_memory(pages.get_bytes(), access)) {}
    [[nodiscard]] rma_address get_address() const noexcept {
      return registration->get_rma_address(pages.get_bytes().data());
    }

    mapped_pages pages;
    shared_registration registration;
  };

  [[nodiscard]] std::uint64_t load_word(std::size_t offset) const noexcept;
  void set_entry(std::uint64_t position, rma_address chunk) noexcept;

  registrar& registrar_;
  std::optional<block> control_;
  std::deque<block> chunks_;
  std::uint64_t first_position_ = 0;  // Of the first of `chunks_`.
  std::uint64_t next_position_ = 0;
  std::uint64_t end_position_ = 0;
  std::uint64_t doorbell_count_ = 0;
  clock::time_point retry_time_;
};

/// The receiving end. It does no I/O: it names one remote access at a time, and takes the result.
class overflow_reader {
 public:
  struct access {
    rma_address remote;
    std::size_t size = 0;
    bool is_write = false;
  };

  void on_doorbell(const_segment doorbell) noexcept;
  [[nodiscard]] bool is_idle() const noexcept { return step_ == step::idle; }

  /// The next access, unless `is_idle`. The data of a write is put into `buffer`.
  access prepare_access(std::byte* buffer) noexcept;
  /// That access has completed with `data`. Returns whether `data` is a packet.
  bool on_completed(const_segment data) noexcept;

 private:
  enum class step : std::uint8_t { idle, read_end, read_entry, read_size, read_packet, write_progress };

  void skip_chunk() noexcept;

  step step_ = step::idle;
  rma_address control_;
  rma_address chunk_;
  std::uint64_t position_ = 0;
  std::uint64_t end_position_ = 0;
  std::uint64_t doorbell_count_ = 0;
  std::uint32_t packet_size_ = 0;
  bool is_progress_due_ = false;
};

}  // namespace weft::detail
