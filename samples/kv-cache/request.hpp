// What the decoder asks of the prefill worker, and the contents that both expect in the cache.

#pragma once

#include <weft/extent.hpp>
#include <weft/printable.hpp>
#include <weft/ticket.hpp>

#include <cstdint>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "common/output.hpp"

namespace sample::kv_cache {

/// A cache is an array of layers, and a layer is an array of pages.
struct cache_layout {
  static constexpr std::uint64_t max_layer_count = 1024;
  static constexpr std::uint64_t max_page_count = 65'536;
  static constexpr std::uint64_t max_layer_size = std::uint64_t{1} << 30U;

  [[nodiscard]] std::uint64_t get_layer_size() const noexcept { return page_count * page_size; }

  void validate() const {
    if (layer_count - 1 < max_layer_count && page_count - 1 < max_page_count && page_size > 0 && page_size % 8 == 0 &&
        page_size <= max_layer_size / page_count)
      return;
    throw std::runtime_error(format_text(
        "{} layers of {} pages of {} bytes are invalid: the limits are {} layers, {} pages and {} bytes in a layer, "
        "and a page is a multiple of 8 bytes",
        layer_count, page_count, page_size, max_layer_count, max_page_count, max_layer_size));
  }

  std::uint64_t layer_count = 8;
  std::uint64_t page_count = 32;  ///< Per layer.
  std::uint64_t page_size = 16U << 10U;
};

/// One message, as text: "weft-kv-cache/1 ID LAYERS PAGES PAGE_SIZE TICKET PAGE...".
struct request {
  static constexpr std::string_view protocol_name = "weft-kv-cache/1";

  static request parse(std::string_view text) {
    request result;
    cache_layout& layout = result.layout;
    std::string name;
    std::string ticket_text;
    std::istringstream in{std::string(text)};
    in >> name >> result.id >> layout.layer_count >> layout.page_count >> layout.page_size >> ticket_text;
    if (!in || name != protocol_name)
      throw std::runtime_error("the peer is not weft-kv-cache: unexpected message " + weft::printable(text));
    layout.validate();
    result.cache = weft::ticket::parse(ticket_text);
    for (std::uint64_t page = 0; in >> page;) result.page_table.push_back(page);
    if (!in.eof() || result.page_table.empty() || result.page_table.size() > layout.page_count)
      throw std::runtime_error(format_text("a page table must have from 1 to {} page indices", layout.page_count));
    return result;
  }

  [[nodiscard]] std::string to_string() const {
    std::string text = format_text("{} {} {} {} {} {}", protocol_name, id, layout.layer_count, layout.page_count,
                                   layout.page_size, cache.to_string());
    for (const std::uint64_t page : page_table) text += ' ' + std::to_string(page);
    return text;
  }

  /// Maps the request's part of `layer`, which is contiguous at the prefill worker, to its pages in the cache.
  [[nodiscard]] std::vector<weft::extent> make_extents(std::uint64_t layer) const {
    std::vector<weft::extent> extents;
    for (const std::uint64_t page : page_table) {
      extents.push_back({.local = extents.size() * layout.page_size,
                         .remote = layer * layout.get_layer_size() + page * layout.page_size,
                         .size = layout.page_size});
    }
    return extents;
  }

  /// Stands in for the model: fills `words` with the values of `layer` from byte `offset`, which no other request,
  /// layer or offset has.
  void compute(std::uint64_t layer, std::uint64_t offset, std::span<std::uint64_t> words) const noexcept {
    std::uint64_t value = (id << 48U) + (layer << 32U) + offset / sizeof value;
    for (std::uint64_t& word : words) word = value++;
  }

  std::uint64_t id = 0;
  cache_layout layout{};
  weft::ticket cache{};
  std::vector<std::uint64_t> page_table{};  ///< The request's pages, which are the same in every layer.
};

}  // namespace sample::kv_cache
