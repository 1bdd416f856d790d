#pragma once

#include <deque>

#include "stress/strict_nic/provider/post.hpp"

namespace weft::test::strict_nic {

/// An emulated NIC's completion queue. It contains the provider's completions and synthesized ones.
class completion_queue : public interposer<completion_queue> {
 public:
  static int open(fid_domain* parent, fi_cq_attr* attributes, fid_cq** opened, void* context);

  /// Returns null if `object` is not one of these queues.
  static completion_queue* find(const fid* object);

  /// Records are reused, so that steady-state traffic does not allocate.
  post& allocate_post();
  void release_post(post& done);

  /// Counts `pending` against the queue size: from now on a NIC could write its completion.
  void count_completion(post& pending);

  /// `status` is a `verbs_status`, or 0 for success.
  void complete(post& done, int status = 0);

  /// Drains the provider's queue into this one.
  void collect_completions();

  /// Signals the wait object. Call after adding completions outside a read.
  void wake();

  [[nodiscard]] bool has_entries() const { return !ready_.empty(); }
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  static int close(fid* object);
  static ssize_t read(fid_cq* queue, void* entries, std::size_t count, fi_addr_t* senders);
  static ssize_t wait_and_read(fid_cq* queue, void* entries, std::size_t count, fi_addr_t* senders,
                               const void* condition, int timeout);
  static ssize_t read_error(fid_cq* queue, fi_cq_err_entry* entry, std::uint64_t flags);

  bool collect_error();
  void process_entry(const fi_cq_tagged_entry& entry, int status);
  ssize_t copy_entries(void* entries, std::size_t count, fi_addr_t* senders);

  table_patch<fi_ops_cq> cq_ops_;
  fid_cq* handle_ = nullptr;
  std::size_t size_ = 0;
  std::size_t entry_size_ = 0;
  bool can_wait_ = false;
  std::size_t unread_count_ = 0;
  std::deque<post> records_;
  post_list<&post::queue_hook> free_records_;
  post_list<&post::queue_hook> ready_;
};

}  // namespace weft::test::strict_nic
