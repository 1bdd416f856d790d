#include "stress/strict_nic/provider/emulated_provider.hpp"

#include <netinet/in.h>
#include <rdma/fi_errno.h>
#include <sys/eventfd.h>

#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <string>
#include <utility>

#include "stress/strict_nic/provider/calls.hpp"
#include "stress/strict_nic/provider/rules.hpp"

namespace weft::test::strict_nic {
namespace {

constexpr std::array<emulated_provider, 3> emulated_providers{{
    {.name = "efa",
     .address_format = FI_ADDR_EFA,
     .address_size = 32,
     .memory = {.mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY}},
    {.name = "cxi",
     .address_format = FI_ADDR_CXI,
     .address_size = 8,
     .memory = {.mr_mode = FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_PROV_KEY, .iov_limit = 1},
     .has_descriptor = true,
     .orders_accesses = true,
     .max_tag = (std::uint64_t{1} << 48U) - 1,
     .caches_keys = true,
     .close_blocks = true},
    {.name = "opx",
     .address_format = FI_ADDR_OPX,
     .address_size = 24,
     .memory = {.mr_mode = mr_scalable | FI_MR_HMEM, .async_iov = true, .key_size = 2, .iov_limit = 1},
     .mode = FI_CONTEXT2,
     .orders_sends = false,
     .reports_failures = false,
     .echoes_hints = true,
     .tolerated_mr_mode = ~(mr_basic | FI_MR_MMU_NOTIFY | FI_MR_RMA_EVENT),
     .close_blocks = true,
     .refuses_stale_keys = false},
}};

constexpr int nic_count = 2;
constexpr unsigned start_bits = 47;

owned_info get_rxm_info(int nic) {
  static auto* const get_info = get_real_function<decltype(::fi_getinfo)>("fi_getinfo");
  const owned_info hints(get_real_function<decltype(::fi_dupinfo)>("fi_dupinfo")(nullptr));
  hints->fabric_attr->prov_name = ::strdup("tcp;ofi_rxm");
  hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_SOURCE | FI_DIRECTED_RECV;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  fi_info* found = nullptr;
  const std::string host = "127.0.0." + std::to_string(nic + 1);
  if (get_info(FI_VERSION(1, 17), host.c_str(), "0", FI_SOURCE, hints.get(), &found) != 0)
    report_violation("WEFT_NIC_EMULATED_PROVIDER needs provider tcp;ofi_rxm");
  info_deleter{}(std::exchange(found->next, nullptr));
  return owned_info(found);
}

void replace_string(char*& field, const std::string& name) { std::free(std::exchange(field, ::strdup(name.c_str()))); }

bool is_compatible_with_emulation(const fi_info& hints) {
  const emulated_provider& emulated = *get_emulated_provider();
  const std::uint64_t mode = emulated.mode | (emulated.memory.async_iov ? FI_ASYNC_IOV : 0);
  const int mr_mode = hints.domain_attr->mr_mode;
  const bool has_mr_mode = mr_mode == ~(mr_basic | mr_scalable) ||  // As fi_info passes.
                           ((emulated.memory.mr_mode & ~mr_mode) == 0 && (mr_mode & ~emulated.tolerated_mr_mode) == 0);
  return (emulated.echoes_hints || hints.ep_attr->type == FI_EP_RDM || hints.ep_attr->type == FI_EP_UNSPEC) &&
         (mode & ~hints.mode) == 0 && has_mr_mode && (hints.caps & FI_ATOMIC) == 0 &&
         (emulated.orders_sends || (hints.tx_attr->msg_order & FI_ORDER_SAS) == 0);
}

// An emulated address is the inverted port and IP address, so that it cannot be mistaken for a socket address.
constexpr std::size_t port_offset = offsetof(sockaddr_in, sin_port);
constexpr std::size_t port_and_host = sizeof(in_port_t) + sizeof(in_addr);

void copy_flipped(const void* from, void* to) {
  std::transform(static_cast<const std::byte*>(from), static_cast<const std::byte*>(from) + port_and_host,
                 static_cast<std::byte*>(to), [](std::byte byte) { return ~byte; });
}

/// The open endpoints of this process whose address has been read, by their port and IP address.
using endpoint_table = std::map<std::pair<in_port_t, in_addr_t>, const endpoint*>;

int get_name(fid* object, void* name, std::size_t* size) {
  const std::size_t capacity = std::exchange(*size, get_emulated_provider()->address_size);
  if (capacity < *size) return -FI_ETOOSMALL;
  endpoint& self = endpoint::from_fid(object);
  sockaddr_in real{};
  std::size_t real_size = sizeof real;
  const int result = self.cm_ops.real->getname(object, &real, &real_size);
  const global_lock lock;
  get_singleton<endpoint_table>()[{real.sin_port, real.sin_addr.s_addr}] = &self;
  std::memset(name, 0xab, *size);
  if (hardware_context::is_emulated()) {
    const std::uint32_t index = (self.context ? *self.context : self.context.emplace(real)).get_index();
    std::memcpy(name, &index, sizeof index);
  } else {
    copy_flipped(reinterpret_cast<const std::byte*>(&real) + port_offset, name);
  }
  return result;
}

struct address_table : interposer<address_table> {
  table_patch<fi_ops_av> av_ops;
  std::size_t free_entry_count = SIZE_MAX;
  // Never erased, as opx's packet numbers are not. So a later owner of the context is unreachable.
  std::map<std::uint32_t, sockaddr_in> first_owners;
};

int insert_address(fid_av* object, const void* name, std::size_t /*count*/, fi_addr_t* number, std::uint64_t flags,
                   void* context) {
  address_table& self = address_table::from_fid(object);
  if (self.free_entry_count == 0) return 0;
  --self.free_entry_count;
  sockaddr_in real{.sin_family = AF_INET};
  if (hardware_context::is_emulated()) {
    std::uint32_t index = 0;
    std::memcpy(&index, name, sizeof index);
    real = self.first_owners.try_emplace(index, hardware_context::read_owner(index)).first->second;
  } else {
    copy_flipped(name, reinterpret_cast<std::byte*>(&real) + port_offset);
  }
  return self.av_ops.real->insert(object, &real, 1, number, flags, context);
}

int open_address_table(fid_domain* parent, fi_av_attr* attributes, fid_av** opened, void* context) {
  const int result = domain::from_fid(parent).domain_ops.real->av_open(parent, attributes, opened, context);
  if (result != 0) return result;
  auto* self = new address_table;
  if (domain::from_fid(parent).has_shm_path) self->free_entry_count = 256;
  self->base_ops.apply((*opened)->fid.ops).close = address_table::close;
  fi_ops_av& av_ops = self->av_ops.apply((*opened)->ops);
  av_ops.insert = insert_address;
  // Do not forward removals: ofi_rxm may crash in them, which the emulated providers do not.
  av_ops.remove = [](fid_av* /*object*/, fi_addr_t* /*numbers*/, std::size_t /*count*/, std::uint64_t /*flags*/) {
    if (get_emulated_provider()->name == "efa")
      report_violation("fi_av_remove on efa resets the message ids of only one side");
    return 0;
  };
  return 0;
}

/// A post that is forwarded after `polls_left` polls.
struct delayed_post {
  endpoint* from;
  request post_request;
  std::vector<iovec> segments;
  fi_rma_iov remote_iov;
  int polls_left = 3;
};

std::list<delayed_post>& get_delayed_posts() { return get_singleton<std::list<delayed_post>>(); }

struct emulated_queue : interposer<emulated_queue> {
  table_patch<fi_ops_cq> cq_ops;
  const domain* owner_domain = nullptr;
  std::optional<fi_cq_err_entry> error;
};

void release_delayed(const domain* owner_domain) {
  get_delayed_posts().remove_if([&](delayed_post& entry) {
    if (entry.from->owner_domain != owner_domain || --entry.polls_left > 0) return false;
    entry.post_request.segments = entry.segments;
    if (!entry.post_request.remote_iovs.empty()) entry.post_request.remote_iovs = {&entry.remote_iov, 1};
    return forward_request(*entry.from, entry.post_request) != -FI_EAGAIN;
  });
}

ssize_t read_from(fid_cq* object, void* entries, std::size_t count, fi_addr_t* senders) {
  const global_lock lock;
  emulated_queue& self = emulated_queue::from_fid(object);
  if (self.error) return -FI_EAVAIL;
  release_delayed(self.owner_domain);
  const ssize_t result = self.cq_ops.real->readfrom(object, entries, count, senders);
  if (result != -FI_EAVAIL) return result;
  // Newer versions of libfabric have a longer entry.
  std::array<fi_cq_err_entry, 2> errors{};
  self.cq_ops.real->readerr(object, errors.data(), 0);
  if (!get_emulated_provider()->reports_failures && (errors[0].flags & FI_RECV) == 0) return -FI_EAGAIN;
  self.error = errors[0];
  return -FI_EAVAIL;
}

ssize_t read_error(fid_cq* object, fi_cq_err_entry* entry, std::uint64_t /*flags*/) {
  const auto error = std::exchange(emulated_queue::from_fid(object).error, std::nullopt);
  if (error) *entry = *error;
  return error ? 1 : -FI_EAGAIN;
}

int open_queue(fid_domain* parent, fi_cq_attr* attributes, fid_cq** opened, void* context) {
  if (attributes->wait_obj != FI_WAIT_NONE && !get_emulated_provider()->has_descriptor) return -FI_ENOSYS;
  fi_cq_attr plain = *attributes;
  plain.wait_obj = FI_WAIT_NONE;
  const int result = domain::from_fid(parent).domain_ops.real->cq_open(parent, &plain, opened, context);
  if (result != 0) return result;
  auto* self = new emulated_queue;
  self->owner_domain = &domain::from_fid(parent);
  fi_ops& base_ops = self->base_ops.apply((*opened)->fid.ops);
  base_ops.close = emulated_queue::close;
  base_ops.control = [](fid* /*object*/, int /*command*/, void* descriptor) {
    static const int unsignalled_fd = ::eventfd(0, EFD_CLOEXEC);
    *static_cast<int*>(descriptor) = unsignalled_fd;
    return 0;
  };
  fi_ops_cq& cq_ops = self->cq_ops.apply((*opened)->ops);
  cq_ops.read = [](fid_cq* object, void* entries, std::size_t count) {
    return read_from(object, entries, count, nullptr);
  };
  cq_ops.readfrom = read_from;
  cq_ops.readerr = read_error;
  return 0;
}

int control_domain(fid* object, int command, void* argument) {
  constexpr int set_key_cache = -(0xccc << 16) + 7;  // FI_OPT_CXI_SET_PROV_KEY_CACHE
  if (command != set_key_cache || !get_emulated_provider()->caches_keys) return -FI_EINVAL;
  domain::from_fid(object).caches_keys = *static_cast<const bool*>(argument);
  return 0;
}

void check_opx_job_key() {
  const char* const value = std::getenv("FI_OPX_UUID");
  const std::string key = value != nullptr ? value : "";
  if (key.size() > 32 || key.find_first_not_of("0123456789abcdefABCDEF") != std::string::npos)
    report_violation("opx ignores FI_OPX_UUID=" + key + ", which is not 1 to 32 hexadecimal digits");
}

int bind_emulated(fid* object, fid* other, std::uint64_t flags) {
  endpoint& self = endpoint::from_fid(object);
  if (other->fclass == FI_CLASS_AV) self.address_vector = reinterpret_cast<fid_av*>(other);
  return self.base_ops.real->bind(object, other, flags);
}

/// Checks only a target in this process.
void check_key_is_current(const endpoint& from, const request& access) {
  sockaddr_in name{};
  std::size_t name_size = sizeof name;
  if (fi_av_lookup(from.address_vector, access.peer, &name, &name_size) != 0) return;
  const endpoint_table& endpoints = get_singleton<endpoint_table>();
  const auto target = endpoints.find({name.sin_port, name.sin_addr.s_addr});
  const region* const memory = find_region_by_key(access.remote_iovs.front().key);
  if (target == endpoints.end() || (memory && memory->owner_domain == target->second->owner_domain)) return;
  report_violation(access.kind == verb::read ? "a read with a stale key crashes its target on opx"
                                             : "a write with a stale key is dropped on opx, and reports success");
}

std::size_t blocking_close_count = 0;

}  // namespace

const emulated_provider* get_emulated_provider() {
  static const emulated_provider* const named = [] {
    const char* name = std::getenv("WEFT_NIC_EMULATED_PROVIDER");
    const auto* const found =
        std::ranges::find(emulated_providers, name != nullptr ? name : "", &emulated_provider::name);
    return found != emulated_providers.end() ? found : nullptr;
  }();
  return named;
}

int get_emulated_info(std::uint32_t version, const fi_info& hints, fi_info** found) {
  const emulated_provider& emulated = *get_emulated_provider();
  if (!is_compatible_with_emulation(hints)) return -FI_ENODATA;
  const bool is_for_use = (hints.caps & FI_TAGGED) != 0;
  if (emulated.name == "efa" && is_for_use && version < FI_VERSION(1, 18))
    report_violation("efa has device RDMA only from API 1.18");
  *found = nullptr;
  for (int nic = nic_count; nic-- > 0;) {
    fi_info& entry = *get_rxm_info(nic).release();
    entry.next = std::exchange(*found, &entry);
    apply_advertised_attributes(entry);
    replace_string(entry.fabric_attr->prov_name, std::string(emulated.name));
    replace_string(entry.domain_attr->name, std::string(emulated.name) + std::to_string(nic));
    std::free(std::exchange(entry.src_addr, nullptr));
    entry.src_addrlen = 0;
    entry.addr_format = emulated.address_format;
    entry.mode |= emulated.mode;
    entry.ep_attr->mem_tag_format = 0xaaaa'aaaa'aaaa'aaaa & emulated.max_tag;
    if ((hints.caps & (FI_LOCAL_COMM | FI_REMOTE_COMM)) == FI_REMOTE_COMM) {
      for (std::uint64_t* caps : {&entry.caps, &entry.tx_attr->caps, &entry.rx_attr->caps}) *caps &= ~FI_LOCAL_COMM;
    } else {
      entry.caps |= FI_LOCAL_COMM;
    }
    if (emulated.echoes_hints) {
      entry.ep_attr->type = hints.ep_attr->type;
      entry.tx_attr->caps = entry.caps;
    }
    entry.tx_attr->msg_order = entry.rx_attr->msg_order = emulated.orders_sends ? FI_ORDER_SAS : 0;
  }
  return 0;
}

owned_info get_underlying_info(const fi_info* entry) {
  return get_rxm_info(entry ? std::string_view(entry->domain_attr->name).back() - '0' : 0);
}

void install_emulation(domain& opened, const fi_info& entry) {
  const emulated_provider& emulated = *get_emulated_provider();
  if (emulated.name == "opx") check_opx_job_key();
  opened.caches_keys = emulated.caches_keys;
  opened.has_shm_path = emulated.name == "efa" && (entry.caps & FI_LOCAL_COMM) != 0;
  opened.base_ops.copy.control = control_domain;
  opened.domain_ops.copy.av_open = open_address_table;
  opened.domain_ops.copy.cq_open = open_queue;
}

void install_emulation(endpoint& opened, const fi_info& entry) {
  if ((entry.tx_attr->caps & ~entry.caps) != 0)
    report_violation("the transmit side has capabilities that the endpoint lacks");
  opened.base_ops.copy.bind = bind_emulated;
  opened.cm_ops.apply(opened.handle->cm).getname = get_name;
}

std::uint64_t make_key_from_address(const void* start) {
  static std::uint16_t count = 0;
  return std::uint64_t{++count} << start_bits | reinterpret_cast<std::uintptr_t>(start);
}

ssize_t submit_emulated(endpoint& from, request post_request) {
  const emulated_provider& emulated = *get_emulated_provider();
  if ((emulated.mode & FI_CONTEXT2) != 0 && !post_request.is_inject_call)
    std::memset(post_request.context, 0xee, sizeof(fi_context2));
  fi_rma_iov remote_iov{};
  if (!post_request.remote_iovs.empty()) {
    if (!emulated.refuses_stale_keys) check_key_is_current(from, post_request);
    remote_iov = post_request.remote_iovs.front();
    if (get_rules().has_mr_mode(FI_MR_VIRT_ADDR)) remote_iov.addr -= remote_iov.key % (std::uint64_t{1} << start_bits);
    post_request.remote_iovs = {&remote_iov, 1};
  }
  post_request.descriptors = nullptr;

  static unsigned count = 0;
  const bool is_ordered = post_request.kind == verb::send ? emulated.orders_sends : emulated.orders_accesses;
  const bool must_post_immediately =
      post_request.kind == verb::receive || (post_request.flags & FI_INJECT) != 0 ||
      (post_request.kind == verb::send && (post_request.flags & FI_DELIVERY_COMPLETE) != 0);
  if (is_ordered || must_post_immediately || ++count % 3 != 0) return forward_request(from, post_request);
  get_delayed_posts().push_back(
      {&from, post_request, {post_request.segments.begin(), post_request.segments.end()}, remote_iov});
  return 0;
}

std::size_t get_blocking_close_count() {
  const global_lock lock;
  return blocking_close_count;
}

void close_emulated(const endpoint& closing) {
  if (get_emulated_provider()->close_blocks) ++blocking_close_count;
  std::erase_if(get_singleton<endpoint_table>(), [&](const auto& entry) { return entry.second == &closing; });
  get_delayed_posts().remove_if([&](const delayed_post& entry) { return entry.from == &closing; });
}

}  // namespace weft::test::strict_nic
