#pragma once

#include <weft/survey.hpp>

#include <optional>
#include <string>
#include <vector>

namespace doctor {

/// A connection and a transfer on one local port.
struct port_test {
  std::string provider;
  std::string port;
  std::string address;
  std::string error;  ///< Empty if it passed.
};

/// The result of a channel test within this host.
struct shared_memory_check {
  bool works = false;  ///< Whether it can use shared memory.
  std::string reason;  ///< The cause, if it cannot.
};

/// The result of loading the TLS credentials.
struct credentials_check {
  std::string description;
  bool encrypts_data = true;
  std::string error{};  ///< Empty if they are valid.
};

/// The result of a channel test between this host and another.
struct peer_check {
  struct step {
    std::string name;
    std::string error;  ///< Empty if it passed.
  };

  std::string server;
  std::string local_description{};  ///< The versions, the provider and the NIC. Empty until the connect has succeeded.
  std::string remote_description{};
  std::vector<step> steps{};
  bool zero_copy = false;
  std::vector<std::string> log{};
};

/// All results of one run.
struct report {
  std::optional<weft::survey> machine{};
  std::optional<shared_memory_check> shared_memory{};
  std::optional<credentials_check> credentials{};
  std::optional<weft::diagnosis> request{};
  std::optional<std::vector<port_test>> port_tests{};
  std::optional<peer_check> peer{};
  bool ok = true;
};

enum class colour_mode { off, on };

std::string to_text(const report& result, colour_mode colours);
void print_json(const report& result);

}  // namespace doctor
