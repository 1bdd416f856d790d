#include "support/pending.hpp"

#include <gtest/gtest.h>

namespace weft::test {

pending_base::pending_base(std::shared_ptr<state_base> state) : state_(std::move(state)) {}

bool pending_base::is_done() const { return state_->is_done; }

bool pending_base::is_abandoned() const { return !is_done() && state_.use_count() == 1; }

void pending_base::cancel(boost::asio::cancellation_type type) const { state_->signal.emit(type); }

void pending_base::state_base::record_completion() {
  EXPECT_FALSE(is_initiating) << "the operation completed inside its initiating function";
  EXPECT_FALSE(is_done) << "the operation completed twice";
  is_done = true;
}

template class pending<boost::system::error_code>;
template class pending<boost::system::error_code, std::size_t>;
template class pending<std::exception_ptr>;

}  // namespace weft::test
