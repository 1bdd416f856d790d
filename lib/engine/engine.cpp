// The engine's life cycle and its services to the layers above. The poll loop is in progress.cpp.

#include "engine/engine.hpp"

#include <cstdlib>
#include <system_error>

#include "base/format.hpp"
#include "base/text.hpp"
#include "diagnosis/failures.hpp"
#include "engine/lookup_pool.hpp"
#include "ofi/library.hpp"
#include "tls/credentials.hpp"

namespace weft::detail {
namespace {

std::string_view get_environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? trim(value) : std::string_view();
}

void check_reactor(const reactor& event_loop) {
  if (event_loop.is_usable()) return;
  throw failure(status::invalid_argument,
                "a fabric needs the executor of an io_context, or a strand on one; pass io_context::get_executor()");
}

// Always a new object, by which `get_domain` recognizes its endpoints.
std::shared_ptr<const ofi::provider> find_authentication_provider(const ofi::provider_candidates& connected) {
  std::string name = "tcp";
  for (const auto& provider : connected) {
    if (provider->get_traits().has_inheritable_sockets) name = provider->get_name();
  }
  if (auto provider = ofi::provider::negotiate(name, FI_EP_MSG)) return provider;
  throw ofi::explain_no_provider(name, FI_EP_MSG).with_context("the TLS handshake uses TCP");
}

// Invokes the log callback like a handler: from the event loop, without the lock.
struct log_entry final : operation {
  log_entry(const fabric_options& options, log_level level, std::string text)
      : options(options), level(level), text(std::move(text)) {
    finish = [](operation& op, completion_action action) {
      const std::unique_ptr<log_entry> entry(static_cast<log_entry*>(&op));
      if (action == completion_action::invoke) entry->options.log(entry->level, entry->text);
    };
  }

  const fabric_options& options;
  log_level level;
  std::string text;
};

// Delivers the results of a `lookup_pool`. Its threads never call the event loop, which may have no locking.
class lookup_service final : public wait_source, private closable {
 public:
  explicit lookup_service(engine& owner) : wait_source(owner, source_kind::events) { owner.register_closable(*this); }

  void start(lookup_function lookup, lookup_kind kind) {
    pool_->start(std::move(lookup), kind);
    ++pending_count_;
    set_wait_object(pool_->get_descriptor());
    wake();
  }

 private:
  bool read() override {
    if (pending_count_ == 0) return false;
    auto results = pool_->take_results();
    pending_count_ -= results.size();
    for (lookup_continuation& result : results)
      engine_.run_throttled([shared = std::make_shared<lookup_continuation>(std::move(result))] { (*shared)(); });
    return !results.empty();
  }

  bool try_sleep() override {
    if (pending_count_ > 0) return wait_source::try_sleep();
    wait_source::unlink();
    return true;
  }

  void force_close() noexcept override {
    pool_.reset();
    pending_count_ = 0;
  }

  std::optional<lookup_pool> pool_{std::in_place};
  std::size_t pending_count_ = 0;
};

}  // namespace

std::shared_ptr<fabric_core> make_fabric_core(std::unique_ptr<reactor> event_loop, fabric_options options) {
  return std::make_shared<engine>(std::move(event_loop), std::move(options));
}

engine::engine(std::unique_ptr<reactor> event_loop, fabric_options options)
    : fabric_core(std::move(event_loop)),
      options_(std::move(options)),
      window_(std::min<std::chrono::microseconds>(options_.busy_poll, std::chrono::hours(24))) {}

engine::~engine() = default;

void engine::open() {
  try {
    check_reactor(get_reactor());
    if (options_.busy_poll.count() < 0)
      throw failure(status::invalid_argument,
                    format_text("busy_poll must not be negative, but is {} us", options_.busy_poll.count()));
    options_.provider =
        to_lower_case(trim(options_.provider.empty() ? get_environment_variable("WEFT_PROVIDER") : options_.provider));
    if (options_.set_environment) ofi::prepare_environment(options_.provider);
    if (options_.interfaces.empty()) options_.interfaces = split(get_environment_variable("WEFT_INTERFACES"), ",");
    credentials_ = tls::credentials::load(options_.tls, get_environment_variable("WEFT_PSK_FILE"));

    providers_ = ofi::find_connected_providers(requires_shared_memory() ? "" : options_.provider);
    // A provider without connections may still serve connectionless endpoints.
    if (providers_.empty() && !ofi::provider_exists(options_.provider)) {
      throw ofi::explain_no_provider(options_.provider, FI_EP_MSG);
    }
    if (providers_.empty()) rail_provider_ = ofi::find_connectionless_provider(options_.provider);
    if (rail_provider_) providers_ = ofi::find_connected_providers("tcp");
    if (credentials_) authentication_provider_ = find_authentication_provider(providers_);
    job_key_ = ofi::job_key(options_.job_key, options_.provider);
    allowed_ports_ = ofi::port_filter(options_.interfaces, providers_, rail_provider_.get());
    if (providers_.empty() || uses_bootstrap_only()) {
      connected_provider_error_ = ofi::explain_no_provider(options_.provider, FI_EP_MSG);
    } else if (options_.provider.empty() && options_.log) {
      const auto warning = ofi::explain_unused_rdma(providers_);
      const guard lock(*this);
      if (warning) log(log_level::warning, *warning);
    }
  } catch (const failure& cause) {
    connected_provider_error_ = cause;
    throw;
  }
}

