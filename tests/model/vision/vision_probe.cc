// Usage: vision_probe FOLDER DEVICE DTYPE WEIGHTS IMAGES OUTPUT. WEIGHTS is "saved" or "random".
// IMAGES holds tensors of [height, width, 3], and OUTPUT gets their features.

#include <ATen/ops/cat.h>

#include <cstdio>

#include "model/vision/vision_tower.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

absl::Status Run(const std::vector<std::string>& arguments) {
  const fs::path folder = arguments[1];
  const auto options = at::device(at::Device(arguments[2]))
                           .dtype(arguments[3] == "bfloat16" ? at::kBFloat16 : at::kFloat);
  ASSIGN_OR_RETURN(const ModelConfig config, LoadModelConfig(folder));
  ASSIGN_OR_RETURN(WeightSource weights, arguments[4] == "random"
                                             ? WeightSource::Random(options)
                                             : WeightSource::Open(folder, options));
  ASSIGN_OR_RETURN(const auto tower, VisionTower::Load(config, folder, weights));

  ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(arguments[5]));
  std::vector<at::Tensor> pixels;
  std::vector<ImageView> images;
  for (const auto& [name, entry] : file.header()) {
    ASSIGN_OR_RETURN(const at::Tensor stored, file.Read(name));
    images.push_back({pixels.emplace_back(stored.to(at::kByte)).data_ptr<uint8_t>(),
                      static_cast<int>(entry.shape[1]), static_cast<int>(entry.shape[0])});
  }
  std::map<std::string, at::Tensor> named;
  for (const ImageView& image : images) {
    const std::vector<at::Tensor> features = tower->Encode(image);
    for (size_t i = 0; i < features.size(); ++i) {
      at::Tensor& all = named[i == 0 ? "embeddings" : absl::StrCat("deepstack.", i - 1)];
      all = all.defined() ? at::cat({all, features[i]}) : features[i];
    }
  }
  return WriteSafetensors(arguments[6], named);
}

}  // namespace
}  // namespace cohort

int main(int argc, char** argv) {
  const absl::Status status = cohort::Catching([&] { return cohort::Run({argv, argv + argc}); });
  std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return cohort::ExitCode(status);
}
