#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <utility>
#include <vector>

#include "stress/strict_nic/strict_nic.hpp"

namespace weft::test {

/// Collects the strict NIC's violations during its lifetime. Any that remain at destruction fail the test.
class violation_collector {
 public:
  violation_collector() = default;
  violation_collector(const violation_collector&) = delete;
  violation_collector& operator=(const violation_collector&) = delete;
  ~violation_collector() {
    strict_nic::set_violation_handler(std::move(previous_handler_));
    EXPECT_THAT(messages_, testing::IsEmpty());
  }

  std::vector<std::string> take() { return std::exchange(messages_, {}); }

 private:
  std::vector<std::string> messages_;
  strict_nic::violation_handler previous_handler_ =
      strict_nic::set_violation_handler([this](std::string_view description) { messages_.emplace_back(description); });
};

/// Matches exactly one violation, which contains `expected_text`.
inline auto is_single_violation(const std::string& expected_text) {
  return testing::ElementsAre(testing::HasSubstr(expected_text));
}

}  // namespace weft::test
