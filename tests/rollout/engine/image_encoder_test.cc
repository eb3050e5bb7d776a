#include <c10/cuda/CUDAGuard.h>

#include "tests/rollout/tiny_model.h"

namespace cohort {
namespace {

// As when a learner has begun to encode an image that the sampler beside it wants too.
TEST(ImageEncoder, FeaturesThatOneStreamComputesAreReadyOnAnotherGpuStream) {
  if (c10::cuda::device_count() == 0) GTEST_SKIP() << "There is no GPU";
  const Scratch scratch;
  ASSERT_OK(WriteWorkload("forms", /*steps=*/0, scratch.path()));
  const fs::path folder = scratch.path() / "model";
  Json json = ReadJsonFile(folder / "config.json").value();
  json["vision_config"].update({{"depth", 2},
                                {"hidden_size", 32},
                                {"intermediate_size", 32},
                                {"num_heads", 2},
                                {"deepstack_visual_indexes", {0}}});
  scratch.Write("model/config.json", DumpJson(json));
  WeightSource weights =
      WeightSource::Random(at::device(at::Device(at::kCUDA, 0)).dtype(at::kFloat));
  ImageEncoder encoder(VisionTower::Load(LoadModelConfig(folder).value(), folder, weights).value());
  encoder.Reset(1 << 20);
  const std::vector<uint8_t> dark(3 * 64 * 64, 10), bright(dark.size(), 200);
  const ImageView image = {dark.data(), 64, 64};
  const at::Tensor expected = encoder.tower().Encode(image)[0].cpu();

  const c10::cuda::CUDAStreamGuard first(c10::cuda::getStreamFromPool());
  encoder.Encode(/*key=*/1, image, nullptr);
  const c10::cuda::CUDAStreamGuard second(c10::cuda::getStreamFromPool());
  EXPECT_TRUE(encoder.Encode(/*key=*/1, {bright.data(), 64, 64}, nullptr)[0].cpu().equal(expected));
}

}  // namespace
}  // namespace cohort
