#include "model/config/quantization.h"

#include <re2/re2.h>

#include <algorithm>
#include <numeric>

#include "absl/strings/match.h"
#include "model/config/fields.h"

namespace cohort {
namespace {

using Names = std::vector<std::string>;

ConfigError Unsupported(const std::string& format) {
  return ConfigError("the checkpoint is quantised (", format,
                     "). Cohort reads bitsandbytes NF4, FP8 in blocks of 128, and symmetric int4 "
                     "of compressed-tensors. Or use the original, with load_in_4bit: true");
}

Quantization Bitsandbytes(const Fields& config) {
  if (!config.Get("load_in_4bit", false)) throw Unsupported("bitsandbytes int8");
  const auto type = config.Get<std::string>("bnb_4bit_quant_type", "fp4");
  if (type != "nf4") throw Unsupported("bitsandbytes " + type);
  return {false, 4, kNf4Block, config.Get("llm_int8_skip_modules", Names())};
}

Quantization Fp8(const Fields& config) {
  if (config.Get("weight_block_size", std::vector<int>()) != std::vector{kFp8Block, kFp8Block})
    throw Unsupported("fp8 with other blocks");
  config.Require("activation_scheme", "dynamic");
  return {false, 8, kFp8Block, config.Get("modules_to_not_convert", Names())};
}

Quantization CompressedTensors(const Fields& config) {
  const auto format = config.Get<std::string>("format", "without a format");
  const Fields groups(config.Get<Json>("config_groups"));
  if (format != "pack-quantized" || groups.json().size() != 1)
    throw Unsupported("compressed-tensors " + format);
  const Fields scheme(groups.json().front());
  const Fields weights(scheme.Get<Json>("weights"));
  const auto order = weights.Get<Json>("actorder", {});
  if (weights.Get("num_bits", 8) != 4 || weights.Get<std::string>("type", "int") != "int" ||
      !weights.Get("symmetric", true) || order == "group" || order == "dynamic" || order == true)
    throw Unsupported("compressed-tensors other than symmetric int4 in the columns' order");
  if (!Fields(config.Get("transform_config", Json::object())).json().empty())
    throw Unsupported("compressed-tensors with transforms");
  return {false, 4, std::max(weights.Get("group_size", 0), 0), config.Get("ignore", Names())};
}

// The checkpoint's prefix before "layers" has several spellings, so it is not compared.
bool Covers(const std::string& entry, const std::string& module) {
  if (entry.starts_with("re:")) {
    const RE2 pattern(entry.substr(3), RE2::Quiet);
    return RE2::PartialMatch("model." + module, pattern) ||
           RE2::PartialMatch("model.language_model." + module, pattern);
  }
  const size_t layers = absl::StrContains(entry, "vis") ? std::string::npos : entry.find("layers.");
  const std::string part = layers == std::string::npos ? entry : entry.substr(layers);
  return absl::StrContains("." + module + ".", "." + part + ".");
}

}  // namespace

Quantization Quantization::Parse(const Json& config) {
  const Fields fields(Fields(config).Get<Json>("quantization_config"));
  const auto method = fields.Get<std::string>("quant_method", "unknown method");
  if (method == "bitsandbytes") {
    Quantization result = Bitsandbytes(fields);
    // Since then a layer's experts are one tensor, and bitsandbytes leaves that as it is.
    if (Fields(config).Get<std::string>("transformers_version", "").starts_with("5."))
      result.skipped.emplace_back("experts");
    return result;
  }
  if (method == "fp8") return Fp8(fields);
  if (method == "compressed-tensors") return CompressedTensors(fields);
  throw Unsupported(method);
}

double Quantization::BytesPerWeight(const std::string& module, int inputs) const {
  if (std::ranges::any_of(skipped, [&](const auto& entry) { return Covers(entry, module); }))
    return 0;
  return bits / 8.0 + 4.0 / std::gcd(group, inputs);
}

}  // namespace cohort
