#pragma once

namespace weft::detail {

class engine;

/// Shuts down sending on a provider's `socket`, and discards its input until the peer has closed too, for at most 10 s.
/// The event loop keeps running meanwhile. The provider must close its descriptor without shutting the socket down.
///
/// Without this, the kernel answers unread input with a reset, which destroys the data that the peer has yet to read.
/// Returns false, and changes nothing, if no descriptor or memory is available.
bool start_lingering_close(engine& owner, int socket) noexcept;

}  // namespace weft::detail
