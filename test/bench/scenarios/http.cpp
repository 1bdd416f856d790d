#include "http/requests.hpp"

namespace bench {
namespace {

scenario make_http_scenario(std::size_t connections, target bound) {
  const std::string count = std::to_string(connections);
  return {
      .name = "stream/http-" + count,
      .title = "requests to a Beast server, " + count + " at a time, each on its own connection",
      .reported_metric = thousands_per_second(),
      .entries = {{on_asio::http_requests({on_asio::transport::stream}, connections)},
                  {on_asio::http_requests(on_asio::asio_tcp(), connections), std::move(bound)}},
  };
}

const registration http_one(make_http_scenario(1, at_least(2.5)));
const registration http_many(make_http_scenario(64, at_least(0.95)));

}  // namespace
}  // namespace bench
