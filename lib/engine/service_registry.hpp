#pragma once

#include <memory>
#include <utility>
#include <vector>

namespace weft::detail {

/// State that a higher layer stores in a lower layer's object. Created on first use, like an Asio service.
template <class Owner>
class service_registry {
 public:
  service_registry() = default;
  service_registry(const service_registry&) = delete;
  service_registry& operator=(const service_registry&) = delete;
  ~service_registry() {
    while (!services_.empty()) services_.pop_back();
  }

  template <class Service>
  Service& use_service(Owner& owner) {
    static constexpr char key = 0;
    for (const auto& [service_key, service] : services_) {
      if (service_key == &key) return *static_cast<Service*>(service.get());
    }
    auto service = std::make_shared<Service>(owner);
    services_.emplace_back(&key, service);
    return *service;
  }

 private:
  std::vector<std::pair<const char*, std::shared_ptr<void>>> services_;
};

}  // namespace weft::detail
