#pragma once

#include <weft/detail/asio_reactor.hpp>
#include <weft/error.hpp>

#include <boost/asio/execution_context.hpp>
#include <boost/asio/strand.hpp>
#include <boost/core/demangle.hpp>

#if __has_include(<boost/asio/inline_or_executor.hpp>)
#include <boost/asio/inline_or_executor.hpp>
#endif
#if __has_include(<boost/asio/trampoline.hpp>)
#include <boost/asio/trampoline.hpp>
#endif

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <typeinfo>
#include <utility>
#include <vector>

namespace weft::detail {

/// Shuts down a context's fabrics when the context is destroyed, so that suspended coroutines are destroyed.
class fabric_service final : public asio::execution_context::service {
 public:
  static inline asio::execution_context::id id;

  explicit fabric_service(asio::execution_context& context) : service(context) {}

  /// Creates an unopened fabric on the context of `executor`. Its `open` fails unless that is an `io_context`.
  template <class = void>  // Defers the instantiation of `asio_reactor`.
  static std::shared_ptr<fabric_core> make_fabric(const asio::any_io_executor& executor, fabric_options options) {
    asio::io_context* const context = find_io_context(executor);
    auto loop = context ? std::make_unique<asio_reactor>(*context, executor) : std::make_unique<asio_reactor>(executor);
    auto core = make_fabric_core(std::move(loop), std::move(options));
    asio_reactor::from_core(*core).set_core(core);
    if (executor) asio::use_service<fabric_service>(asio::query(executor, asio::execution::context)).add_fabric(core);
    return core;
  }

  /// Returns the context of `executor` if it is proved to be an `io_context`, otherwise null. A context has no dynamic
  /// type, so the proof is the type of this executor, or of the executor of an earlier fabric.
  static asio::io_context* find_io_context(const asio::any_io_executor& executor) {
    if (!executor) return nullptr;
    asio::execution_context& context = asio::query(executor, asio::execution::context);
    const bool is_proved =
        is_io_context_executor(executor) ||
        (asio::has_service<fabric_service>(context) && asio::use_service<fabric_service>(context).is_io_context_);
    return is_proved ? static_cast<asio::io_context*>(&context) : nullptr;
  }

 private:
  // Whether `executor` is an `io_context`'s, inside any of Asio's adapters, which report their inner executor's
  // context.
  static bool is_io_context_executor(const asio::any_io_executor& executor) {
    using erased = asio::any_io_executor;
    if (!executor) return false;
    if (adapts_io_context_executor<asio::strand<erased>>(executor)) return true;
    if (adapts_io_context_executor<asio::strand<asio::strand<erased>>>(executor)) return true;
#if __has_include(<boost/asio/inline_or_executor.hpp>)
    if (adapts_io_context_executor<asio::inline_or_executor<erased>>(executor)) return true;
#endif
#if __has_include(<boost/asio/trampoline.hpp>)
    if (adapts_io_context_executor<asio::trampoline<erased>>(executor)) return true;
#endif
    // Properties and allocators make the set of types unbounded, so compare the type's name.
    const std::string context_name = boost::core::demangle(typeid(asio::io_context).name());
    const std::string_view asio_namespace = std::string_view(context_name).substr(0, context_name.rfind(':') + 1);
    const std::string executor_name = boost::core::demangle(executor.target_type().name());
    for (std::string_view name = executor_name; name.starts_with(asio_namespace);) {
      name.remove_prefix(asio_namespace.size());
      const std::string_view template_name = name.substr(0, name.find('<') + 1);
      if (template_name == "io_context::basic_executor_type<") return true;
      if (template_name != "strand<" && template_name != "inline_or_executor<" && template_name != "trampoline<") break;
      name.remove_prefix(template_name.size());
    }
    return false;
  }

  template <class Adapter>
  static bool adapts_io_context_executor(const asio::any_io_executor& executor) {
    return executor.target_type() == typeid(Adapter) &&
           is_io_context_executor(get_erased_inner(*executor.target<Adapter>()));
  }

  template <class Adapter>
  static asio::any_io_executor get_erased_inner(const Adapter& adapter) {
    if constexpr (std::is_same_v<typename Adapter::inner_executor_type, asio::any_io_executor>) {
      return adapter.get_inner_executor();
    } else {
      return get_erased_inner(adapter.get_inner_executor());
    }
  }

  void add_fabric(const std::shared_ptr<fabric_core>& core) {
    if (core->get_reactor().is_usable()) is_io_context_ = true;
    const std::lock_guard lock(mutex_);
    std::erase_if(fabrics_, [](const auto& fabric) { return fabric.expired(); });
    fabrics_.push_back(core);
  }

  void shutdown() override {
    for (const auto& fabric : std::exchange(fabrics_, {})) {
      if (const auto core = fabric.lock()) core->shutdown();
    }
  }

  std::atomic<bool> is_io_context_ = false;
  std::mutex mutex_;
  std::vector<std::weak_ptr<fabric_core>> fabrics_;
};

}  // namespace weft::detail
