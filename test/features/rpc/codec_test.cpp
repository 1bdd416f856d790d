#include <google/protobuf/text_format.h>
#include <google/protobuf/timestamp.pb.h>
#include <rapidcheck.h>

#include <map>
#include <unordered_map>

#include "features/rpc/protobuf.hpp"

namespace weft::test {
namespace {

enum class colour : std::int16_t { red, green, below = -2 };

struct point {
  std::int32_t x = 0;
  std::int32_t y = 7;
  bool operator==(const point&) const = default;
};

struct all_field_types {
  std::int8_t tiny = 0;
  std::uint32_t count = 0;
  std::int64_t offset = 0;
  std::uint64_t size = 0;
  float ratio = 0;
  double exact = 0;
  bool flag = false;
  colour shade = colour::red;
  std::string name;
  std::vector<std::uint8_t> blob;
  std::vector<std::int32_t> numbers;
  std::vector<double> weights;
  std::vector<std::string> words;
  std::array<std::uint16_t, 3> triple{};
  std::optional<std::int32_t> optional_number;
  std::map<std::string, point> points_by_name;
  point origin;
  std::vector<point> path;
  std::vector<std::vector<std::int32_t>> rows;
  std::vector<bool> bits;
  std::vector<std::optional<std::string>> gaps;
  bool operator==(const all_field_types&) const = default;
};

constexpr std::string_view schema = R"(
  syntax = "proto3";
  message Point { optional int32 x = 1; optional int32 y = 2; }
  message Row { repeated int32 numbers = 1; }
  message Gap { optional bytes word = 1; }
  message AllTypes {
    int32 tiny = 1; uint32 count = 2; int64 offset = 3; uint64 size = 4; float ratio = 5; double exact = 6;
    bool flag = 7; int32 shade = 8; bytes name = 9; bytes blob = 10; repeated int32 numbers = 11;
    repeated double weights = 12 [packed = false]; repeated bytes words = 13; repeated uint32 triple = 14;
    optional int32 maybe = 15; map<string, Point> points = 16; Point origin = 17; repeated Point path = 18;
    repeated Row rows = 19; repeated bool bits = 20; repeated Gap gaps = 21;
  })";

template <class T>
void randomise(T& value) {
  value = *rc::gen::arbitrary<T>();
}

all_field_types generate_value() {
  all_field_types value;
  std::apply([](auto&... fields) { (randomise(fields), ...); },
             std::tie(value.tiny, value.count, value.offset, value.size, value.ratio, value.exact, value.flag,
                      value.name, value.blob, value.numbers, value.weights, value.words, value.triple, value.origin.x,
                      value.origin.y, value.rows));
  value.shade = *rc::gen::element(colour::red, colour::green, colour::below);
  if (*rc::gen::arbitrary<bool>()) randomise(value.optional_number.emplace());
  for (const std::int32_t number : value.numbers) {
    value.points_by_name[std::to_string(number % 5)] = {number, 0};
    value.path.push_back({0, number});
    value.bits.push_back(number % 2 == 0);
    value.gaps.push_back(number % 3 == 0 ? std::nullopt : std::optional<std::string>(number % 3 == 1 ? "" : "word"));
  }
  return value;
}

class RpcCodec : public testing::Test {
 protected:
  const dynamic_schema message_types{schema};
  const std::unique_ptr<pb::Message> protobuf_message = message_types.make_message("AllTypes");
};

TEST_F(RpcCodec, LibprotobufReadsAndWritesTheSameValues) {
  all_field_types weft_value{.tiny = -1,
                             .count = 2,
                             .offset = -3,
                             .size = ~std::uint64_t{0},
                             .ratio = 0.5F,
                             .exact = 0.25,
                             .flag = true,
                             .shade = colour::below,
                             .name = "n",
                             .blob = {'b'},
                             .numbers = {1, -1},
                             .weights = {1.5},
                             .words = {"", "w"},
                             .triple = {1, 2, 3},
                             .optional_number = 0,
                             .origin = {4, 0},
                             .rows = {{}, {5}},
                             .bits = {true}};
  weft_value.points_by_name["p"] = {1, 2};
  const std::string text =
      R"(tiny: -1 count: 2 offset: -3 size: 18446744073709551615 ratio: 0.5 exact: 0.25 flag: true shade: -2 name: "n" )"
      R"(blob: "b" numbers: 1 numbers: -1 weights: 1.5 words: "" words: "w" triple: 1 triple: 2 triple: 3 maybe: 0 )"
      R"(points { key: "p" value { x: 1 y: 2 } } origin { x: 4 y: 0 } rows { } rows { numbers: 5 } bits: true)";
  ASSERT_TRUE(protobuf_message->ParseFromString(encode_value(weft_value)));
  EXPECT_EQ(protobuf_message->ShortDebugString(), text);
  ASSERT_TRUE(pb::TextFormat::ParseFromString(text, protobuf_message.get()));
  EXPECT_TRUE(decode_value<all_field_types>(protobuf_message->SerializeAsString()) == weft_value);
}

TEST_F(RpcCodec, AnyValueRoundTripsDirectlyAndThroughLibprotobuf) {
  EXPECT_TRUE(rc::check([&] {
    const all_field_types value = generate_value();
    RC_ASSERT(decode_value<all_field_types>(encode_value(value)) == std::optional(value));
    RC_ASSERT(protobuf_message->ParseFromString(encode_value(value)));
    RC_ASSERT(protobuf_message->GetReflection()->GetUnknownFields(*protobuf_message).empty());
    RC_ASSERT(decode_value<all_field_types>(protobuf_message->SerializeAsString()) == std::optional(value));
  }));
}

TEST_F(RpcCodec, CorruptBytesAreRejectedOrDecodeToStableValue) {
  EXPECT_TRUE(rc::check([&] {
    std::string bytes = encode_value(generate_value());
    bytes[*rc::gen::inRange<std::size_t>(0, bytes.size())] = *rc::gen::arbitrary<char>();
    bytes.resize(bytes.size() - *rc::gen::inRange<std::size_t>(0, 3));
    if (const auto value = decode_value<all_field_types>(bytes)) {
      RC_ASSERT(encode_value(decode_value<all_field_types>(encode_value(*value)).value()) == encode_value(*value));
    }
  }));
}

struct old_message {
  std::string key;
};
struct new_message {
  std::string key;
  int retries = 3;
  std::vector<int> steps{1, 2};
};

TEST_F(RpcCodec, AppendedFieldsAreSkippedOrZero) {
  EXPECT_EQ(decode_value<old_message>(encode_value(new_message{"k", 5, {6}})).value().key, "k");
  const new_message extended = decode_value<new_message>(encode_value(old_message{"k"})).value();
  EXPECT_EQ(extended.retries, 0);
  EXPECT_THAT(extended.steps, testing::IsEmpty());
}

struct initialised_fields {
  std::vector<std::string> words{"word"};
  std::map<int, int> table{{1, 2}};
  std::optional<int> limit = 3;
  std::array<char, 2> code{'a', 'b'};
  bool operator==(const initialised_fields&) const = default;
};

TEST_F(RpcCodec, EmptyValuesOverrideInitialisers) {
  const initialised_fields empty_fields{{}, {}, {}, {}};
  const auto expect_round_trip = []<class T>(const T& value) {
    EXPECT_TRUE(decode_value<T>(encode_value(value)) == std::optional<T>(std::in_place, value));
  };
  expect_round_trip(empty_fields);
  expect_round_trip(std::vector{empty_fields, initialised_fields{}});
  expect_round_trip(std::array{empty_fields, initialised_fields{}});
  expect_round_trip(std::map<int, initialised_fields>{{0, empty_fields}});
  EXPECT_TRUE(decode_value<initialised_fields>("") == empty_fields);
}

TEST_F(RpcCodec, ZeroFromGeneratedClassOverridesInitialiser) {
  struct timestamp_fields {
    std::int64_t seconds = 1;
    std::int32_t nanos = 2;
  };
  pb::Timestamp timestamp;
  timestamp.set_nanos(5);
  const timestamp_fields decoded = decode_value<timestamp_fields>(encode_value(timestamp)).value();
  EXPECT_EQ(decoded.seconds, 0);
  EXPECT_EQ(decoded.nanos, 5);
}

TEST_F(RpcCodec, GeneratedClassWithoutRequiredFieldIsNotEncoded) {
  detail::calls::encoded_bytes bytes;
  EXPECT_EQ(detail::calls::encoder(bytes).encode(pb::UninterpretedOption::NamePart()), detail::status::bad_message);
}

struct string_array_message {
  std::array<std::string, 2> labels;
  std::vector<std::string> tags{"none"};
};

TEST_F(RpcCodec, SupportsStringArraysAndVectorsWithDefaults) {
  string_array_message original;
  original.labels[1] = "b";
  original.tags[0] = "c";
  const string_array_message decoded = decode_value<string_array_message>(encode_value(original)).value();
  EXPECT_THAT(decoded.labels, testing::ElementsAre("", "b"));
  EXPECT_THAT(decoded.tags, testing::ElementsAre("c"));
}

TEST_F(RpcCodec, RejectsValueOutOfRangeOfItsType) {
  EXPECT_FALSE(decode_value<std::uint8_t>(encode_value(256)));
  EXPECT_FALSE(decode_value<std::uint16_t>(encode_value(-1)));
  EXPECT_FALSE((decode_value<std::array<int, 2>>(encode_value(std::vector{1, 2, 3}))));
  EXPECT_FALSE((decode_value<std::array<char, 2>>(encode_value(std::string("abc")))));
  EXPECT_FALSE(decode_value<ticket>(encode_value(std::string("weft1.forged"))));
  EXPECT_FALSE(decode_value<rpc::writable>(encode_value(1)));
}

struct tree {
  std::vector<tree> children;
};
struct large_element {
  std::array<char, 4096> bytes;
};
struct empty_element {};

TEST_F(RpcCodec, NestingAndMemoryHaveLimits) {
  tree deep;
  for (int depth = 0; depth < 64; ++depth) deep = tree{{deep}};
  const std::string max_depth_bytes = encode_value(deep);
  EXPECT_TRUE(decode_value<tree>(max_depth_bytes));
  EXPECT_FALSE(decode_value<tree>(encode_value(max_depth_bytes)));  // A string field decodes as one more nesting level.
  detail::calls::encoded_bytes bytes;
  EXPECT_EQ(detail::calls::encoder(bytes).encode(tree{{deep}}), detail::status::bad_message);

  EXPECT_EQ(decode_value<std::vector<large_element>>(encode_value(std::vector<empty_element>(100))).value().size(),
            100U);
  EXPECT_FALSE(decode_value<std::vector<large_element>>(encode_value(std::vector<empty_element>(10'000))));
}

class celsius {
 public:
  std::string text;
};

struct reading {
  celsius temperature;
  pb::Timestamp timestamp;
  ticket memory_ticket;
  std::unordered_map<int, std::vector<float>> samples;
};

}  // namespace
}  // namespace weft::test

template <>
struct weft::rpc::codec<weft::test::celsius> {
  static std::string encode(const test::celsius& value) { return value.text + "C"; }
  static bool decode(std::string_view bytes, test::celsius& value) {
    value.text = bytes.substr(0, bytes.size() - 1);
    return bytes.ends_with('C');
  }
};

namespace weft::test {
namespace {

TEST_F(RpcCodec, SupportsCustomCodecsAndGeneratedMessages) {
  reading sent{{"21"}, {}, ticket::from_raw(1, 2, 3), {{1, {0.5F}}, {2, {}}}};
  sent.timestamp.set_seconds(99);
  const reading received = decode_value<reading>(encode_value(sent)).value();
  EXPECT_EQ(received.temperature.text, "21");
  EXPECT_EQ(received.timestamp.seconds(), 99);
  EXPECT_EQ(received.memory_ticket, sent.memory_ticket);
  EXPECT_EQ(received.samples, sent.samples);
  EXPECT_EQ(encode_value(sent.timestamp), sent.timestamp.SerializeAsString());
  EXPECT_FALSE(decode_value<celsius>("70F"));
}

}  // namespace
}  // namespace weft::test
