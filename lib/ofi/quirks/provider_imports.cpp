#include "ofi/quirks/provider_imports.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>

namespace weft::detail::ofi {
namespace {

/// The imported functions of a loaded shared library.
class import_table {
 public:
  explicit import_table(const dl_phdr_info& library) noexcept : library_(library) {}

  /// Makes the library call `replacement` instead of the function `name`. Returns false if it does not import that
  /// function, or if its table cannot be written.
  bool redirect_import(std::string_view name, void* replacement) const noexcept {
    const auto* symbols = find_table<ElfW(Sym)>(DT_SYMTAB);
    const auto* names = find_table<char>(DT_STRTAB);
    bool is_redirected = false;
    for (const auto& [table_tag, size_tag] : {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
      const std::span relocations(find_table<ElfW(Rela)>(table_tag), find_value(size_tag) / sizeof(ElfW(Rela)));
      for (const auto& relocation : relocations) {
        if (names + symbols[ELF64_R_SYM(relocation.r_info)].st_name != name) continue;
        if (!write_slot(library_.dlpi_addr + relocation.r_offset, replacement)) return false;
        is_redirected = true;
      }
    }
    return is_redirected;
  }

 private:
  [[nodiscard]] const ElfW(Phdr) * find_segment(ElfW(Word) type) const noexcept {
    const std::span segments(library_.dlpi_phdr, library_.dlpi_phnum);
    const auto found = std::ranges::find(segments, type, &ElfW(Phdr)::p_type);
    return found == segments.end() ? nullptr : &*found;
  }

  /// The value of `tag` in the dynamic section, or zero.
  [[nodiscard]] std::uintptr_t find_value(int tag) const noexcept {
    const auto* entry = reinterpret_cast<const ElfW(Dyn)*>(library_.dlpi_addr + find_segment(PT_DYNAMIC)->p_vaddr);
    while (entry->d_tag != tag && entry->d_tag != DT_NULL) ++entry;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
  }

  // Only some dynamic linkers add the load address to the pointers in the dynamic section.
  template <class Entry>
  [[nodiscard]] const Entry* find_table(int tag) const noexcept {
    const std::uintptr_t address = find_value(tag);
    return reinterpret_cast<const Entry*>(address < library_.dlpi_addr ? library_.dlpi_addr + address : address);
  }

  // The dynamic linker has write-protected every page that ends inside the RELRO segment.
  [[nodiscard]] bool is_read_only(std::uintptr_t page_end) const noexcept {
    const auto* relro = find_segment(PT_GNU_RELRO);
    const std::uintptr_t offset = page_end - library_.dlpi_addr;
    return relro && offset > relro->p_vaddr && offset <= relro->p_vaddr + relro->p_memsz;
  }

  bool write_slot(std::uintptr_t slot, void* value) const noexcept {
    const auto page_size = static_cast<std::size_t>(::getpagesize());
    const std::uintptr_t page = slot - slot % page_size;
    const bool was_read_only = is_read_only(page + page_size);
    if (was_read_only && ::mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ | PROT_WRITE) != 0)
      return false;
    // Another thread may be calling through the slot.
    std::atomic_ref(*reinterpret_cast<void**>(slot)).store(value);
    if (was_read_only) ::mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ);
    return true;
  }

  const dl_phdr_info& library_;
};

bool may_contain_provider(std::string_view path) noexcept {
  const std::string_view name = path.substr(path.rfind('/') + 1);
  return name.starts_with("libfabric") || name.starts_with("libtcp-fi") || name.starts_with("libnet-fi");
}

// The wrappers call through the imports of the library that contains them, so redirecting those would recurse.
bool contains_wrappers(const dl_phdr_info& library) noexcept {
  const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(&may_contain_provider) - library.dlpi_addr;
  return std::ranges::any_of(std::span(library.dlpi_phdr, library.dlpi_phnum), [offset](const auto& segment) {
    return segment.p_type == PT_LOAD && offset - segment.p_vaddr < segment.p_memsz;
  });
}

}  // namespace

bool wrap_provider_import(std::string_view name, void* wrapper) noexcept {
  // libfabric may outlive a plug-in that contains weft, so that plug-in must never be unloaded.
  if (Dl_info self{}; ::dladdr(wrapper, &self) != 0) ::dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
  struct redirection {
    std::string_view name;
    void* wrapper;
    bool is_installed = false;
  } request{name, wrapper};
  // The callback runs under the dynamic linker's lock, so two threads never change a page's protection at once.
  ::dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t /*size*/, void* argument) {
        auto& [import_name, replacement, is_installed] = *static_cast<redirection*>(argument);
        if (may_contain_provider(library->dlpi_name) && !contains_wrappers(*library))
          is_installed |= import_table(*library).redirect_import(import_name, replacement);
        return 0;
      },
      &request);
  return request.is_installed;
}

}  // namespace weft::detail::ofi
