// Caches the texts of handlers' failures, which an `error_code` cannot hold. An `error_code` may be kept for ever, so
// the index by which it refers to its text is never reused, even after the text has been evicted.

#include <weft/detail/core/rpc_core.hpp>
#include <weft/printable.hpp>

#include <array>
#include <list>
#include <map>
#include <mutex>

namespace weft::detail::calls {
namespace {

class failure_text_cache {
 public:
  std::uint32_t store_text(int code, std::string_view text) {
    const std::lock_guard lock(mutex_);
    if (const auto existing = by_text_.find({code, text}); existing != by_text_.end()) {
      entries_.splice(entries_.end(), entries_, existing->second);
      return existing->second->index;
    }
    std::uint32_t& last_index = last_indices_[static_cast<unsigned>(code) % last_indices_.size()];
    if (last_index == max_index) return 0;
    const auto added = entries_.insert(entries_.end(), {code, ++last_index, std::string(text)});
    byte_count_ += added->get_byte_count();
    by_index_.try_emplace({code, added->index}, added);
    by_text_.try_emplace({code, added->text}, added);
    while (byte_count_ > max_byte_count) evict_oldest_entry();
    return added->index;
  }

  std::string get_text(int code, std::uint32_t index) {
    const std::lock_guard lock(mutex_);
    const auto existing = by_index_.find({code, index});
    return existing == by_index_.end() ? std::string() : printable(existing->second->text);
  }

 private:
  struct entry {
    /// The constant covers the list node and the two map nodes.
    [[nodiscard]] std::size_t get_byte_count() const noexcept { return text.size() + 256; }

    int code;
    std::uint32_t index;
    std::string text;
  };

  static constexpr std::size_t max_byte_count = std::size_t{8} << 20U;
  // Each index costs one `failure_category` object of 56 bytes, which is never freed.
  static constexpr std::uint32_t max_index = 500'000;

  void evict_oldest_entry() noexcept {
    const entry& oldest = entries_.front();
    by_text_.erase({oldest.code, oldest.text});
    by_index_.erase({oldest.code, oldest.index});
    byte_count_ -= oldest.get_byte_count();
    entries_.pop_front();
  }

  std::mutex mutex_;
  std::list<entry> entries_;  // The least recently stored is first.
  std::map<std::pair<int, std::string_view>, std::list<entry>::iterator> by_text_;
  std::map<std::pair<int, std::uint32_t>, std::list<entry>::iterator> by_index_;
  std::size_t byte_count_ = 0;
  // One counter for each hash of a code, so that a code with many distinct texts does not exhaust the others' indices.
  std::array<std::uint32_t, 1021> last_indices_{};
};

// Never destroyed, since an error code may be printed at any time.
failure_text_cache& get_failure_text_cache() {
  static failure_text_cache& cache = *new failure_text_cache;
  return cache;
}

}  // namespace

std::uint32_t store_failure_text(int code, std::string_view text) {
  return get_failure_text_cache().store_text(code, text);
}

std::string get_failure_text(int code, std::uint32_t index) { return get_failure_text_cache().get_text(code, index); }

}  // namespace weft::detail::calls
