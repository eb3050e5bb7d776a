#pragma once

#include "runtime/comm/adapter_link.h"

namespace cohort {

// The bytes of an ncclUniqueId, which the sender makes.
absl::StatusOr<std::string> NewNcclId();

// Uses NCCL directly and without blocking, since c10d ends the process when a peer is lost.
absl::StatusOr<std::unique_ptr<AdapterLink>> MakeNcclLink(const std::string& id, bool sender);

}  // namespace cohort
