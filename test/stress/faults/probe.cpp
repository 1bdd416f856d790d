#include "stress/faults/probe.hpp"

#include <sys/mman.h>

#include <cstring>

#include "stress/faults/fault_injector.hpp"
#include "stress/faults/heap.hpp"
#include "support/provider.hpp"

namespace weft::test::faults {
namespace {

constexpr int poison = 0xdb;

completion make_completion(std::function<void(error_code)> function, asio::cancellation_slot slot = {}) {
  const heap::fault_suppression suppression;
  return {std::make_shared<std::function<void(error_code)>>(std::move(function)), slot};
}

/// Data to send before a shutdown, so that the shutdown stays pending.
asio::mutable_buffer get_filler_buffer(std::size_t size) {
  static std::array<std::byte, 2'000'000> bytes;
  return asio::buffer(bytes, size);
}

}  // namespace

guarded_memory::guarded_memory(std::size_t size)
    : bytes_(static_cast<std::byte*>(::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
             size) {}

guarded_memory::~guarded_memory() { ::munmap(bytes_.data(), bytes_.size()); }

// mprotect would not detect a write by the kernel or a NIC.
void guarded_memory::seal(bool was_written_to) {
  if (!was_written_to) {
    ::mprotect(bytes_.data(), bytes_.size(), PROT_NONE);
  } else if (!std::exchange(poisoned_, true)) {
    std::memset(bytes_.data(), poison, bytes_.size());
  }
}

bool guarded_memory::is_untouched() const {
  return !poisoned_ ||
         (bytes_[0] == std::byte{poison} && std::memcmp(bytes_.data(), bytes_.data() + 1, bytes_.size() - 1) == 0);
}

probe::probe(const matrix_row& row, const environment& env) : row(row), environment_(env), memory_(row.size) {
  if (row.operation == operation_type::open) return;
  object_ = object_adapter::create(row.object, env.owner_fabric, env.peer.get_local_host(), env.peer_timeout);
  if (row.has_peer()) connect();
}

void probe::connect() {
  control_ = environment_.peer.create_peer_object(row.object, row.get_peer_operation(), row.size);
  const address peer = address::parse(receive_line());
  object_->set_peer_address(peer);
  if (!row.is_handshake()) {
    if (is_connected(row.object)) {
      run_to_completion(operation_type::connect);
      EXPECT_EQ(object_->uses_shared_memory(), uses_shared_memory());
    }
    object_->target = ticket::parse(receive_line());
  }
  const address local_address = row.is_listening() || is_symmetric(row.object) ? object_->listen() : peer;
  const ticket offered =
      row.operation == operation_type::revoke ? object_->expose(memory_.get_buffer()) : ticket::from_raw(0, 0, 1);
  trigger_line_ = local_address.to_string() + " " + offered.to_string();
  if (row.operation != operation_type::accept_request) return;
  trigger_peer();
  run_to_completion(operation_type::next_request);
}

void probe::run_to_completion(operation_type operation) {
  std::optional<error_code> outcome;
  object_->start(operation, {}, make_completion([&](error_code ec) { outcome = ec; }));
  environment_.events.run_until([&] { return outcome.has_value(); });
  if (*outcome) throw boost::system::system_error(*outcome, "setting up " + row.name);
}

std::string probe::receive_line() const {
  const std::optional<std::string> text = control_->receive_line();
  if (!text) environment_.peer.report_crash();
  return *text;
}

void probe::trigger_peer() {
  if (!trigger_line_.empty()) control_->send_line(trigger_line_);
  trigger_line_.clear();
}

void probe::sync_with_peer() const {
  if (!control_ || !trigger_line_.empty()) return;
  control_->send_line("ping");
  std::ignore = control_->receive_line();
}

void probe::start(int repeat_count) {
  remaining_repeats_ = row.is_repeatable() ? repeat_count : 0;
  if (!pending_ && !result_ && (row.is_repeatable() || success_count_ == 0)) launch();
}

void probe::launch() {
  completion done = make_completion([this](error_code ec) { on_completion(ec); }, signal_.slot());
  handler_ = done.function;
  starting_ = pending_ = true;
  try {
    invoke_operation(std::move(done));
    if (!row.is_asynchronous()) ++success_count_;
  } catch (const setup_error& error) {
    const heap::fault_suppression suppression;
    EXPECT_FALSE(row.is_asynchronous()) << row.name << " threw " << error.what();
    result_ = error.code();
  } catch (const std::bad_alloc&) {
    result_ = asio::error::no_memory;
  }
  starting_ = false;
  pending_ = row.is_asynchronous() && !result_;
}

void probe::invoke_operation(completion done) {
  if (row.operation == operation_type::open) {
    const fabric new_fabric(environment_.owner_fabric.get_executor(), environment_.peer.get_local_options());
    object_ =
        object_adapter::create(row.object, new_fabric, environment_.peer.get_local_host(), environment_.peer_timeout);
    EXPECT_NE(object_->listen().port() == 0, row.object != object_type::buffer_pool) << row.name;
    return;
  }
  if (row.operation == operation_type::expose) return void(object_->expose(memory_.get_buffer()));
  if (row.operation == operation_type::shutdown)
    object_->start(operation_type::send, get_filler_buffer(row.size), make_completion([](error_code /*ec*/) {}));
  if (!timeout_) return object_->start(row.operation, memory_.get_buffer(), std::move(done));

  auto token = with_timeout(environment_.owner_fabric.get_executor(), *timeout_, std::move(done));
  const auto begin = [this](auto handler) {
    const auto slot = asio::get_associated_cancellation_slot(handler);
    const auto timed = std::make_shared<decltype(handler)>(std::move(handler));
    object_->start(row.operation, memory_.get_buffer(),
                   make_completion([timed](error_code ec) { std::move (*timed)(ec); }, slot));
  };
  asio::async_initiate<decltype(token), void(error_code)>(begin, token);
}

void probe::on_completion(error_code ec) {
  {
    const heap::fault_suppression suppression;
    EXPECT_FALSE(starting_) << row.name << " completed inside its initiating call";
    EXPECT_TRUE(std::exchange(pending_, false)) << row.name << " completed twice, or after its initiating call threw";
    EXPECT_FALSE(fault_injector::is_used_by_provider(memory_.get_bytes()))
        << row.name << " ended while the provider still uses its buffer";
  }
  result_ = ec;
  if (!ec) ++success_count_;
  if (ec || stopped_ || !row.is_repeatable()) return seal();
  if (remaining_repeats_-- > 0) launch();
}

void probe::stop() {
  stopped_ = true;
  remaining_repeats_ = 0;
  if (!pending_ && success_count_ > 0 && row.is_asynchronous()) seal();
}

void probe::seal() {
  // Revoking a connectionless grant stops only new accesses.
  if (row.operation == operation_type::revoke && is_plain(row.object)) return;
  memory_.seal(!row.is_one_of({operation_type::send, operation_type::put}));
}

void probe::expect_abandoned() {
  EXPECT_TRUE(handler_.expired()) << row.name << " did not destroy its handler";
  EXPECT_FALSE(object_->is_open()) << row.name;
  EXPECT_FALSE(fault_injector::is_used_by_provider(memory_.get_bytes()))
      << row.name << " ended while the provider still uses its buffer";
  pending_ = false;
  seal();
}

}  // namespace weft::test::faults
