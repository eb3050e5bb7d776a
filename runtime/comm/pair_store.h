#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "runtime/comm/socket.h"

namespace cohort {

// A c10d store for the two ends of one connection: each sends the other the keys that it sets.
//
// c10d's TCPStore would do, but it costs a thread, looks each peer's name up in the DNS, which can
// take seconds, and tries a peer that is gone again and again until its deadline.
c10::intrusive_ptr<c10d::Store> MakePairStore(Socket connection);

}  // namespace cohort
