#pragma once

#include <weft/detail/core/status.hpp>

#include <array>
#include <cstdint>

namespace weft::detail {

/// An entry of a completion queue.
struct completion {
  status result = status::ok;  ///< The result of `ofi::get_transfer_status`.
  std::size_t size = 0;        ///< The size of a received message.
  std::uint64_t tag = 0;
  std::uint64_t sender = ~std::uint64_t{0};  ///< An `fi_addr_t`.
  /// The provider's description of a NIC or network fault. Null for a post that was only flushed.
  const char* reason = nullptr;
};

struct completion_context;

class completion_handler {
 public:
  virtual void on_completion(completion_context& context, const completion& entry) = 0;

 protected:
  ~completion_handler() = default;
};

/// The context pointer that a post passes to libfabric, and that its completion returns.
struct completion_context {
  std::array<void*, 8> provider_context;  ///< An `fi_context2`.
  completion_handler* handler;            ///< Null once its endpoint has closed.
};

/// Forwards completions to `Function`.
template <class Owner, class Context, void (Owner::*Function)(Context&, const completion&)>
class member_handler final : public completion_handler {
 public:
  explicit member_handler(Owner& owner) noexcept : owner_(owner) {}

  void on_completion(completion_context& context, const completion& entry) override {
    (owner_.*Function)(static_cast<Context&>(context), entry);
  }

 private:
  Owner& owner_;
};

}  // namespace weft::detail
