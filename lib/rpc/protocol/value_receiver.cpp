#include "rpc/protocol/value_receiver.hpp"

namespace weft::detail::calls {

void value_receiver::on_frame(frame_type type, frame_reader& in, message_bytes& frame) {
  if (is_finished_ || (type != frame_type::more && incoming_.is_incomplete())) {
    throw_protocol_violation("frame type {} follows the stream's end, or interrupts a value", std::to_underlying(type));
  }
  if (type == frame_type::finish) {
    is_finished_ = true;
    return complete_reads();
  }
  type == frame_type::value ? begin_value(in, frame) : incoming_.append_fragment(in.rest());
  if (incoming_.is_incomplete()) return;
  values_.add_value(incoming_.take());
  complete_reads();
}

void value_receiver::begin_value(frame_reader& in, message_bytes& frame) {
  const std::size_t size = in.read<std::uint32_t>();
  if (size > budget_.get_limit() || !budget_.can_reserve(size) || in.rest().size() > size) {
    throw_protocol_violation("value size {} exceeds the free part of limit {} or is below fragment size {}", size,
                             budget_.get_limit(), in.rest().size());
  }
  values_.consume_credit(size);
  if (large_value_budget::is_large(size)) large_value_ = budget_.reserve(size);
  incoming_.begin(size, in.rest(), frame);
}

void value_receiver::read(client_op& op) {
  values_.add_read(op);
  complete_reads();
}

bool value_receiver::try_read(received_message& value) {
  if (!values_.has_values()) return false;
  value = values_.take_value();
  if (!values_.has_values()) complete_reads();  // Releases the reservation of a large value.
  return true;
}

void value_receiver::complete_reads() {
  values_.deliver_values(host_);
  if (values_.has_values() || incoming_.is_incomplete()) return;
  large_value_.reset();
  if (is_finished_) values_.fail_reads(host_, status::eof);
}

}  // namespace weft::detail::calls
