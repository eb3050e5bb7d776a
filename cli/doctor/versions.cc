#include <caffe2/core/common.h>
#include <nccl.h>
#include <openssl/crypto.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "cli/doctor/probes.h"
#include "data/readers/columnar.h"
#include "runtime/base/version.h"
#include "runtime/machine/readings.h"
#include "services/checks/rules.h"

namespace cohort {

void ReadLibraries(v1::SoftwareReading& software) {
  std::map<std::string, std::string> built = caffe2::GetBuildOptions();
  software.set_torch_version(built["TORCH_VERSION"]);
  const std::pair<std::string, std::string> cuda = absl::StrSplit(built["CUDA_VERSION"], '.');
  if (int major, minor;
      absl::SimpleAtoi(cuda.first, &major) && absl::SimpleAtoi(cuda.second, &minor)) {
    software.set_torch_cuda(1000 * major + 10 * minor);
  }
  software.set_nccl_built(NCCL_VERSION_CODE);
  if (int version; ncclGetVersion(&version) == ncclSuccess) software.set_nccl_loaded(version);
}

std::string LibraryVersions() {
  v1::SoftwareReading software;
  ReadBuild(software);
  ReadLibraries(software);
  const std::pair<const char*, std::string> versions[] = {
      {"LibTorch", software.torch_version()},
      {"CUDA", absl::StrCat(CudaName(software.runtime_cuda()), " with code for sm_",
                            absl::StrJoin(software.binary_architectures(), ", sm_"))},
      {"NCCL", NcclName(software.nccl_loaded())},
      {"Arrow", ArrowVersion().value_or("not found")},
      {"gRPC", COHORT_GRPC_VERSION},
      {"Protobuf", COHORT_PROTOBUF_VERSION},
      {"OpenSSL", OpenSSL_version(OPENSSL_VERSION_STRING)},
  };
  return absl::StrJoin(versions, "\n", absl::PairFormatter(" "));
}

}  // namespace cohort
