// Compares the decoder with libprotobuf's parser, on generated and mutated encodings.

#include <google/protobuf/struct.pb.h>
#include <google/protobuf/timestamp.pb.h>
#include <rapidcheck.h>

#include <map>
#include <random>

#include "features/rpc/protobuf.hpp"

namespace weft::test {
namespace {

using namespace std::string_literals;

enum class priority : std::int32_t { low, high };

// The initialisers are not zero or empty, so a decoder that keeps one differs from libprotobuf.
struct leaf_message {
  std::int32_t number = 5;
  std::string label = "label";
  std::vector<std::uint64_t> numbers{1};
};

struct branch_message {
  leaf_message leaf;
  std::array<std::int32_t, 6> slots{9, 9};
  std::optional<std::vector<float>> wrapped_floats{{1.0F}};
  std::vector<branch_message> children;
};

struct root_message {
  std::int32_t signed32 = 1;
  std::uint32_t unsigned32 = 2;
  std::int64_t signed64 = 3;
  std::uint64_t unsigned64 = 4;
  float ratio = 5;
  double exact = 6;
  bool flag = true;
  priority level = priority::high;
  std::string name = "name";
  std::vector<std::int32_t> numbers{1};
  std::vector<double> weights{1};
  std::vector<bool> bits{true};
  std::vector<priority> levels{priority::high};
  std::vector<std::string> words{"word"};
  std::optional<std::uint32_t> optional_number = 7;
  branch_message branch;
  std::optional<leaf_message> optional_leaf = leaf_message{};
  std::map<std::int32_t, leaf_message> leaves{{1, {}}};
  std::map<std::string, std::vector<float>> rows{{"row", {1}}};
  pb::Timestamp timestamp;
};

constexpr std::string_view root_schema = R"(
  syntax = "proto3";
  enum Priority { LOW = 0; HIGH = 1; }
  message Leaf { int32 number = 1; bytes label = 2; repeated uint64 numbers = 3; }
  message Floats { repeated float values = 1; }
  message Branch { Leaf leaf = 1; repeated int32 slots = 2; Floats wrapped_floats = 3; repeated Branch children = 4; }
  message Row { bytes key = 1; Floats value = 2; }
  message Timestamp { int64 seconds = 1; int32 nanos = 2; }
  message Root {
    int32 signed32 = 1; uint32 unsigned32 = 2; int64 signed64 = 3; uint64 unsigned64 = 4; float ratio = 5;
    double exact = 6; bool flag = 7; Priority level = 8; bytes name = 9; repeated int32 numbers = 10;
    repeated double weights = 11; repeated bool bits = 12; repeated Priority levels = 13; repeated bytes words = 14;
    optional uint32 optional_number = 15; Branch branch = 16; Leaf optional_leaf = 17; map<int32, Leaf> leaves = 18;
    repeated Row rows = 19; Timestamp timestamp = 20;
  })";

/// Copies a message that libprotobuf has parsed into a struct, by reflection.
class message_converter {
 public:
  template <class T>
  void convert_message(const pb::Message& message, T& value) {
    if constexpr (std::same_as<T, pb::Timestamp>) {
      value.set_seconds(get_value<std::int64_t>(message, 0));
      value.set_nanos(get_value<std::int32_t>(message, 1));
    } else if constexpr (detail::calls::is_vector<T>) {
      convert_field(message, 0, value);
    } else {
      int field_index = 0;
      boost::pfr::for_each_field(value, [&](auto& field) { convert_field(message, field_index++, field); });
    }
  }

  bool has_array_overflow = false;

 private:
  template <class T>
  void convert_field(const pb::Message& message, int field_index, T& value) {
    const pb::Reflection& reflection = *message.GetReflection();
    const pb::FieldDescriptor* field = message.GetDescriptor()->field(field_index);
    const int element_count = field->is_repeated() ? reflection.FieldSize(message, field) : 0;
    value = T();
    if constexpr (detail::calls::is_optional<T>) {
      if (reflection.HasField(message, field)) value = get_value<typename T::value_type>(message, field_index);
    } else if constexpr (detail::calls::kind_of<T> == detail::calls::kind::map) {
      for (const pb::Message& entry : reflection.GetRepeatedFieldRef<pb::Message>(message, field))
        value[get_value<typename T::key_type>(entry, 0)] = get_value<typename T::mapped_type>(entry, 1);
    } else if constexpr (detail::calls::is_vector<T>) {
      for (int index = 0; index < element_count; ++index)
        value.push_back(get_value<typename T::value_type>(message, field_index, index));
    } else if constexpr (detail::calls::is_array<T>) {
      has_array_overflow = has_array_overflow || std::cmp_greater(element_count, value.size());
      for (int index = 0; index < element_count && !has_array_overflow; ++index)
        value[static_cast<std::size_t>(index)] = get_value<typename T::value_type>(message, field_index, index);
    } else {
      value = get_value<T>(message, field_index);
    }
  }

