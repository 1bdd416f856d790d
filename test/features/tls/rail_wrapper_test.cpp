// The rails above and below an encrypted rail, with recorded packets of a peer.

#include "formats/recording.hpp"
#include "support/fixture.hpp"
#include "transport/multiplexed_rail.hpp"
#include "transport/overflow_rail.hpp"

namespace weft::test {
namespace {

class RailWrapper : public testing::Test, public fabric_loop, protected detail::rail::observer {
 protected:
  class recording_rail final : public detail::access_rail {
   public:
    void start(observer& rail_observer) override { owner = &rail_observer; }
    detail::packet_ptr allocate(std::size_t size) override { return detail::packet_ptr::allocate_on_heap(size); }
    void send(detail::packet_ptr outgoing) override {
      sent.emplace_back(detail::to_text(outgoing->get_bytes()));
      ++sends_in_flight_;
    }
    bool defers_packets() override { return false; }
    void configure_receives(std::size_t /*size*/, std::size_t /*count*/) override {}
    void start_access(detail::rma_transfer& /*op*/) override {}
    std::optional<detail::registered_memory> register_memory(detail::segment /*chunk*/, detail::segment /*buffer*/,
                                                             registration_purpose /*purpose*/) override {
      return std::nullopt;
    }
    detail::rma_address expose(const detail::persistent_memory& /*grant*/) override { return {}; }
    void close() noexcept override {}
    [[nodiscard]] bool is_closed() const noexcept override { return false; }
    [[nodiscard]] const detail::connection_info& get_connection_info() const noexcept override { return info; }
    [[nodiscard]] traffic_stats& get_counters() noexcept override { return counters; }

    observer* owner = nullptr;
    std::vector<std::string> sent;
    detail::connection_info info;
    traffic_stats counters;
  };

  static detail::packet_ptr make_packet(std::string_view bytes) {
    detail::packet_ptr created = detail::packet_ptr::allocate_on_heap(bytes.size());
    std::ranges::copy(detail::to_bytes(bytes), created->data);
    created->size = static_cast<std::uint32_t>(bytes.size());
    return created;
  }

  void receive_packet(const char* name) { inner.owner->on_packet(inner, *make_packet(recorded.at(name)), false); }

  const std::map<std::string, std::string> recorded = formats::read_recording(2, "channel-tls.hex");
  recording_rail& inner = *std::make_unique<recording_rail>().release();
  detail::engine& io_engine = *detail::engine::from(detail::access::core(fabric));
  std::vector<std::string> delivered;
  std::function<void()> on_packet_hook = [] {};
  std::string error_text;

 private:
  void on_packet(detail::rail& /*source*/, detail::packet& received, bool /*may_retain*/) override {
    delivered.emplace_back(detail::to_text(received.get_bytes()));
    on_packet_hook();
  }
  void on_ready(detail::rail& /*source*/) override {}
  void on_transferred(detail::rail& /*source*/, detail::transfer& /*op*/) override {}
  void on_lost(detail::rail& source, detail::status /*cause*/) override {
    error_text = source.get_connection_info().error_text;
  }
  void on_closed(detail::rail& /*source*/) override {}
};

class MultiplexedRail : public RailWrapper {
 protected:
  class counted_headers final : public detail::multiplexed_rail::header_source {
   public:
    explicit counted_headers(std::size_t& credit) noexcept : credit_(credit) {}
    [[nodiscard]] std::size_t get_header_size() const noexcept override { return 28; }
    [[nodiscard]] bool has_credit() const noexcept override { return credit_ > 0; }
    void write_header(std::byte* destination, std::size_t /*backlog*/) noexcept override {
      std::fill_n(destination, get_header_size(), std::byte{0});
      --credit_;
    }

   private:
    std::size_t& credit_;
  };

  MultiplexedRail() {
    link.set_bulk_handler(
        [this](detail::rail_number /*number*/, std::unique_ptr<detail::rail> opened) { bulk = std::move(opened); });
    link.start(*this);
  }

  std::size_t credit = 100;
  detail::multiplexed_rail link{io_engine, inner, 512, std::make_unique<counted_headers>(credit)};
  std::unique_ptr<detail::rail> bulk;
};

TEST_F(MultiplexedRail, ReplyWaitsForCreditAndPrecedesTheObserversNextPacket) {
  credit = 0;
  receive_packet("open");
  receive_packet("get");
  EXPECT_THAT(inner.sent, testing::IsEmpty());
  EXPECT_EQ(delivered, std::vector(2, std::string(28, '\0')));
  link.send(make_packet("observer"));
  on_packet_hook = [&] { EXPECT_FALSE(link.can_send()); };
  credit = 1;
  inner.owner->on_packet(inner, *make_packet("frames after a header"), false);
  EXPECT_THAT(inner.sent, testing::ElementsAre("observer", recorded.at("denial")));
  EXPECT_TRUE(link.can_send());
}

TEST_F(MultiplexedRail, RepeatedSerialNumberEndsTheRail) {
  receive_packet("open");
  receive_packet("open");
  EXPECT_EQ(error_text, "bulk rail serial number 2 does not exceed the previous 2");
}

TEST_F(MultiplexedRail, PeerThatReadsNoRepliesEndsTheRail) {
  const std::size_t max_sends = inner.get_capabilities().max_sends;
  receive_packet("open");
  for (std::size_t count = 0; count < max_sends + 32; ++count) receive_packet("get");
  EXPECT_EQ(inner.sent, std::vector(max_sends, recorded.at("denial")));
  EXPECT_EQ(error_text, "");
  receive_packet("get");
  EXPECT_EQ(error_text, "unanswered access request count exceeds limit 32");
}

class OverflowRail : public RailWrapper {
 protected:
  OverflowRail() {
    link.enable_overflow();
    link.start(*this);
  }

  void receive_message(std::string_view bytes) { inner.owner->on_packet(connection, *make_packet(bytes), false); }

  recording_rail connection;
  detail::overflow_rail link{io_engine, inner, 512, nullptr, true};
};

TEST_F(OverflowRail, PacketWaitsForThoseThatItHasOvertaken) {
  receive_message(recorded.at("fragment"));
  receive_message(recorded.at("last_fragment"));
  for (const char* text : {"first", "second"}) inner.owner->on_packet(inner, *make_packet(text), false);
  EXPECT_THAT(delivered, testing::ElementsAre("first", "second", "weft"));
}

TEST_F(OverflowRail, AcknowledgementOfUnsentPacketsEndsTheRail) {
  receive_message(recorded.at("acknowledgement"));
  EXPECT_EQ(error_text, "overflow acknowledgement 256 is outside the range 1 to 0");
}

TEST_F(OverflowRail, TruncatedMessageEndsTheRail) {
  receive_message("\1");
  EXPECT_THAT(error_text, testing::HasSubstr("1 bytes is truncated"));
}

TEST_F(OverflowRail, OversizedPacketEndsTheRail) {
  for (int count = 0; count <= 256; ++count) receive_message(recorded.at("fragment"));
  EXPECT_EQ(error_text, "overflow fragments of 514 bytes exceed the packet size 512");
}

TEST_F(OverflowRail, TooManyUndeliveredPacketsEndTheRail) {
  for (int count = 0; count <= 16'384; ++count) receive_message(recorded.at("last_fragment"));
  EXPECT_EQ(error_text, "undelivered overflow packets of 4194560 bytes exceed limit 4194304");
}

}  // namespace
}  // namespace weft::test
