// `std::variant` and `std::chrono` types, compared with libprotobuf's oneof, Duration and Timestamp.

#include <google/protobuf/text_format.h>
#include <google/protobuf/util/time_util.h>

#include <format>
#include <random>
#include <variant>

#include "features/rpc/protobuf.hpp"

namespace weft::test {
namespace {

namespace chrono = std::chrono;
using pb::util::TimeUtil;

struct circle {
  std::int32_t radius = 3;
  std::vector<std::int32_t> centre;
  bool operator==(const circle&) const = default;
};

using shape = std::variant<std::monostate, std::int32_t, std::string, circle, std::vector<std::int32_t>, std::int32_t>;

struct drawing {
  shape main_shape;
  std::vector<shape> other_shapes;
  std::int32_t layer;
  bool operator==(const drawing&) const = default;
};

constexpr std::string_view drawing_schema = R"(
  syntax = "proto3";
  message Circle { int32 radius = 1; repeated int32 centre = 2; }
  message Numbers { repeated int32 values = 1; }
  message Shape { oneof kind { int32 id = 1; bytes name = 2; Circle circle = 3; Numbers path = 4; int32 side = 5; } }
  message Drawing { Shape main_shape = 1; repeated Shape other_shapes = 2; int32 layer = 3; })";

static_assert(!detail::calls::supported<chrono::steady_clock::time_point>);
static_assert(std::same_as<detail::calls::unsupported_in<std::variant<int, int*>>, int*>);

class RpcCodecVariant : public testing::Test {
 protected:
  std::string serialise_text(const std::string& type_name, const std::string& text) {
    const auto message = schema_.make_message(type_name);
    EXPECT_TRUE(pb::TextFormat::ParseFromString(text, message.get())) << text;
    return message->SerializeAsString();
  }

  /// Parses and serialises `bytes` with libprotobuf.
  std::string normalise_bytes(const std::string& type_name, const std::string& bytes) {
    const auto message = schema_.make_message(type_name);
    EXPECT_TRUE(message->ParseFromString(bytes));
    return message->SerializeAsString();
  }

  const std::vector<std::pair<std::string, shape>> shapes{{"", {}},
                                                          {"id: 0", shape(std::in_place_index<1>, 0)},
                                                          {"name: 'n'", "n"},
                                                          {"circle {}", circle{0, {}}},
                                                          {"circle { radius: 2 }", circle{2, {}}},
                                                          {"circle { centre: [4, 5] }", circle{0, {4, 5}}},
                                                          {"path {}", std::vector<std::int32_t>()},
                                                          {"path { values: [1, -2] }", std::vector{1, -2}},
                                                          {"side: -7", shape(std::in_place_index<5>, -7)}};

