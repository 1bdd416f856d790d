// The programs' TLS options, and weft-doctor's check of the credentials.

#include "samples.hpp"
#include "support/certificates.hpp"

namespace sample_test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

std::vector<std::string> add_certificate(std::vector<std::string> arguments, const certificate_files& files) {
  arguments.insert(arguments.end(), {"--certificate-file", files.certificate, "--private-key-file", files.private_key,
                                     "--ca-file", files.ca});
  return arguments;
}

TEST(TlsPrograms, DoctorChecksKeyFile) {
  if (uses_verbs()) GTEST_SKIP() << "independent of the provider, and slow under emulation";
  const temporary_directory directory;
  const std::string path = write_private_file(directory, "key", std::string(64, 'a'));
  const process_result valid =
      process({"env", "WEFT_PSK_FILE=" + path, get_program_path("weft-doctor"), "--test", "-p", "tcp", "-d", "lo"})
          .wait();
  EXPECT_EQ(valid.status, 0) << valid;
  EXPECT_THAT(valid.out, HasSubstr("pre-shared key " + path + ": passed"));
  directory.write("key", "1234");
  const process_result invalid = run_program("weft-doctor", {"--psk-file", path, "--json"});
  EXPECT_EQ(invalid.status, 1);
  EXPECT_THAT(invalid.out, HasSubstr(path + " is too short"));
  EXPECT_THAT(run_program("weft-doctor", {"--psk-file", ""}), FailsWith(2, HasSubstr("--psk-file")));
}

TEST(TlsPrograms, DoctorChecksCertificatesWithItsPeer) {
  const certificate_authority authority;
  const server doctor("weft-doctor", add_certificate({"--serve", get_server_host() + ":0"},
                                                     authority.issue("server", "DNS:server.test")));
  const std::vector<std::string> arguments{"--peer", get_server_host() + ':' + doctor.port, "--server-name",
                                           "server.test"};
  const process_result valid = run_program("weft-doctor", add_certificate(arguments, authority.issue("client", "")));
  EXPECT_EQ(valid.status, 0) << valid;
  EXPECT_THAT(valid.out, AllOf(HasSubstr("CN=client, valid until"), HasSubstr("identity server.test"),
                               HasSubstr("large transfers: copied")));
  const process_result expired =
      run_program("weft-doctor", add_certificate(arguments, authority.issue("client", "", std::chrono::hours(-1))));
  EXPECT_EQ(expired.status, 1);
  EXPECT_THAT(expired.out, AllOf(HasSubstr(": certificate has expired"), HasSubstr("the server reports that")));
}

TEST(TlsPrograms, ServerAdmitsOnlyClientsWithItsKey) {
  const temporary_directory directory;
  const std::string path = write_private_file(directory, "key", std::string(64, 'a'));
  const server store("weft-kv", {"serve", "--psk-file", path, get_server_host() + ":0"});
  const std::string address = get_server_host() + ':' + store.port;
  EXPECT_EQ(run_program("weft-kv", {"set", "--psk-file", path, "--no-encrypt-data", address, "key", "value"}).status,
            0);
  EXPECT_THAT(run_program("weft-kv", {"get", address, "key"}), FailsWith(1, HasSubstr("requires a pre-shared key")));
}

}  // namespace
}  // namespace sample_test
