// weft-object-server, with its own client on the fabric, and with curl and wrk on TCP and through weft-bridge.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "samples.hpp"
#include "support/tools.hpp"

namespace sample_test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

std::string make_number_text(std::size_t size) {
  std::string text;
  for (int count = 0; text.size() < size; ++count) text += std::to_string(count) + ' ';
  text.resize(size);
  return text;
}

std::string parse_port(const std::string& line) { return line.substr(line.rfind(':') + 1); }

class ObjectSamples : public testing::Test {
 protected:
  explicit ObjectSamples(std::vector<std::string> options = {})
      : objects("weft-object-server", with_addresses(std::move(options))) {}

  static std::vector<std::string> with_addresses(std::vector<std::string> options) {
    options.insert(options.end(), {get_server_host() + ":0", "--tcp", "127.0.0.1:0"});
    return options;
  }

  process_result run_client(std::vector<std::string> arguments) {
    arguments.insert(arguments.begin(), fabric_address);
    return run_program("weft-object-client", arguments);
  }

  /// Returns the response body followed by the status code.
  static std::string request_with_curl(std::vector<std::string> arguments) {
    arguments.insert(arguments.end(), {"--write-out", "%{http_code}"});
    const process_result result = run_curl(arguments);
    return result.out + result.err;
  }

  temporary_directory files;
  server objects;
  const std::string direct = "http://127.0.0.1:" + parse_port(objects.read_line());
  const std::string fabric_address = get_server_host() + ":" + objects.port;
  server bridge{"weft-bridge", {"tcp:127.0.0.1:0", "weft:" + fabric_address}};
  const std::string bridged = "http://127.0.0.1:" + bridge.port;
};

TEST_F(ObjectSamples, LargeObjectsUseRmaAndAppearInMetrics) {
  const std::string large = make_number_text(3'000'000);
  EXPECT_THAT(run_client({"put", "large", files.write("large", large)}), SucceedsWith(""));
  EXPECT_THAT(run_client({"get", "large", files.path("back")}), SucceedsWith(""));
  EXPECT_TRUE(read_file(files.path("back")) == large);
  EXPECT_TRUE(run_curl({direct + "/objects/large"}).out == large);

  const std::string metrics = run_curl({direct + "/metrics"}).out;
  EXPECT_THAT(metrics,
              ContainsRegex("weft_port_got_bytes_total.provider=\"" + get_test_provider() + "\"[^ ]* 3000000\n"));
  EXPECT_THAT(metrics, ContainsRegex("weft_port_put_bytes_total[^ ]* 3000000\n"));
  EXPECT_THAT(metrics, HasSubstr("weft_listener_accepted_total{listener=\"objects\"} 2\n"));
  if (uses_verbs()) return;  // The format is the same, and promtool is slow to start under emulation.
  const process_result check_result = check_metrics(metrics);
  if (check_result.status == command_not_found) GTEST_SKIP() << "promtool is not in PATH; ./dev test provides it";
  EXPECT_EQ(check_result.status, 0) << check_result;
}

TEST_F(ObjectSamples, SmallObjectsUseHttpBodiesAndSignalStopsServer) {
  EXPECT_THAT(run_client({"put", "small", files.write("small", "a few bytes"), "--verbose"}), SucceedsWith(""));
  EXPECT_THAT(run_client({"get", "small", "/dev/stdout", "--verbose"}), SucceedsWith("a few bytes"));
  EXPECT_THAT(run_client({"delete", "small"}), SucceedsWith(""));
  EXPECT_THAT(request_with_curl({direct + "/objects/small"}), EndsWith("404"));
  objects.signal(SIGTERM);
  EXPECT_THAT(objects.wait(), SucceedsWith(""));
}

// A failed client stops its event loop immediately, so the server may or may not log a missing close frame.
TEST_F(ObjectSamples, ClientReportsServerErrorStatus) {
  EXPECT_THAT(run_client({"get", "absent", files.path("back")}), FailsWith(1, HasSubstr("404: Not Found")));
}

TEST_F(ObjectSamples, InvalidTicketReturns400AndKeepsConnection) {
  const process_result put = run_client({"put", "kept", files.write("kept", "intact"), "--rma-from", "1", "--verbose"});
  ASSERT_THAT(put.err, StartsWith("Weft-Ticket: "));
  const std::string stale = put.err.substr(0, put.err.find('\n'));
  const std::string object_url = bridged + "/objects/kept";

  // Each command makes two requests on one connection, which therefore survives the first.
  for (const std::string& header : {stale, stale.substr(0, stale.size() - 5), std::string("Weft-Ticket: junk")}) {
    for (const char* method : {"PUT", "GET"}) {
      EXPECT_THAT(
          run_curl({"-X", method, "-H", header, "-w", "%{http_code} %{num_connects} ", object_url, object_url}).out,
          ContainsRegex("^bad ticket: .*\n400 1 bad ticket: .*\n400 0 $"));
    }
  }
  EXPECT_EQ(request_with_curl({"-H", stale, direct + "/objects/kept"}),
            "bad ticket: this connection is not on the fabric\n400");
  EXPECT_EQ(request_with_curl({"-X", "PUT", "-H", stale, "-d", "body", object_url}),
            "a request with a ticket must not have a body\n400");
  EXPECT_EQ(request_with_curl({object_url}), "intact200");
}

class ObjectsByOwner : public ObjectSamples {
 protected:
  ObjectsByOwner() : ObjectSamples({"--allow-rma", get_server_host()}) {}
};

