#pragma once

#include "base/mapped_pages.hpp"
#include "base/process_stamp.hpp"
#include "transport/copying_link.hpp"
#include "transport/shm/poller.hpp"
#include "transport/shm/pool_exchange.hpp"

namespace weft::detail::shm {

/// The result of a handshake, for one side.
struct link_resources {
  descriptor socket;
  mapped_pages memory;
  side local_side;
};

/// A rail on memory that two processes share, and the *link* on which its bulk rails run.
///
/// A byte on a Unix socket wakes a sleeping side. The socket also passes pools, and its end of file reports the peer's
/// disconnection.
///
/// The ring positions are private to a process. So a copy of the rail in a forked child fails, and touches neither the
/// memory nor the socket, which the parent may still be using.
class shm_rail final : public copying_link, private poller::link, private poller::socket_observer {
 public:
  /// Below the threshold at which a channel enlarges its packets, since a packet costs no system call here.
  static constexpr std::size_t packet_size = (std::size_t{16} << 10U) - packet::overhead;

  /// Reports the addresses in `replaced_info`, which describes the connection that it replaces. Throws `failure`.
  shm_rail(engine& io_engine, link_resources resources, connection_info replaced_info);
  ~shm_rail() override { close(); }

  /// A client opens a bulk rail; a server permits the client to open one. The bulk handler is called later, from the
  /// event loop.
  void open_bulk_rail() noexcept;

  [[nodiscard]] pool_exchange* find_pool_exchange() noexcept override { return &pools_; }

  [[nodiscard]] bool is_inherited() const noexcept { return stamp_.is_inherited(); }
  static constexpr const char* inherited_error_text =
      "a shared-memory channel cannot be used in a child process after fork; connect again in the child";

  void start(observer& rail_observer) override;
  packet_ptr allocate(std::size_t /*size*/) override { return packet_ptr::allocate_on_heap(packet::default_capacity); }
  void send(packet_ptr outgoing) override;
  bool defers_packets() override;
  [[nodiscard]] std::shared_ptr<message_queues> get_message_queues() const noexcept override { return queues_; }
  void notify_queued_message() noexcept override;
  bool poll_disconnection() override { return is_peer_disconnected_ || has_hung_up(socket_.get()); }

  void close() noexcept override;
  [[nodiscard]] bool is_closed() const noexcept override { return !socket_; }

 private:
  /// Positions in a ring or queue that this side writes.
  struct trim_state {
    std::uint64_t trimmed_at = 0;
    std::uint64_t scheduled_at = 0;
  };

  bool poll() override;
  bool receive_message() override;
  bool try_sleep() override;
  void on_readable() override;

  inline void keep_awake() noexcept;
  /// As `keep_awake`, when the rings have work.
  inline void wake() noexcept;
  inline void wake_peer() noexcept;
  [[gnu::noinline]] void send_wake_up() noexcept;

  void end_batch() noexcept;

  inline bool receive_packet();
  [[nodiscard]] inline bool has_slow_path_work() const;
  [[gnu::noinline]] bool poll_rings();
  [[gnu::noinline]] bool poll_slow_path();
  [[nodiscard]] std::uint64_t get_total_written() const noexcept;
  bool send_backlog();
  void report_failure(status cause, std::string text);
  [[gnu::cold]] void report_current_exception();
  void for_each_writer(auto visit);
  void schedule_trim();
  void trim();

  void queue_access(rail_number number, rma_transfer& op) override;
  bool try_open_bulk_rail();
  void on_bulk_closed(const copying_rail& bulk) noexcept override;
  void set_bulk_rail(copying_rail* current) noexcept;

  poller& poller_;
  descriptor socket_;
  const layout layout_;  // `queues_` keeps it mapped after `close`, which may be called while a record is being read.
  const side local_side_;
  const process_stamp stamp_;
  side_state& local_state_;
  side_state& peer_state_;

  ring_writer outgoing_;
  ring_reader incoming_;
  packet_list backlog_;
  std::uint64_t sent_in_poll_ = 0;
  bool is_peer_disconnected_ = false;
  task ready_task_;

  std::shared_ptr<message_queues> queues_;
  std::uint64_t queued_in_poll_ = 0;
  task end_batch_task_{[this] { end_batch(); }};

  pool_exchange pools_;
  ring_access access_;

  rail_number latest_bulk_ = rail_number::main;
  std::uint64_t requested_bulk_rails_ = 0;

  std::array<trim_state, ring_kinds + 1> trim_states_;
  timer trim_timer_;
};

}  // namespace weft::detail::shm
