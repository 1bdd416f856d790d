#include "transport/rdm_rail/direct_rail.hpp"

#include "transport/rail_memory.hpp"

namespace weft::detail::rdm {
namespace {

// How long a post is retried while this rail has nothing in flight.
constexpr auto max_retry_duration = std::chrono::milliseconds(500);

}  // namespace

direct_rail::direct_rail(engine& io_engine, ofi::rdm_candidate candidate, link& main, connection_info info)
    : engine_(io_engine),
      link_(&main),
      info_(std::move(info)),
      endpoint_(io_engine, std::move(candidate), rail_endpoint::purpose::access),
      accesses_(get_ep(), *this, {.depth = ofi::queue_depth, .is_connected = false}),
      retry_timer_(io_engine, [this] { accesses_.post_waiting(); }),
      failure_task_([this] {
        if (observer_) observer_->on_lost(*this, status::eof);
      }) {
  capabilities_ = {get_ep().get_traits().pins_memory(), get_ep().get_rdm_traits().completes_writes_early};
  accesses_.open(*this);
  ++engine_.use_service<rail_endpoints>().dedicated_count;
}

std::optional<registered_memory> direct_rail::register_memory(segment required, segment buffer,
                                                              registration_purpose purpose) {
  return register_for_rail(get_ep(), required, buffer, purpose);
}

bool direct_rail::post(const work_queue& queue, work_request& request) {
  const long result = path_.get_route().try_post([&](fi_addr_t peer) {
    return request.staged->post(get_ep().native_handle(), peer, *request.op,
                                static_cast<completion_context*>(&request));
  });
  if (result == 0) {
    blocked_since_.reset();
    get_ep().get_completion_queue().expect_traffic();
    link_->ring_doorbell();
  } else if (result != -FI_EAGAIN || (queue.get_post_count() == 0 && !schedule_retry())) {
    engine_.defer(failure_task_);
  }
  return result == 0;
}

bool direct_rail::may_wait(const work_queue& /*queue*/, const transfer& /*op*/, const failure& cause) {
  if (cause.get_code() == status::no_memory && schedule_retry()) return true;
  blocked_since_.reset();
  info_.error_text = cause.what();
  return false;
}

bool direct_rail::schedule_retry() {
  const auto now = clock::now();
  if (!blocked_since_) std::tie(blocked_since_, retry_delay_) = std::pair(now, clock::duration());
  if (now - *blocked_since_ > max_retry_duration) return false;
  retry_timer_.expire_after(retry_delay_ = next_retry_delay(retry_delay_));
  return true;
}

// The channel has validated the access, so this is a rail failure. The channel repeats the chunk on the next rail.
void direct_rail::on_failed(work_queue& /*queue*/, transfer& /*op*/, const completion& /*entry*/) {
  engine_.defer(failure_task_);
}

void direct_rail::close() noexcept {
  if (is_closed()) return;
  std::exchange(link_, nullptr)->on_bulk_closed(*this);
  retry_timer_.cancel();
  failure_task_.cancel();
  list<operation> abandoned;  // The channel owns these, and completes them itself.
  accesses_.abandon(abandoned);
  path_.close();
  endpoint_.close();
  --engine_.use_service<rail_endpoints>().dedicated_count;
}

}  // namespace weft::detail::rdm
