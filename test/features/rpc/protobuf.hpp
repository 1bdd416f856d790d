// Encodes and decodes values with weft, and makes libprotobuf messages without protoc.

#pragma once

#include <gmock/gmock.h>
#include <google/protobuf/compiler/parser.h>
#include <google/protobuf/dynamic_message.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <weft/detail/rpc/decoder.hpp>
#include <weft/detail/rpc/encoder.hpp>
#include <weft/printable.hpp>

namespace weft::test {

namespace pb = google::protobuf;

template <class T>
std::string encode_value(const T& value) {
  detail::calls::encoded_bytes bytes;
  EXPECT_EQ(detail::calls::encoder(bytes).encode(value), detail::status::ok);
  return std::string(bytes.get_view());
}

template <class T>
std::optional<T> decode_value(std::string_view bytes) {
  T value{};
  return detail::calls::decoder().decode(bytes, value) ? std::optional(std::move(value)) : std::nullopt;
}

/// The message types of a `.proto` text. It must outlive its messages.
class dynamic_schema {
 public:
  explicit dynamic_schema(std::string_view proto_text) {
    pb::io::ArrayInputStream input(proto_text.data(), static_cast<int>(proto_text.size()));
    pb::io::Tokenizer tokens(&input, nullptr);
    pb::FileDescriptorProto file;
    EXPECT_TRUE(pb::compiler::Parser().Parse(&tokens, &file));
    file.set_name("test.proto");
    EXPECT_TRUE(pool_.BuildFile(file));
  }

  [[nodiscard]] std::unique_ptr<pb::Message> make_message(const std::string& type_name) const {
    return std::unique_ptr<pb::Message>(factory_.GetPrototype(pool_.FindMessageTypeByName(type_name))->New());
  }

 private:
  pb::DescriptorPool pool_;
  mutable pb::DynamicMessageFactory factory_;
};

}  // namespace weft::test
