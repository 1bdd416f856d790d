#include "harness/session.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "harness/callgrind.hpp"
#include "support/check_syscall.hpp"

namespace bench {

using weft::test::check_syscall;

namespace {

constexpr double warm_up_fraction = 0.25;

double read_clock_seconds(clockid_t clock) {
  timespec time{};
  check_syscall(::clock_gettime(clock, &time), "clock_gettime");
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

void check_transfer_size(ssize_t transferred, std::size_t size) {
  if (std::cmp_not_equal(transferred, size)) throw std::runtime_error("the other process closed the side channel");
}

}  // namespace

side_channel::side_channel() : finished_event(check_syscall(::eventfd(0, 0), "eventfd")) {
  std::array<int, 2> descriptors{};
  check_syscall(::socketpair(AF_UNIX, SOCK_STREAM, 0, descriptors.data()), "socketpair");
  sockets = {descriptors[0], descriptors[1]};
}

side_channel::~side_channel() {
  for (int descriptor : {sockets.server, sockets.client, finished_event}) ::close(descriptor);
}

void session::send_value(std::uint64_t value) const {
  check_transfer_size(::send(socket_, &value, sizeof value, MSG_NOSIGNAL), sizeof value);
}

std::uint64_t session::receive_value() const {
  std::uint64_t value = 0;
  check_transfer_size(::recv(socket_, &value, sizeof value, MSG_WAITALL), sizeof value);
  return value;
}

void session::send_text(const std::string& text) const {
  send_value(text.size());
  check_transfer_size(::send(socket_, text.data(), text.size(), MSG_NOSIGNAL), text.size());
}

std::string session::receive_text() const {
  std::string text(receive_value(), '\0');
  check_transfer_size(::recv(socket_, text.data(), text.size(), MSG_WAITALL), text.size());
  return text;
}

void session::synchronize() const {
  send_value();
  receive_value();
}

void session::finish() const {
  if (state_.current_phase.exchange(phase::finished) != phase::finished)
    check_syscall(::eventfd_write(finished_event_, 1), "eventfd_write");
}

void session::wait_until_finished() const {
  pollfd request{.fd = finished_event_, .events = POLLIN};
  check_syscall(::poll(&request, 1, -1), "poll");
}

bool session::next_batch(std::uint64_t operations) {
  if (is_finished()) return false;
  if (operations_ == 0) {
    if (state_.start_barrier != nullptr) ::pthread_barrier_wait(state_.start_barrier);
    callgrind::warm_up();
    begin_phase(warm_up_fraction);
  } else if (is_measuring() && phase_has_ended()) {
    callgrind::stop();
    add_totals(1);
    finish();
    return false;
  } else if (!is_measuring() && phase_has_ended()) {
    state_.current_phase = phase::measuring;
    add_totals(-1);
    begin_phase(1);
    callgrind::start();
  }
  operations_ += operations;
  --remaining_batches_;
  return true;
}

void session::begin_phase(double fraction) {
  remaining_batches_ =
      std::max<std::size_t>(1, static_cast<std::size_t>(static_cast<double>(options_.batch_count) * fraction));
  phase_end_ =
      clock::now() + std::chrono::ceil<clock::duration>(std::chrono::duration<double>(options_.seconds * fraction));
}

bool session::phase_has_ended() const {
  return options_.batch_count > 0 ? remaining_batches_ == 0 : clock::now() >= phase_end_;
}

// The result is the totals at the end minus the totals at the start.
void session::add_totals(double sign) {
  measurement& sum = state_.result;
  sum.operations += sign * static_cast<double>(operations_);
  sum.seconds += sign * read_clock_seconds(CLOCK_MONOTONIC);
  sum.cpu_seconds.server += sign * read_clock_seconds(state_.server_cpu_clock);
  sum.cpu_seconds.client += sign * read_clock_seconds(CLOCK_PROCESS_CPUTIME_ID);
  sum.allocations += sign * static_cast<double>(state_.allocations.server.value + state_.allocations.client.value);
}

}  // namespace bench
