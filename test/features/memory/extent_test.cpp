// Scattered puts and gets, and grants of constant or empty memory, on all four types.

#include <fcntl.h>
#include <sys/mman.h>

#include <fstream>
#include <numeric>
#include <random>

#include "features/rdm_endpoint/rdm_fixture.hpp"
#include "support/resources.hpp"
#include "support/tools.hpp"

namespace weft::test {
namespace {

using testing::HasSubstr;

template <class Listener, class Object>
struct connected_endpoints : fabric_loop {
  auto put(asio::const_buffer bytes, const ticket& to, auto location) {
    return client.async_put(bytes, to, location, as_pending);
  }
  auto get(asio::mutable_buffer bytes, const ticket& from, auto location) {
    return client.async_get(bytes, from, location, as_pending);
  }

  Listener listener{fabric, get_ephemeral_address()};
  Object client{fabric};
  Object server = connect(client, listener);
};

enum class rdm_mode { on_channels, plain, plain_zero_copy, on_shm };

template <rdm_mode Mode>
struct rdm_endpoints : rdm_loop {
  rdm_endpoints() : rdm_loop(get_provider_name()) {}

  static std::string get_provider_name() {
    if (Mode == rdm_mode::on_shm) return "shm";
    return (Mode == rdm_mode::on_channels ? get_channel_providers() : get_rdm_providers()).front();
  }

  auto put(asio::const_buffer bytes, const ticket& to, auto location) {
    return client.async_put(bytes, owner, to, location, as_pending);
  }
  auto get(asio::mutable_buffer bytes, const ticket& from, auto location) {
    return client.async_get(bytes, owner, from, location, as_pending);
  }

  rdm_options options{.introductions = Mode == rdm_mode::on_channels || Mode == rdm_mode::on_shm,
                      .zero_copy = Mode == rdm_mode::plain_zero_copy};
  rdm_endpoint client = open(options);
  rdm_endpoint server = open(options);
  peer owner = client.add_peer(server.local_address());
};

struct channel_without_bulk_rail : connected_endpoints<channel_listener, channel> {
  descriptor_exhaustion exhaustion{4};
};

/// Type-erases the endpoint types above, so that the tests compile once.
struct extent_adapter {
  using extent_list = std::span<const extent>;
  using pending_transfer = pending<error_code, std::size_t>;

  template <class Endpoints>
  static extent_adapter create() {
    const auto endpoints = std::make_shared<Endpoints>();
    return {endpoints,
            [endpoints](asio::mutable_buffer memory) {
              return endpoints->server.expose(memory, remote_access::read_write);
            },
            [endpoints](asio::const_buffer memory) { return endpoints->server.expose(memory, remote_access::read); },
            [endpoints](asio::const_buffer bytes, const ticket& to, extent_list location) {
              return endpoints->put(bytes, to, location);
            },
            [endpoints](asio::mutable_buffer bytes, const ticket& from, extent_list location) {
              return endpoints->get(bytes, from, location);
            },
            [endpoints](asio::mutable_buffer bytes, const ticket& from) {
              return endpoints->get(bytes, from, std::uint64_t{0});
            },
            [endpoints] { return endpoints->client.error_text(); }};
  }

  std::shared_ptr<loop> events;
  std::function<grant(asio::mutable_buffer)> expose;
  std::function<grant(asio::const_buffer)> expose_constant;
  std::function<pending_transfer(asio::const_buffer, const ticket&, extent_list)> put;
  std::function<pending_transfer(asio::mutable_buffer, const ticket&, extent_list)> get;
  std::function<pending_transfer(asio::mutable_buffer, const ticket&)> get_contiguous;
  std::function<std::string()> error_text;
};

struct endpoint_type {
  const char* name;
  extent_adapter (*make)();
};

void PrintTo(const endpoint_type& kind, std::ostream* out) { *out << kind.name; }

class Extents : public testing::TestWithParam<endpoint_type>, public extent_adapter {
 protected:
  Extents() : extent_adapter(GetParam().make()) {}

