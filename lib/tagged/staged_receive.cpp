#include "tagged/staged_receive.hpp"

#include <string>
#include <utility>
#include <vector>

#include "memory/device_staging.hpp"
#include "memory/handler_deferral.hpp"
#include "memory/range_check.hpp"

namespace weft::detail::tagged {
namespace {

/// It destroys itself before the receive's handler runs.
class staged_receive final : public result_source, private closable {
 public:
  staged_receive(engine& owner, tagged_transfer& op, device_usage usage, bool has_introductions,
                 std::function<void(std::size_t)> on_staged)
      : engine_(owner),
        op_(op),
        usage_(std::move(usage)),
        buffers_(op.buffers.begin(), op.buffers.end()),
        on_staged_(std::move(on_staged)) {
    if (has_introductions) {
      buffers_.emplace_back();  // A link copies a short message with the CPU if its receive has exactly one buffer.
      op.buffers = buffers_;
      op.is_allocating = true;
    } else {
      bytes_ = allocate_staging_buffer(op.size);
      mirror_ = {bytes_.get(), op.size};
      op.buffers = {&mirror_, 1};
    }
  }

 private:
  void take_result(operation& op) override {
    if (op_.bytes) bytes_ = std::move(op_.bytes);
    if (op.result != status::ok || !bytes_ || op_.transferred == 0) return abandon(op);
    op.source = nullptr;
    on_staged_(op_.transferred);
    engine_.register_closable(*this);
    deferral_ = defer_handler(engine_, op);
    copy_ = std::make_unique<device_copy>(
        engine_, make_copy_request(usage_, copy_direction::to_user, buffers_, {bytes_.get(), op_.transferred}),
        [this] { on_copied(); });
  }

  void abandon(operation& op) noexcept override {
    op.source = nullptr;
    delete this;
  }

  void on_copied() {
    if (const std::optional<failure>& error = copy_->get_error()) {
      engine_.log(log_level::warning, std::string("a received message is lost: ") + error->what());
      op_.result = error->get_code();
    }
    delete this;
  }

  void force_close() noexcept override { delete this; }

  engine& engine_;
  tagged_transfer& op_;
  device_usage usage_;
  std::vector<segment> buffers_;
  std::function<void(std::size_t)> on_staged_;
  message_bytes bytes_;
  segment mirror_;
  handler_deferral deferral_;
  std::unique_ptr<device_copy> copy_;  // Destroyed first.
};

}  // namespace

void stage_receive(engine& owner, tagged_transfer& op, device_usage usage, bool has_introductions,
                   std::function<void(std::size_t)> on_staged) {
  if (const auto error =
          op.size < min_checked_size ? std::nullopt : find_bad_range(owner, op.buffers, remote_access::write))
    throw failure(*error);
  op.source =
      std::make_unique<staged_receive>(owner, op, std::move(usage), has_introductions, std::move(on_staged)).release();
}

}  // namespace weft::detail::tagged