  template <class T>
  T get_value(const pb::Message& message, int field_index, int element_index = 0) {
    using reflection = pb::Reflection;
    const pb::FieldDescriptor* field = message.GetDescriptor()->field(field_index);
    const auto invoke_getter = [&](auto get_singular, auto get_repeated) {
      return static_cast<T>(field->is_repeated()
                                ? (message.GetReflection()->*get_repeated)(message, field, element_index)
                                : (message.GetReflection()->*get_singular)(message, field));
    };
    if constexpr (std::same_as<T, std::int32_t>) {
      return invoke_getter(&reflection::GetInt32, &reflection::GetRepeatedInt32);
    } else if constexpr (std::same_as<T, std::uint32_t>) {
      return invoke_getter(&reflection::GetUInt32, &reflection::GetRepeatedUInt32);
    } else if constexpr (std::same_as<T, std::int64_t>) {
      return invoke_getter(&reflection::GetInt64, &reflection::GetRepeatedInt64);
    } else if constexpr (std::same_as<T, std::uint64_t>) {
      return invoke_getter(&reflection::GetUInt64, &reflection::GetRepeatedUInt64);
    } else if constexpr (std::same_as<T, float>) {
      return invoke_getter(&reflection::GetFloat, &reflection::GetRepeatedFloat);
    } else if constexpr (std::same_as<T, double>) {
      return invoke_getter(&reflection::GetDouble, &reflection::GetRepeatedDouble);
    } else if constexpr (std::same_as<T, bool>) {
      return invoke_getter(&reflection::GetBool, &reflection::GetRepeatedBool);
    } else if constexpr (std::is_enum_v<T>) {
      return invoke_getter(&reflection::GetEnumValue, &reflection::GetRepeatedEnumValue);
    } else if constexpr (std::same_as<T, std::string>) {
      return invoke_getter(&reflection::GetString, &reflection::GetRepeatedString);
    } else {
      T value;
      convert_message(field->is_repeated() ? message.GetReflection()->GetRepeatedMessage(message, field, element_index)
                                           : message.GetReflection()->GetMessage(message, field),
                      value);
      return value;
    }
  }
};

/// Generates encodings that no serialiser would: fields recur, and have any order, number, wire type and varint size.
class encoding_generator {
 public:
  explicit encoding_generator(std::uint64_t seed) : random_(seed) {}

  std::string generate_message(const pb::Descriptor& type, int depth = 0) {
    std::string bytes;
    for (std::uint64_t count = depth < 4 ? pick_below(depth == 0 ? 16 : 4) : 0; count > 0; --count) {
      const auto field_index = static_cast<int>(pick_below(static_cast<std::uint64_t>(type.field_count())));
      bytes +=
          pick_below(8) == 0 ? generate_arbitrary_field(type, depth) : generate_field(*type.field(field_index), depth);
    }
    return bytes;
  }

  /// Replaces, inserts or erases one byte.
  void mutate_bytes(std::string& bytes) {
    const std::size_t index = pick_below(bytes.size() + 1);
    const std::size_t erased_count = pick_below(2);
    const std::size_t inserted_count = erased_count == 0 ? 1 : pick_below(2);
    bytes.replace(index, erased_count, inserted_count, static_cast<char>(random_()));
  }

 private:
  using wire_type = detail::calls::wire_type;

  std::uint64_t pick_below(std::uint64_t limit) { return random_() % limit; }

  std::string generate_field(const pb::FieldDescriptor& field, int depth) {
    const auto number = static_cast<std::uint64_t>(field.number());
    if (field.message_type()) return encode_delimited(number, generate_message(*field.message_type(), depth + 1));
    if (field.type() == pb::FieldDescriptor::TYPE_BYTES) return encode_delimited(number, generate_bytes(pick_below(3)));
    const wire_type type = field.type() == pb::FieldDescriptor::TYPE_FLOAT    ? wire_type::fixed32
                           : field.type() == pb::FieldDescriptor::TYPE_DOUBLE ? wire_type::fixed64
                                                                              : wire_type::varint;
    if (!field.is_repeated() || pick_below(2) == 0) return generate_number_field(number, type);
    std::string packed;
    for (std::uint64_t count = pick_below(4); count > 0; --count) packed += generate_number(type);
    return encode_delimited(number, packed);
  }