const ofi::provider_candidates& engine::get_connected_providers() const {
  if (providers_.empty() && rail_provider_) {
    throw ofi::explain_no_provider("tcp", FI_EP_MSG)
        .with_context("on provider " + options_.provider + ", the bootstrap connection uses TCP");
  }
  if (providers_.empty() || !uses_bootstrap_only()) require_connected_provider();
  return providers_;
}

void engine::require_connected_provider() const {
  if (connected_provider_error_) throw failure(*connected_provider_error_);
}

void engine::require_no_credentials(const char* raw_type) const {
  if (!credentials_) return;
  throw failure(
      status::not_supported,
      format_text("{} cannot use TLS, and the fabric has credentials from tls_options or WEFT_PSK_FILE; use a "
                  "channel, a stream or an rdm_endpoint with introductions, or a fabric without credentials",
                  raw_type));
}

domain& engine::get_domain(const ofi::provider& provider, const fi_info& entry, domain_sharing sharing) {
  auto key = std::tuple(provider.get_name(), entry.ep_attr->type,
                        std::string(provider.get_traits().domain_per_port ? entry.domain_attr->name : ""));
  // An address vector holds only addresses in its domain's format.
  const bool connectionless = entry.ep_attr->type == FI_EP_RDM;
  if (connectionless) std::get<2>(key) += "/" + std::to_string(entry.addr_format);
  const bool is_unauthenticated = &provider == authentication_provider_.get();
  if (is_unauthenticated) std::get<2>(key) += "/tls";
  for (auto [existing, last] = domains_.equal_range(key); existing != last; ++existing) {
    if (sharing == domain_sharing::shared || !existing->second->is_in_use()) return *existing->second;
  }
  auto new_domain =
      std::make_unique<domain>(*this, connectionless ? ofi::duplicate_info(&entry) : provider.get_domain_info(entry),
                               !is_unauthenticated && !(credentials_ && options_.tls.encrypt_data));
  return *domains_.emplace(std::move(key), std::move(new_domain))->second;
}

void engine::shutdown() noexcept {
  const guard lock(*this);
  if (loop_state_ == loop_state::stopped) return;
  WEFT_ASSERT(loop_state_ == loop_state::idle);
  loop_state_ = loop_state::stopped;
  is_stopped_ = true;
  unlock_state_ = unlock_state::needs_cleanup;
  while (closable* object = closables_.pop_front()) object->force_close();
  next_function_.cancel();
  destroy_unlocked(std::make_shared<decltype(throttled_functions_)>(std::exchange(throttled_functions_, {})));
  for (const auto& [id, source] : sources_) source->watch_.reset();
  get_reactor().detach();
}

void engine::add_cancellable(operation& op) noexcept {
  index_.insert(op);
  if (op.timeout) timeouts_.add(*op.timeout);
}

void engine::remove_cancellable(operation& op) noexcept {
  index_.erase(op);
  if (op.timeout) timeouts_.remove(*op.timeout);
}

operation* engine::find_for_cancellation(operation_id id, cancel_mode mode) noexcept {
  operation* const op = find(id);
  if (op && op->timeout && mode == cancel_mode::terminal) timeouts_.remove(*op->timeout);
  return op;
}

void engine::fail_operation(operation& op, status error) {
  const guard lock(*this);
  start(op);
  complete(op, error);
}

fabric_stats engine::stats() {
  const guard lock(*this);
  fabric_stats totals{.wakeups = wakeups_};
  for (const auto& [key, existing] : domains_) existing->add_stats_to(totals);
  for (const auto& get_stats : other_ports_) totals.ports.push_back(get_stats());
  for (const port_stats& port : totals.ports) {
    totals.traffic += port.traffic;
    totals.registered_bytes += port.registered_bytes;
  }
  return totals;
}

void engine::register_closable(closable& object) {
  if (is_stopped()) throw failure(status::bad_descriptor, "the fabric's io_context has been destroyed");
  check_reactor(get_reactor());
  closables_.push_back(object);
}

void engine::log(log_level level, std::string text) {
  if (!options_.log) return;
  log_entry& entry = *std::make_unique<log_entry>(options_, level, std::move(text)).release();
  start(entry);
  complete(entry, status::ok);
}

bool engine::post(std::move_only_function<void()> function) {
  return get_reactor().post([self = get_shared(), function = std::move(function)]() mutable {
    const guard lock(*self);
    function();
  });
}

void engine::run_throttled(std::function<void()> function) {
  throttled_functions_.push_back(std::move(function));
  if (!next_function_.is_linked()) defer_throttled(next_function_);
}

void engine::run_next_function() {
  const auto next = std::make_shared<std::function<void()>>(std::move(throttled_functions_.front()));
  throttled_functions_.pop_front();
  if (!throttled_functions_.empty()) defer_throttled(next_function_);
  destroy_unlocked(next);
  (*next)();
}

void engine::start_lookup(lookup_function lookup, lookup_kind kind) {
  try {
    if (!is_stopped()) use_service<lookup_service>().start(std::move(lookup), kind);
  } catch (const std::system_error& cause) {
    throw failure(status{cause.code().value()}, std::string("cannot start a thread for a lookup: ") + cause.what());
  }
}

void timer::expire_at(clock::time_point deadline) {
  cancel();
  deadline_ = deadline;
  engine_.timers_.insert(*this);
}

void timer::cancel() noexcept {
  if (is_set()) engine_.timers_.erase(engine_.timers_.iterator_to(*this));
}

}  // namespace weft::detail
