#include "ofi/quirks/staging_buffer.hpp"

#include <algorithm>
#include <cstdlib>
#include <functional>

#include "base/format.hpp"
#include "ofi/errors.hpp"
#include "ofi/quirks/private_state.hpp"

namespace weft::detail::ofi {
namespace {

// `struct ofi_byteq` is a capacity, two 32-bit offsets and the data.
constexpr std::size_t byte_queue_data_size = 9000;
constexpr std::size_t byte_queue_word_count = 1 + (8 + byte_queue_data_size) / sizeof(std::uintptr_t);

bool is_unused_byte_queue(std::span<const std::uintptr_t> words) noexcept {
  return words[0] <= byte_queue_data_size &&
         std::ranges::all_of(words.subspan(1, byte_queue_word_count - 1), std::logical_not());
}

// `struct ofi_bsock` has the staging buffer, the prefetch buffer, `zerocopy_size`, which is not 0, and two 32-bit
// indices that start at UINT32_MAX. The wrapper that FI_HOOK puts around an endpoint has none of them.
std::uintptr_t* find_staging_capacity(fid_ep& endpoint) noexcept {
  constexpr std::size_t zerocopy_size_index = 2 * byte_queue_word_count;
  for (auto words = get_private_words(endpoint.fid); words.size() > zerocopy_size_index + 1; words = words.subspan(1)) {
    if (words[zerocopy_size_index] != 0 && words[zerocopy_size_index + 1] == UINTPTR_MAX &&
        is_unused_byte_queue(words) && is_unused_byte_queue(words.subspan(byte_queue_word_count)))
      return words.data();
  }
  return nullptr;
}

}  // namespace

prefetch_buffer disable_staging_buffer(fid_ep& endpoint, std::string_view provider) {
  if (std::uintptr_t* const capacity = has_known_private_layout() ? find_staging_capacity(endpoint) : nullptr) {
    *capacity = 0;
    return prefetch_buffer(capacity + byte_queue_word_count);
  }
  // weft sets the variable only before libfabric is initialized, so it describes the provider's behaviour.
  const char* const variable = provider == "net" ? "FI_NET_STAGING_SBUF_SIZE" : "FI_TCP_STAGING_SBUF_SIZE";
  const char* const value = std::getenv(variable);
  if (value && std::string_view(value) == "0") return {};
  throw failure(status::not_supported,
                format_text("the staging buffer of provider {} can lose completed sends, and weft cannot disable it in "
                            "libfabric {}.{}{}; export {}=0",
                            provider, FI_MAJOR(fi_version()), FI_MINOR(fi_version()),
                            std::getenv("FI_HOOK") ? " with FI_HOOK" : "", variable));
}

}  // namespace weft::detail::ofi
