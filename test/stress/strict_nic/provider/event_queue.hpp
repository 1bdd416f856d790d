#pragma once

#include <rdma/fi_eq.h>

namespace weft::test::strict_nic {

/// Makes the connection requests in `queue` report the NIC's attributes, and its rejections the status codes of verbs.
void intercept_events(fid_eq& queue);

}  // namespace weft::test::strict_nic
