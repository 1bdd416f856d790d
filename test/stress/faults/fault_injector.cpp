// This program's fi_getinfo and fi_fabric override libfabric's. From the fabric down, each object that weft opens has
// its operation tables replaced by patched copies until it is closed.

#include "stress/faults/fault_injector.hpp"

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <optional>
#include <tuple>
#include <utility>

#include "ofi/quirks/uninitialized_request.hpp"
#include "stress/faults/heap.hpp"

namespace weft::test::fault_injector {
namespace {

/// One of an object's operation tables, and the copy that replaces it.
template <class Table>
struct table_patch {
  void restore_table() const {
    if (table_slot) *table_slot = original;
  }

  Table** table_slot = nullptr;
  Table* original = nullptr;
  Table copy{};
};

struct tracked_object {
  std::tuple<table_patch<fi_ops>, table_patch<fi_ops_fabric>, table_patch<fi_ops_domain>, table_patch<fi_ops_mr>,
             table_patch<fi_ops_av>, table_patch<fi_ops_eq>, table_patch<fi_ops_cq>, table_patch<fi_ops_cm>,
             table_patch<fi_ops_msg>, table_patch<fi_ops_tagged>, table_patch<fi_ops_rma>>
      tables;
  std::multimap<const void*, iovec> memory;  // A registration's range, or an endpoint's posts by context.
  std::optional<void*> pending_error;        // The context or endpoint of a queue's injected error entry.
  std::uint64_t serial = 0;
  std::size_t entry_size = 0;  // Of a completion queue.
};

std::map<void*, tracked_object> objects;
std::uint64_t created_object_count = 0;
bool is_bypassed = false;
fid* volatile leaked_request = nullptr;  // Keeps the request reachable for LeakSanitizer.

std::mutex plan_mutex;  // Routes are looked up on other threads.
std::optional<failure_plan> armed;
std::array<int, call_count> call_counts;
int calls_failed = 0;

/// Tracks the call depth, because providers also call libfabric and only weft's calls are intercepted.
class provider_call_scope {
 public:
  provider_call_scope() { ++depth; }
  provider_call_scope(const provider_call_scope&) = delete;
  provider_call_scope& operator=(const provider_call_scope&) = delete;
  ~provider_call_scope() { --depth; }

  [[nodiscard]] static bool is_outermost() { return depth == 1; }