TEST_F(ObjectsByOwner, TcpRequestUsesRmaOnlyWithAllowedHosts) {
  const std::string contents = make_number_text(300'008);
  const std::string url = direct + "/objects/";
  ASSERT_EQ(request_with_curl({"-T", files.write("contents", contents), url + "original"}), "201");

  server owner("weft-data-server", {get_server_host() + ':' + get_unused_port(), "--size", "300000", "--show-ticket"});
  const std::string header = "Weft-Ticket: " + owner.read_line();
  EXPECT_EQ(request_with_curl({"-H", header, url + "original"}), "200");
  EXPECT_EQ(request_with_curl({"-X", "PUT", "-H", header, url + "copy"}), "201");
  EXPECT_TRUE(run_curl({url + "copy"}).out == contents);

  owner.kill();
  const server restarted_server("weft-data-server", {get_server_host() + ':' + owner.port});
  EXPECT_THAT(request_with_curl({"-H", header, url + "original"}), AllOf(HasSubstr("stale"), EndsWith("400")));

  server unlisted_server("weft-data-server", {get_routes()[1].server + ":0", "--show-ticket"});
  EXPECT_THAT(request_with_curl({"-H", "Weft-Ticket: " + unlisted_server.read_line(), url + "original"}),
              EndsWith("403"));
  unlisted_server.signal(SIGTERM);
  EXPECT_THAT(unlisted_server.wait(), SucceedsWith("")) << "the server contacted the unlisted host";
}

TEST_F(ObjectSamples, CurlKeepsOneConnectionAliveAndSendsChunkedBodies) {
  const std::string contents = make_number_text(1'500'000);
  const std::string file = files.write("contents", contents);
  const std::string url = bridged + "/objects/";
  const process_result uploads =
      run_curl({"-H", "Transfer-Encoding: chunked", "-w", "%{http_code} %{num_connects} ",  //
                "-T", file, url + "a", "-T", files.write("tiny", "x"), url + "b"});
  EXPECT_THAT(uploads, SucceedsWith("201 1 201 0 "));
  const process_result downloads = run_curl({"-w", " %{num_connects}", url + "a", url + "b", url + "a"});
  EXPECT_TRUE(downloads.out == contents + " 1x 0" + contents + " 0") << downloads.err;
}

TEST_F(ObjectSamples, CurlUploadsAGibibyte) {
  if (uses_verbs()) GTEST_SKIP() << "too slow under emulation";
  // A sparse file with offset markers, which detect lost, duplicated or reordered data.
  constexpr std::streamoff size = 1 << 30;
  const std::string file = files.path("huge");
  {
    std::ofstream out(file, std::ios::binary);
    for (std::streamoff offset = 0; offset < size - 16; offset += 250'007) out.seekp(offset) << offset;
  }
  std::filesystem::resize_file(file, size);
  EXPECT_EQ(request_with_curl({"-T", file, bridged + "/objects/huge"}), "201");

  std::vector<std::string> compare = make_curl_command({direct + "/objects/huge"});
  compare.insert(compare.begin(), {"sh", "-c", R"("$@" | cmp - "$0")", file});
  EXPECT_THAT(process(compare).wait(), SucceedsWith(""));
}

TEST_F(ObjectSamples, WrkLoadsBothTransportsConcurrentlyWithoutErrors) {
  ASSERT_EQ(request_with_curl({"-T", files.write("page", make_number_text(2000)), bridged + "/objects/page"}), "201");
  const std::string duration = uses_verbs() ? "4s" : "2s";
  process on_fabric({"wrk", "-t1", "-c16", "-d", duration, "--timeout", "60s", bridged + "/objects/page"});
  process on_tcp({"wrk", "-t1", "-c4", "-d", duration, "--timeout", "60s", direct + "/objects/page"});
  for (process* wrk : {&on_fabric, &on_tcp}) {
    EXPECT_THAT(wrk->wait().out, AllOf(ContainsRegex(" [1-9][0-9]* requests in "), Not(HasSubstr("Socket errors")),
                                       Not(HasSubstr("Non-2xx"))));
  }
  EXPECT_THAT(request_with_curl({bridged + "/objects/page"}), EndsWith("200"));
}

class SmallObjectStore : public ObjectSamples {
 protected:
  SmallObjectStore() : ObjectSamples({"--max-object-size", "100000", "--capacity", "150000"}) {}
};

TEST_F(SmallObjectStore, RejectsOversizedObjectsAndReclaimsCapacity) {
  const std::string fits = files.write("fits", make_number_text(100'000));
  const std::string too_large = files.write("too-large", make_number_text(100'001));
  const std::string url = bridged + "/objects/";
  EXPECT_THAT(request_with_curl({"-T", too_large, url + "a"}), EndsWith("exceeds limit 100000 bytes\n413"));
  EXPECT_THAT(request_with_curl({"-T", too_large, "-H", "Transfer-Encoding: chunked", url + "a"}), EndsWith("413"));
  EXPECT_THAT(run_client({"put", "a", too_large}), FailsWith(1, HasSubstr("413: object size 100001 exceeds limit")));
  EXPECT_EQ(request_with_curl({"-T", fits, "-H", "Transfer-Encoding: chunked", url + "a"}), "201");
  EXPECT_EQ(request_with_curl({"-T", fits, url + "b"}), "object size 100000 exceeds the free capacity\n507");
  EXPECT_EQ(request_with_curl({"-X", "DELETE", url + "a"}), "200");
  EXPECT_EQ(request_with_curl({"-T", fits, url + "b"}), "201");
  EXPECT_THAT(request_with_curl({"-X", "NOT HTTP", url + "b"}), EndsWith("400"));
}

}  // namespace
}  // namespace sample_test