 private:
  dynamic_schema schema_{drawing_schema};
};

TEST_F(RpcCodecVariant, IsOneofInBothDirections) {
  for (const auto& [text, value] : shapes) {
    EXPECT_EQ(decode_value<shape>(serialise_text("Shape", text)), value) << text;
    EXPECT_EQ(normalise_bytes("Shape", encode_value(value)), serialise_text("Shape", text)) << text;
    const drawing outer{value, {value, {}}, 9};
    const std::string bytes =
        serialise_text("Drawing", std::format("main_shape {{{0}}} other_shapes [{{{0}}}, {{}}] layer: 9", text));
    EXPECT_EQ(decode_value<drawing>(bytes), outer) << text;
    EXPECT_EQ(normalise_bytes("Drawing", encode_value(outer)), bytes) << text;
  }
}

TEST_F(RpcCodecVariant, RecurringFieldsMergeAsInLibprotobuf) {
  std::vector<std::string> parts;
  for (const auto& [text, value] : shapes) parts.push_back(serialise_text("Drawing", "main_shape {" + text + "}"));
  // A `circle` with another wire type, and an unknown field.
  parts.insert(parts.end(), {"\x0a\x02\x18\x01", "\x0a\x02\x30\x01"});
  for (std::size_t index = 0; index < parts.size() * parts.size() * parts.size(); ++index) {
    const std::string bytes = parts[index % parts.size()] + parts[index / parts.size() % parts.size()] +
                              parts[index / parts.size() / parts.size()];
    ASSERT_EQ(decode_value<drawing>(bytes).value(), decode_value<drawing>(normalise_bytes("Drawing", bytes)).value())
        << printable(bytes);
  }
}

TEST_F(RpcCodecVariant, WithoutMonostateCountsFromOneAndDefaultsToFirstAlternative) {
  using id_or_name = std::variant<std::int32_t, std::string>;
  EXPECT_EQ(encode_value(id_or_name(0)), serialise_text("Shape", "id: 0"));
  EXPECT_EQ(decode_value<id_or_name>(serialise_text("Shape", "name: 'n'")), id_or_name("n"));
  EXPECT_EQ(decode_value<id_or_name>(serialise_text("Shape", "side: 1")), id_or_name(0));
  EXPECT_EQ(std::get<circle>(decode_value<std::variant<circle, bool>>("").value()).radius, 0);
}

template <class Message>
Message parse_message(const std::string& bytes) {
  Message message;
  EXPECT_TRUE(message.ParseFromString(bytes));
  return message;
}

template <class T>
bool can_encode(const T& value) {
  detail::calls::encoded_bytes bytes;
  return detail::calls::encoder(bytes).encode(value) == detail::status::ok;
}

using nanosecond_time = chrono::sys_time<chrono::nanoseconds>;

TEST(RpcCodecTime, MatchesTimeUtil) {
  std::vector<std::int64_t> counts{0, 1, -1, 999'999'999, -999'999'999, -1'000'000'000, INT64_MAX, INT64_MIN};
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): reproducible test data
  while (counts.size() < 500)
    counts.push_back(static_cast<std::int64_t>(random()) / (std::int64_t{1} << random() % 62));
  for (const std::int64_t count : counts) {
    SCOPED_TRACE(count);
    const chrono::nanoseconds value(count);
    const pb::Duration duration = TimeUtil::NanosecondsToDuration(count);
    EXPECT_EQ(parse_message<pb::Duration>(encode_value(value)).SerializeAsString(), duration.SerializeAsString());
    EXPECT_EQ(decode_value<chrono::nanoseconds>(duration.SerializeAsString()), value);
    EXPECT_EQ(decode_value<chrono::milliseconds>(duration.SerializeAsString()),
              chrono::duration_cast<chrono::milliseconds>(value));
    const pb::Timestamp timestamp = TimeUtil::NanosecondsToTimestamp(count);
    EXPECT_EQ(parse_message<pb::Timestamp>(encode_value(nanosecond_time(value))).SerializeAsString(),
              timestamp.SerializeAsString());
    EXPECT_EQ(decode_value<nanosecond_time>(timestamp.SerializeAsString()), nanosecond_time(value));
    EXPECT_EQ(decode_value<chrono::sys_seconds>(timestamp.SerializeAsString()).value().time_since_epoch().count(),
              timestamp.seconds());
  }
}

TEST(RpcCodecTime, IsSubmessageInField) {
  struct native_job {
    std::vector<chrono::minutes> delays;
    std::optional<chrono::sys_days> date;
    chrono::duration<double> timeout{5};
  };
  struct protobuf_job {
    std::vector<pb::Duration> delays;
    pb::Timestamp date;
    pb::Duration timeout;
  };
  const native_job job{{chrono::minutes(-2)}, chrono::year(1) / 1 / 1, chrono::duration<double>(0.3)};
  const protobuf_job converted = decode_value<protobuf_job>(encode_value(job)).value();
  EXPECT_EQ(TimeUtil::ToString(converted.delays.at(0)), "-120s");
  EXPECT_EQ(TimeUtil::ToString(converted.date), "0001-01-01T00:00:00Z");
  EXPECT_EQ(TimeUtil::ToString(converted.timeout), "0.300s");
  EXPECT_EQ(encode_value(decode_value<native_job>(encode_value(converted)).value()), encode_value(job));
  EXPECT_EQ(decode_value<native_job>("").value().timeout.count(), 0);
  // The seconds and the nanoseconds are in different occurrences of the field.
  EXPECT_EQ(decode_value<native_job>("\x1a\x02\x08\x02\x1a\x06\x10\x80\xca\xb5\xee\x01").value().timeout.count(), 2.5);
}

TEST(RpcCodecTime, RejectsValueOutOfRange) {
  EXPECT_TRUE(can_encode(chrono::seconds(TimeUtil::kDurationMaxSeconds)));
  EXPECT_FALSE(can_encode(chrono::seconds(TimeUtil::kDurationMaxSeconds + 1)));
  EXPECT_FALSE(can_encode(chrono::minutes::min()));
  EXPECT_FALSE(can_encode(chrono::duration<double>(std::numeric_limits<double>::quiet_NaN())));
  EXPECT_TRUE(can_encode(chrono::sys_seconds(chrono::seconds(TimeUtil::kTimestampMaxSeconds))));
  EXPECT_FALSE(can_encode(chrono::sys_seconds(chrono::seconds(TimeUtil::kTimestampMinSeconds - 1))));

  const auto encode_fields = [](std::int64_t seconds, std::int32_t nanos) {
    return encode_value(detail::calls::time_fields{seconds, nanos});
  };
  EXPECT_FALSE(decode_value<chrono::nanoseconds>(encode_fields(9'223'372'036, 854'775'808)));
  EXPECT_FALSE(decode_value<chrono::nanoseconds>(encode_fields(0, 1'000'000'000)));
  EXPECT_FALSE(decode_value<chrono::seconds>(encode_fields(INT64_MAX, 0)));
  EXPECT_FALSE(decode_value<chrono::duration<std::uint32_t>>(encode_fields(-1, 0)));
  EXPECT_FALSE(decode_value<chrono::sys_seconds>(encode_fields(TimeUtil::kTimestampMaxSeconds + 1, 0)));
}

}  // namespace
}  // namespace weft::test
