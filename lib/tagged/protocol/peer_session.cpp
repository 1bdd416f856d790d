#include "tagged/protocol/peer_session.hpp"

namespace weft::detail::tagged {

void peer_session::start(transfer& op) {
  (op.kind == transfer::opcode::send || op.kind == transfer::opcode::fence ? sends_ : accesses_).append(op);
  resume();
}

void peer_session::resume() {
  while (link_ && link_->is_usable() && !accesses_.empty()) {
    auto& op = static_cast<remote_transfer&>(*accesses_.pop_front());
    const bool is_valid = op.target.issuer == incarnation_ || op.target.issuer == incarnation::unknown;
    is_valid ? link_->start_access(op) : context_.owner.complete(op, status::access_denied);
  }
  link_ && link_->is_usable() ? link_->send_queued() : on_waiting();
}

void peer_session::cancel(transfer& op) {
  if (!op.is_in_progress) {
    context_.owner.complete(op, status::aborted);
  } else if (link_) {
    link_->cancel(op);
  }
  resume();
}

void peer_session::fail_waiting(status error) {
  sends_.splice_back(accesses_);
  for (operation& op : sends_) context_.owner.complete(static_cast<transfer&>(op), error);
}

void peer_session::cancel_all() {
  if (link_) accesses_.splice_back(link_->flushes_);
  fail_waiting(status::aborted);
  if (link_) link_->cancel_all();
  resume();
}

void peer_session::leave() {
  if (fallback_link_) fallback_link_->close(status::aborted);
  if (link_) link_->close(status::aborted);
  is_present_ = false;
  cancel_all();
}

void peer_session::on_connected(link_session& link, const std::string& local_address) {
  if (link_) return link.close(status::aborted);
  link_ = &link;
  link.peer_ = this;
  link.introduce(local_address);
}

void peer_session::on_introduction(link_session& link) {
  if (link_ == &link) return open_link();
  // If both sides have introduced themselves, the greater incarnation refuses the other's link. The other waits for
  // that, since it cannot know whether its own link has already been accepted.
  if (link_ && link_->is_introducing() && !fallback_link_ && context_.local_incarnation < link.remote_incarnation_) {
    fallback_link_ = &link;
    link.peer_ = this;
  } else if (link_) {
    // An open link must first deliver its messages and end. A frame reveals whether its peer is gone.
    link_->is_report_due_ = true;
    link_->send_queued();
    link.close(status::aborted);
  } else {
    on_connected(link, {});
    open_link();
  }
}

void peer_session::open_link() {
  if (fallback_link_) fallback_link_->close(status::aborted);
  const incarnation remote = link_->remote_incarnation_;
  link_->state_ = link_session::state::open;
  const bool has_restarted = incarnation_ != incarnation::unknown && incarnation_ != remote;
  incarnation_ = remote;
  on_opened();
  if (!std::exchange(is_present_, true) || has_restarted)
    on_change(has_restarted ? peer_change::restarted : peer_change::joined);
  resume();
}

void peer_session::on_lost(status cause, bool was_open) {
  if (!was_open) return !link_ && fallback_link_ ? on_introduction(*std::exchange(fallback_link_, nullptr)) : resume();
  // The peer has closed, or its host has already been unresponsive for the timeout.
  if (cause == status::eof || cause == status::timed_out) return on_absent();
  on_disconnected();
  resume();
}

void peer_session::on_absent() {
  if (std::exchange(is_present_, false)) on_change(peer_change::left);
  resume();
}

}  // namespace weft::detail::tagged
