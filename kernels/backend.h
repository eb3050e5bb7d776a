#pragma once

namespace cohort::kernels {

enum class Backend {
  kFused,      // The project's kernels.
  kReference,  // Their plain ATen twins. They may synchronise, so a CUDA graph cannot hold them.
};

// Chooses for the whole process.
void SetBackend(Backend backend);
Backend GetBackend();

}  // namespace cohort::kernels
