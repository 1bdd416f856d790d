#include "raw/rpc_peers.hpp"

#include <limits>
#include <sstream>
#include <stdexcept>

#include "support/process.hpp"

namespace bench::rpc_peers {
namespace {

implementation make_program_implementation(const std::string& name, const std::string& file, std::size_t depth) {
  const std::string path = WEFT_PROGRAM_DIRECTORY "/" + file;
  const auto serve = [path](session& run) {
    weft::test::process server({path, run.options().host});
    run.send_text(server.read_line());
    run.wait_until_finished();
  };
  const auto measure = [path, depth](session& run) {
    const settings& options = run.options();
    const weft::test::process_result process_result =
        weft::test::process(
            {path, options.host, run.receive_text(), std::to_string(depth), std::to_string(options.seconds)})
            .wait();
    measurement& result = run.result();
    std::istringstream fields(process_result.out);
    if (!(fields >> result.operations >> result.seconds))
      throw std::runtime_error(path + " failed: " + process_result.err);
    result.cpu_seconds.server = result.cpu_seconds.client = std::numeric_limits<double>::quiet_NaN();
    run.finish();
  };
  return {name, serve, measure, [path](const settings& options) {
            return options.provider == "tcp" ? check_program_installed(path) : "is compared only with the tcp provider";
          }};
}

}  // namespace

implementation grpc(std::size_t depth) { return make_program_implementation("gRPC", "weft-bench-grpc", depth); }
implementation grpc_client_stream() { return grpc(0); }
implementation capn_proto(std::size_t depth) {
  return make_program_implementation("Cap'n Proto", "weft-bench-capnp", depth);
}

}  // namespace bench::rpc_peers