 private:
  static inline thread_local int depth = 0;
  heap::fault_suppression suppression_;
};

/// Counts a call, and returns the errno value to inject, or 0.
int get_injected_error(call call_type) {
  if (!provider_call_scope::is_outermost()) return 0;
  const std::lock_guard lock(plan_mutex);
  const int previous_calls = call_counts[static_cast<std::size_t>(call_type)]++;
  if (!armed || armed->call_type != call_type || previous_calls < armed->skip_count ||
      calls_failed >= armed->failure_count)
    return 0;
  ++calls_failed;
  return armed->error;
}

template <class Table>
Table& patch_table(void* object, Table*& table) {
  auto& change = std::get<table_patch<Table>>(objects[object].tables);
  change = {&table, table, *table};
  table = &change.copy;
  return change.copy;
}

template <class Table>
Table& get_original_table(void* object) {
  return *std::get<table_patch<Table>>(objects.at(object).tables).original;
}

// Called with each argument of a successful call.
void track_argument(void* /*object*/, auto /*argument*/) {}
void track_argument(void* parent, fid_domain** opened);
void track_argument(void* parent, fid_pep** opened);
void track_argument(void* parent, fid_ep** opened);
void track_argument(void* parent, fid_eq** opened);
void track_argument(void* parent, fid_cq** opened);
void track_argument(void* parent, fid_av** opened);

template <class Message>
  requires requires(Message message) { message.msg_iov; }
void track_argument(void* endpoint, const Message* message) {
  for (const iovec& segment : std::span(message->msg_iov, message->iov_count)) {
    objects.at(endpoint).memory.emplace(message->context, segment);
  }
}

template <auto Entry, call CallType>
struct fallible;

template <class Table, class Result, class Object, class... Arguments, Result (*Table::*Entry)(Object*, Arguments...),
          call CallType>
struct fallible<Entry, CallType> {
  static Result run(Object* object, Arguments... arguments) {
    const provider_call_scope scope;
    if (const int error = get_injected_error(CallType)) return -error;
    const auto original = get_original_table<Table>(object).*Entry;
    // The calls above have overwritten the stack that weft prepares for psm3.
    if constexpr (CallType == call::post) detail::ofi::preset_request_pointer();
    const Result result = original(object, arguments...);
    if (result >= 0 && provider_call_scope::is_outermost()) (track_argument(object, arguments), ...);
    return result;
  }
};

// Posts a single buffer, which has no message structure for `track_argument`.
template <auto Entry, class Buffer>
ssize_t post_buffer(fid_ep* endpoint, Buffer* buffer, std::size_t size, void* descriptor, fi_addr_t peer,
                    void* context) {
  const ssize_t result = fallible<Entry, call::post>::run(endpoint, buffer, size, descriptor, peer, context);
  const provider_call_scope scope;
  if (result == 0 && provider_call_scope::is_outermost()) {
    objects.at(endpoint).memory.emplace(context, iovec{const_cast<void*>(static_cast<const void*>(buffer)), size});
  }
  return result;
}

template <auto Entry, call CallType>
void make_fallible(auto& table) {
  table.*Entry = fallible<Entry, CallType>::run;
}

int close_object(fid* object) {
  const provider_call_scope scope;
  std::apply([](const auto&... tables) { (tables.restore_table(), ...); }, objects.at(object).tables);
  // An object that is still in use stays open, and so counts as a leak.
  const int result = fi_close(object);
  if (result == 0) objects.erase(object);
  return result;
}

fi_ops& track_object(fid& object) {
  objects[&object].serial = ++created_object_count;
  fi_ops& base_ops = patch_table(&object, object.ops);
  base_ops.close = close_object;
  return base_ops;
}

int register_memory(fid* domain, const void* start, std::size_t size, std::uint64_t access, std::uint64_t offset,
                    std::uint64_t key, std::uint64_t flags, fid_mr** opened, void* context) {
  const provider_call_scope scope;
  if (const int error = get_injected_error(call::register_memory)) return -error;
  const int result =
      get_original_table<fi_ops_mr>(domain).reg(domain, start, size, access, offset, key, flags, opened, context);
  if (result != 0 || !provider_call_scope::is_outermost()) return result;
  track_object((*opened)->fid);
  objects.at(*opened).memory.emplace(nullptr, iovec{const_cast<void*>(start), size});
  return 0;
}

bool is_armed() {
  const std::lock_guard lock(plan_mutex);
  return armed.has_value();
}

void untrack_post(const void* context) {
  for (auto& [object, tracked] : objects) {
    if (context) tracked.memory.erase(context);
  }
}

// Entries are read one at a time, so that their format does not matter: each begins with the context.
template <auto Entry, class... Rest>
ssize_t read_one(fid_cq* queue, void* entries, std::size_t count, Rest... rest) {
  if (objects.at(queue).pending_error) return -FI_EAVAIL;
  if (!provider_call_scope::is_outermost())
    return (get_original_table<fi_ops_cq>(queue).*Entry)(queue, entries, count, rest...);
  const ssize_t result =
      (get_original_table<fi_ops_cq>(queue).*Entry)(queue, entries, std::min<std::size_t>(count, 1), rest...);
  if (result != 1) return result;
  void* context = static_cast<fi_cq_entry*>(entries)->op_context;
  untrack_post(context);
  if (get_injected_error(call::completion) == 0) return result;
  objects.at(queue).pending_error = context;
  return -FI_EAVAIL;
}

// Reading one entry per poll is too slow for a trial with many operations, so it is done only while armed.
ssize_t read_completions(fid_cq* queue, void* entries, std::size_t count) {
  const provider_call_scope scope;
  if (!provider_call_scope::is_outermost() || objects.at(queue).pending_error || is_armed()) {
    return read_one<&fi_ops_cq::read>(queue, entries, count);
  }
  const ssize_t result = get_original_table<fi_ops_cq>(queue).read(queue, entries, count);
  for (ssize_t index = 0; index < result; ++index) {
    const void* entry =
        static_cast<std::byte*>(entries) + static_cast<std::size_t>(index) * objects.at(queue).entry_size;
    untrack_post(static_cast<const fi_cq_entry*>(entry)->op_context);
    get_injected_error(call::completion);  // Only counts the call.
  }
  return result;
}

ssize_t read_completions_from(fid_cq* queue, void* entries, std::size_t count, fi_addr_t* senders) {
  const provider_call_scope scope;
  return read_one<&fi_ops_cq::readfrom>(queue, entries, count, senders);
}

ssize_t read_failed_completion(fid_cq* queue, fi_cq_err_entry* entry, std::uint64_t flags) {
  const provider_call_scope scope;
  if (const auto context = std::exchange(objects.at(queue).pending_error, std::nullopt)) {
    *entry = {.op_context = *context, .err = FI_EIO};
    return 1;
  }
  const ssize_t result = get_original_table<fi_ops_cq>(queue).readerr(queue, entry, flags);
  if (result > 0) untrack_post(entry->op_context);
  return result;
}

ssize_t read_event(fid_eq* queue, std::uint32_t* type, void* entry, std::size_t size, std::uint64_t flags) {
  const provider_call_scope scope;
  const ssize_t result = get_original_table<fi_ops_eq>(queue).read(queue, type, entry, size, flags);
  if (result <= 0 || !provider_call_scope::is_outermost() || *type != FI_CONNECTED) return result;
  if (get_injected_error(call::connected_event) == 0) return result;
  objects.at(queue).pending_error = static_cast<fi_eq_cm_entry*>(entry)->fid;
  return -FI_EAVAIL;
}

ssize_t read_failed_event(fid_eq* queue, fi_eq_err_entry* entry, std::uint64_t flags) {
  const provider_call_scope scope;
  const auto endpoint = std::exchange(objects.at(queue).pending_error, std::nullopt);
  if (!endpoint) return get_original_table<fi_ops_eq>(queue).readerr(queue, entry, flags);
  *entry = {.fid = static_cast<fid*>(*endpoint), .err = FI_EIO};
  return sizeof *entry;
}

// fi_trywait peeks into the queues, which must not count as a read.
int try_wait(fid_fabric* fabric, fid** queues, int count) {
  const provider_call_scope scope;
  if (objects.at(*queues).pending_error) return -FI_EAGAIN;
  return get_original_table<fi_ops_fabric>(fabric).trywait(fabric, queues, count);
}

int open_completion_queue(fid_domain* domain, fi_cq_attr* attr, fid_cq** opened, void* context) {
  const int result = fallible<&fi_ops_domain::cq_open, call::open_completion_queue>::run(domain, attr, opened, context);
  if (const auto tracked = result == 0 ? objects.find(*opened) : objects.end(); tracked != objects.end()) {
    tracked->second.entry_size =
        attr->format == FI_CQ_FORMAT_TAGGED ? sizeof(fi_cq_tagged_entry) : sizeof(fi_cq_msg_entry);
  }
  return result;
}

// A failed rejection never reaches the provider, so the request is not freed. That is not a leak in weft.
int reject(fid_pep* listener, fid* request, const void* data, std::size_t size) {
  const int result = fallible<&fi_ops_cm::reject, call::reject>::run(listener, request, data, size);
  if (result != 0) leaked_request = request;
  return result;
}

void track_argument(void* /*parent*/, fid_domain** opened) {
  track_object((*opened)->fid);
  fi_ops_domain& open_ops = patch_table(*opened, (*opened)->ops);
  make_fallible<&fi_ops_domain::av_open, call::open_address_vector>(open_ops);
  open_ops.cq_open = open_completion_queue;
  make_fallible<&fi_ops_domain::endpoint, call::open_endpoint>(open_ops);
  patch_table(*opened, (*opened)->mr).reg = register_memory;
}

void track_argument(void* /*parent*/, fid_pep** opened) {
  make_fallible<&fi_ops::bind, call::bind>(track_object((*opened)->fid));
  fi_ops_cm& cm_ops = patch_table(*opened, (*opened)->cm);
  make_fallible<&fi_ops_cm::listen, call::listen>(cm_ops);
  cm_ops.reject = reject;
}

// ofi_rxm cannot close an endpoint without an address vector, and never fails the first bind of one.
int bind_endpoint(fid* endpoint, fid* other, std::uint64_t flags) {
  if (other->fclass != FI_CLASS_AV) return fallible<&fi_ops::bind, call::bind>::run(endpoint, other, flags);
  const provider_call_scope scope;
  return get_original_table<fi_ops>(endpoint).bind(endpoint, other, flags);
}

void track_argument(void* /*parent*/, fid_ep** opened) {
  fid_ep* endpoint = *opened;
  fi_ops& base_ops = track_object(endpoint->fid);
  base_ops.bind = bind_endpoint;
  make_fallible<&fi_ops::control, call::enable>(base_ops);
  fi_ops_cm& cm_ops = patch_table(endpoint, endpoint->cm);
  make_fallible<&fi_ops_cm::connect, call::connect>(cm_ops);
  make_fallible<&fi_ops_cm::accept, call::accept>(cm_ops);
  fi_ops_msg& messages = patch_table(endpoint, endpoint->msg);
  messages.recv = post_buffer<&fi_ops_msg::recv>;
  messages.send = post_buffer<&fi_ops_msg::send>;
  make_fallible<&fi_ops_msg::recvmsg, call::post>(messages);
  make_fallible<&fi_ops_msg::sendmsg, call::post>(messages);
  make_fallible<&fi_ops_msg::inject, call::post>(messages);
  fi_ops_rma& remote = patch_table(endpoint, endpoint->rma);
  make_fallible<&fi_ops_rma::readmsg, call::post>(remote);
  make_fallible<&fi_ops_rma::writemsg, call::post>(remote);
  if (!endpoint->tagged) return;
  fi_ops_tagged& tagged = patch_table(endpoint, endpoint->tagged);
  make_fallible<&fi_ops_tagged::recvmsg, call::post>(tagged);
  make_fallible<&fi_ops_tagged::sendmsg, call::post>(tagged);
  make_fallible<&fi_ops_tagged::inject, call::post>(tagged);
}

void track_argument(void* /*parent*/, fid_eq** opened) {
  make_fallible<&fi_ops::control, call::get_descriptor>(track_object((*opened)->fid));
  fi_ops_eq& queue_ops = patch_table(*opened, (*opened)->ops);
  queue_ops.read = read_event;
  queue_ops.readerr = read_failed_event;
}

void track_argument(void* /*parent*/, fid_cq** opened) {
  make_fallible<&fi_ops::control, call::get_descriptor>(track_object((*opened)->fid));
  fi_ops_cq& queue_ops = patch_table(*opened, (*opened)->ops);
  queue_ops.read = read_completions;
  queue_ops.readfrom = read_completions_from;
  queue_ops.readerr = read_failed_completion;
}

void track_argument(void* /*parent*/, fid_av** opened) {
  track_object((*opened)->fid);
  make_fallible<&fi_ops_av::insert, call::insert_address>(patch_table(*opened, (*opened)->ops));
}

template <class Function>
Function* get_real_function(Function& /*replacement*/, const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

bool is_endpoint(const std::pair<void* const, tracked_object>& object) {
  return std::get<table_patch<fi_ops_msg>>(object.second.tables).table_slot != nullptr;
}

void reset_counts(const std::optional<failure_plan>& plan) {
  const std::lock_guard lock(plan_mutex);
  armed = plan;
  call_counts = {};
  calls_failed = 0;
}

}  // namespace

std::string_view get_call_name(call call_type) {
  constexpr std::array<std::string_view, call_count> names{
      "fi_getinfo",  "fi_fabric",    "fi_domain", "fi_passive_ep", "fi_eq_open",   "fi_cq_open", "fi_av_open",
      "fi_endpoint", "FI_GETWAIT",   "bind",      "fi_enable",     "fi_listen",    "fi_connect", "fi_accept",
      "fi_reject",   "fi_av_insert", "fi_mr_reg", "post",          "FI_CONNECTED", "completion"};
  return names[static_cast<std::size_t>(call_type)];
}

void bypass() { is_bypassed = true; }
void arm(const failure_plan& plan) { reset_counts(plan); }
void disarm() { reset_counts(std::nullopt); }

int get_call_count(call call_type) {
  const std::lock_guard lock(plan_mutex);
  return call_counts[static_cast<std::size_t>(call_type)];
}

int get_failure_count() {
  const std::lock_guard lock(plan_mutex);
  return calls_failed;
}

std::size_t get_open_object_count() { return objects.size(); }
std::size_t get_open_endpoint_count() { return static_cast<std::size_t>(std::ranges::count_if(objects, is_endpoint)); }

bool is_used_by_provider(std::span<const std::byte> memory) {
  for (const auto& [object, tracked] : objects) {
    for (const auto& [context, segment] : tracked.memory) {
      const auto* start = static_cast<const std::byte*>(segment.iov_base);
      if (start < memory.data() + memory.size() && memory.data() < start + segment.iov_len) return true;
    }
  }
  return false;
}

void break_oldest_connection() {
  const auto oldest = std::ranges::min_element(
      objects, {}, [](const auto& entry) { return std::pair(!is_endpoint(entry), entry.second.serial); });
  const provider_call_scope scope;
  fi_shutdown(static_cast<fid_ep*>(oldest->first), 0);
}

extern "C" int fi_getinfo(std::uint32_t version, const char* node, const char* service, std::uint64_t flags,
                          const fi_info* hints, fi_info** info) {
  const provider_call_scope scope;
  if (const int error = get_injected_error(call::getinfo)) return -error;
  return get_real_function(::fi_getinfo, "fi_getinfo")(version, node, service, flags, hints, info);
}

extern "C" int fi_fabric(fi_fabric_attr* attr, fid_fabric** fabric, void* context) {
  const provider_call_scope scope;
  if (const int error = get_injected_error(call::open_fabric)) return -error;
  const int result = get_real_function(::fi_fabric, "fi_fabric")(attr, fabric, context);
  if (result != 0 || !provider_call_scope::is_outermost() || is_bypassed) return result;
  track_object((*fabric)->fid);
  fi_ops_fabric& open_ops = patch_table(*fabric, (*fabric)->ops);
  open_ops.trywait = try_wait;
  make_fallible<&fi_ops_fabric::domain, call::open_domain>(open_ops);
  make_fallible<&fi_ops_fabric::passive_ep, call::open_listener>(open_ops);
  make_fallible<&fi_ops_fabric::eq_open, call::open_event_queue>(open_ops);
  return 0;
}

}  // namespace weft::test::fault_injector