  std::string generate_arbitrary_field(const pb::Descriptor& type, int depth) {
    const std::uint64_t number =
        std::array<std::uint64_t, 4>{1 + pick_below(3), 1 + pick_below(24), 19'000, (1U << 29U) - 1}[pick_below(4)];
    const auto field_type = std::array{wire_type::varint, wire_type::fixed32, wire_type::fixed64,
                                       wire_type::length_delimited, wire_type::start_group}[pick_below(5)];
    if (field_type == wire_type::length_delimited) return encode_delimited(number, generate_bytes(pick_below(5)));
    if (field_type != wire_type::start_group) return generate_number_field(number, field_type);
    std::string bytes = encode_tag(number, wire_type::start_group);
    bytes += generate_message(type, depth + 1);
    return bytes + encode_tag(number, wire_type::end_group);
  }

  std::string generate_number_field(std::uint64_t number, wire_type type) {
    const std::string tag = encode_tag(number, type);
    return tag + generate_number(type);
  }

  std::string generate_number(wire_type type) {
    if (type != wire_type::varint) return generate_bytes(type == wire_type::fixed32 ? 4 : 8);
    const std::uint64_t value =
        std::array<std::uint64_t, 4>{pick_below(3), ~pick_below(3), pick_below(3) << 32U, random_()}[pick_below(4)];
    return encode_varint(value, 10);
  }

  std::string generate_bytes(std::size_t size) {
    std::string bytes(size, '\0');
    for (char& byte : bytes) byte = static_cast<char>(random_());
    return bytes;
  }

  std::string encode_tag(std::uint64_t number, wire_type type) {
    return encode_varint(number << 3U | std::to_underlying(type), 5);
  }

  std::string encode_delimited(std::uint64_t number, const std::string& payload) {
    const std::string tag = encode_tag(number, wire_type::length_delimited);
    return tag + encode_varint(payload.size(), 5) + payload;
  }

  /// Sometimes pads the varint up to `max_size` bytes, and rarely one byte further.
  std::string encode_varint(std::uint64_t value, std::size_t max_size) {
    const std::size_t min_size = pick_below(8) != 0 ? 1 : pick_below(64) != 0 ? 1 + pick_below(max_size) : max_size + 1;
    std::string bytes;
    for (; value >= 0x80 || bytes.size() + 1 < min_size; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
    return bytes + static_cast<char>(value);
  }

  std::mt19937_64 random_;
};

TEST(RpcCodecDecoder, EqualsLibprotobufOnGeneratedAndMutatedEncodings) {
  const dynamic_schema message_types(root_schema);
  const std::unique_ptr<pb::Message> message = message_types.make_message("Root");
  int accepted_count = 0;
  int rejected_count = 0;
  const auto compare_decoders = [&](const std::string& bytes) {
    root_message expected;
    message_converter converter;
    const bool is_parsed = message->ParseFromString(bytes);
    if (is_parsed) converter.convert_message(*message, expected);
    std::optional<root_message> actual = decode_value<root_message>(bytes);
    ++(actual ? accepted_count : rejected_count);
    if (actual) actual->timestamp.DiscardUnknownFields();
    // Encodings are compared, because a NaN does not equal itself.
    if (is_parsed && !converter.has_array_overflow ? actual && encode_value(*actual) == encode_value(expected)
                                                   : !actual)
      return;
    RC_FAIL("the decoders differ on " + printable(bytes));
  };
  EXPECT_TRUE(rc::check([&] {
    encoding_generator generator(
        *rc::gen::noShrink(rc::gen::resize(rc::kNominalSize, rc::gen::arbitrary<std::uint64_t>())));
    for (int round = 0; round < 20; ++round) {
      std::string bytes = generator.generate_message(*message->GetDescriptor());
      for (int mutation_count = 0; mutation_count < 3; ++mutation_count) {
        compare_decoders(bytes);
        generator.mutate_bytes(bytes);
      }
    }
  }));
  EXPECT_GT(accepted_count, 1000);
  EXPECT_GT(rejected_count, 1000);
}

// Reflection lists duplicate map entries, so this needs a generated class.
TEST(RpcCodecDecoder, DuplicateMapKeyReplacesValueAsInLibprotobuf) {
  struct number_value {
    int null_value;
    double number;
  };
  pb::Struct first;
  (*first.mutable_fields())["key"].set_number_value(1.5);
  pb::Struct second;
  (*second.mutable_fields())["key"].clear_kind();
  const std::string bytes = first.SerializeAsString() + second.SerializeAsString();
  EXPECT_EQ(decode_value<pb::Struct>(bytes).value().fields().at("key").number_value(), 0);
  EXPECT_EQ((decode_value<std::map<std::string, number_value>>(bytes).value().at("key").number), 0);
}

TEST(RpcCodecDecoder, AcceptsCharOfEitherSignedness) {
  for (const int number : {233, -23}) EXPECT_EQ(decode_value<char>(encode_value(number)), '\xe9');
  for (const int number : {256, -129}) EXPECT_FALSE(decode_value<char>(encode_value(number)));
}

TEST(RpcCodecDecoder, RecurringByteArrayIsReplaced) {
  const std::string bytes = encode_value("abc"s) + encode_value("d"s);
  EXPECT_THAT((decode_value<std::array<char, 3>>(bytes).value()), testing::ElementsAre('d', 0, 0));
}

TEST(RpcCodecDecoder, GroupsCountTowardsNestingLimit) {
  const auto make_groups = [](std::size_t depth) { return std::string(depth, '\x13') + std::string(depth, '\x14'); };
  EXPECT_EQ(decode_value<int>(make_groups(64) + encode_value(7)), 7);
  EXPECT_FALSE(decode_value<int>(make_groups(65)));
}

}  // namespace
}  // namespace weft::test