  /// Puts and gets `extents` through a ticket slice, and compares with the same copies done locally.
  void expect_transferred(const std::vector<extent>& extents, std::size_t size) {
    constexpr std::size_t margin = 13;
    const std::string data = make_long_pattern(size);
    std::string memory(size + 2 * margin, '.');
    std::string expected_memory = memory;
    std::string read_data(size, '?');
    std::string expected_read_data = read_data;
    std::size_t total = 0;
    for (const extent& range : extents) {
      data.copy(&expected_memory[margin + range.remote], range.size, range.local);
      data.copy(&expected_read_data[range.local], range.size, range.local);
      total += range.size;
    }
    const grant& exported = grants.emplace_back(expose(asio::buffer(memory)));
    const ticket target = exported.ticket().slice(margin, size);
    EXPECT_EQ(events->wait_for_result(put(asio::buffer(data), target, extents)), total);
    EXPECT_EQ(events->wait_for_result(get(asio::buffer(read_data), target, extents)), total);
    EXPECT_TRUE(memory == expected_memory);
    EXPECT_TRUE(read_data == expected_read_data);
    retained_memory.push_back(std::move(memory));
  }

  std::vector<std::string> retained_memory;
  std::vector<grant> grants;  // Kept until the end: dropping a `msg_endpoint`'s grant closes its connection.
};

/// Maps `count` pages of `size` bytes to shuffled remote offsets, omitting every seventh.
std::vector<extent> make_shuffled_pages(std::size_t count, std::size_t size) {
  std::vector<std::size_t> remote_indices(count);
  std::iota(remote_indices.begin(), remote_indices.end(), 0);
  std::ranges::shuffle(remote_indices, std::mt19937_64(count));
  std::vector<extent> pages;
  for (std::size_t index = 0; index < count; ++index) {
    if (index % 7 != 6) pages.push_back({index * size, remote_indices[index] * size, size});
  }
  return pages;
}

TEST_P(Extents, ShuffledPagesOfEverySizeWriteOnlyTheirDestinations) {
  const std::size_t total = uses_verbs() ? 700'000 : 5'000'000;
  for (const std::size_t size : {1U, 100U, 1024U, 16384U, 70'001U, 300'000U}) {
    const std::size_t count = std::min<std::size_t>(total / size, uses_verbs() ? 300 : 3000);
    expect_transferred(make_shuffled_pages(count, size), count * size);
  }
}

TEST_P(Extents, MayBeAdjacentOnEitherSideOrEmpty) {
  std::vector<extent> gathered;
  std::vector<extent> scattered;
  std::vector<extent> contiguous;
  for (std::uint64_t index = 0; index < 200; ++index) {
    gathered.push_back({index * 500, index * 300, 300});
    scattered.push_back({index * 300, index * 500, index % 9 == 0 ? 0U : 300U});
    contiguous.push_back({7 + index * 300, 11 + index * 300, 300});
  }
  for (const auto& extents : {gathered, scattered, contiguous, {}}) expect_transferred(extents, 100'000);
}

TEST_P(Extents, OutOfBoundsExtentFailsWholeTransferAndIsNamed) {
  std::string memory(100, '.');
  std::string data(50, 'x');
  const grant exported = expose(asio::buffer(memory));
  constexpr std::uint64_t huge = ~std::uint64_t{0};
  const std::vector<std::pair<extent, error_code>> cases{{{41, 0, 10}, asio::error::invalid_argument},
                                                         {{huge, 0, 2}, asio::error::invalid_argument},
                                                         {{0, 91, 10}, asio::error::access_denied},
                                                         {{0, huge, 2}, asio::error::access_denied}};
  for (const auto& [invalid_extent, code] : cases) {
    const std::array extents{extent{0, 0, 10}, invalid_extent};
    EXPECT_THAT(events->wait(put(asio::buffer(data), exported.ticket(), extents)), Is(code));
    EXPECT_THAT(error_text(), HasSubstr("extent 1,"));
    EXPECT_THAT(events->wait(get(asio::buffer(data), exported.ticket(), extents)), Is(code));
  }
  EXPECT_EQ(data, std::string(50, 'x'));
  events->wait_for_result(get_contiguous(asio::buffer(data), exported.ticket()));
  EXPECT_EQ(data, std::string(50, '.'));
}

TEST_P(Extents, ConstAndEmptyMemoryCanBeExposed) {
  static constexpr std::string_view constant = "this lies in a read-only page";
  const grant text = expose_constant(asio::buffer(constant));
  const grant empty_grant = expose_constant({});
  std::string read_data(constant.size(), '?');
  events->wait_for_result(get_contiguous(asio::buffer(read_data), text.ticket()));
  EXPECT_EQ(read_data, constant);
  const std::array first{extent{0, 0, 1}};
  EXPECT_THAT(events->wait(put(asio::buffer(read_data), text.ticket(), first)), Is(asio::error::access_denied));

  const ticket empty = ticket::parse(empty_grant.ticket().to_string());
  EXPECT_EQ(events->wait_for_result(get_contiguous({}, empty)), 0U);
  EXPECT_THAT(events->wait(get_contiguous(asio::buffer(read_data), empty)), Is(asio::error::access_denied));
}

INSTANTIATE_TEST_SUITE_P(
    On, Extents,
    testing::Values(
        endpoint_type{"channel", extent_adapter::create<connected_endpoints<channel_listener, channel>>},
        endpoint_type{"channel_without_bulk_rail", extent_adapter::create<channel_without_bulk_rail>},
        endpoint_type{"stream", extent_adapter::create<connected_endpoints<stream_listener, stream>>},
        endpoint_type{"msg_endpoint", extent_adapter::create<connected_endpoints<msg_listener, msg_endpoint>>},
        endpoint_type{"rdm", extent_adapter::create<rdm_endpoints<rdm_mode::on_channels>>},
        endpoint_type{"rdm_plain_zero_copy", extent_adapter::create<rdm_endpoints<rdm_mode::plain_zero_copy>>},
        endpoint_type{"rdm_plain", extent_adapter::create<rdm_endpoints<rdm_mode::plain>>},
        endpoint_type{"rdm_on_shm", extent_adapter::create<rdm_endpoints<rdm_mode::on_shm>>}),
    testing::PrintToStringParamName());

TEST(ChannelExtents, AdjacentExtentsAreMergedAndNotCopied) {
  SKIP_WITHOUT_ZERO_COPY();
  connected_endpoints<channel_listener, channel> endpoints;
  const std::string data = make_long_pattern(1 << 20);
  std::string memory(data.size(), '.');
  const grant exported = endpoints.server.expose(asio::buffer(memory), remote_access::write);
  std::vector<extent> pages;
  for (std::uint64_t offset = 0; offset < data.size(); offset += 1024) pages.push_back({offset, offset, 1024});
  endpoints.wait_for_result(endpoints.put(asio::buffer(data), exported.ticket(), std::span(pages)));
  EXPECT_TRUE(memory == data);
  EXPECT_EQ(endpoints.client.stats().bytes_copied, 0U);
}

TEST(ChannelExtents, RevokedGrantIsDeniedAndChannelStaysOpen) {
  connected_endpoints<channel_listener, channel> endpoints;
  std::string memory(100, '.');
  grant exported = endpoints.server.expose(asio::buffer(memory), remote_access::write);
  endpoints.wait_for_result(exported.async_revoke(as_pending));
  const std::array segments{extent{0, 50, 1}, extent{1, 0, 1}};
  EXPECT_THAT(endpoints.wait(endpoints.put(asio::buffer("xy"), exported.ticket(), std::span(segments))),
              Is(asio::error::access_denied));
  EXPECT_EQ(memory, std::string(100, '.'));
  EXPECT_EQ(endpoints.send_and_receive(endpoints.client, endpoints.server, "open"), "open");
}

TEST(ChannelGrant, SharedFileMappingWorksOrErrorNamesWorkingAlternative) {
  connected_endpoints<channel_listener, channel> endpoints;
  const temporary_directory directory;
  const std::string contents = make_pattern(8192);
  std::ofstream(directory.path("file")) << contents;
  const int file = ::open(directory.path("file").c_str(), O_RDONLY | O_CLOEXEC);
  for (const int sharing : {MAP_SHARED, MAP_PRIVATE}) {
    void* const mapped = ::mmap(nullptr, contents.size(), PROT_READ, sharing, file, 0);
    try {
      grant exported = endpoints.server.expose(asio::const_buffer(mapped, contents.size()), remote_access::read);
      std::string read_data(contents.size(), '?');
      endpoints.wait_for_result(endpoints.get(asio::buffer(read_data), exported.ticket(), std::uint64_t{0}));
      EXPECT_TRUE(read_data == contents);
      endpoints.wait_for_result(exported.async_revoke(as_pending));
    } catch (const setup_error& error) {
      EXPECT_EQ(sharing, MAP_SHARED);
      EXPECT_THAT(error.what(), HasSubstr("MAP_PRIVATE"));
    } catch (const boost::system::system_error& failure) {
      // An RDM rail registers a grant on first use, so the get fails instead of `expose`.
      EXPECT_TRUE(uses_rdm_rails() && sharing == MAP_SHARED);
      EXPECT_THAT(failure.code(), Is(asio::error::no_memory));
    }
    ::munmap(mapped, contents.size());
  }
  ::close(file);
}

}  // namespace
}  // namespace weft::test
