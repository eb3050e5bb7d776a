#include "cli/commands/show_row.h"

#include <algorithm>

#include "cli/command.h"
#include "data/image/image.h"
#include "runtime/base/files.h"
#include "runtime/base/json.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "text/tokenizer.h"

namespace cohort {
namespace {

absl::Status SaveImage(const v1::PromptImage& image, const fs::path& path) {
  ASSIGN_OR_RETURN(const RgbImage pixels, LoadPromptImage(image));
  ASSIGN_OR_RETURN(const std::string png, EncodePng(pixels));
  RETURN_IF_ERROR(CreateFolders(path.parent_path()));
  return WriteNewFile(path, png);
}

absl::StatusOr<Json> DescribeImages(const PromptSource& source, const v1::Prompt& prompt,
                                    const fs::path& folder) {
  Json images = Json::array();
  for (const v1::PromptImage& image : prompt.images()) {
    const int64_t tokens = source.ImageTokens(image);
    images.push_back({{"width", image.width()}, {"height", image.height()}, {"tokens", tokens}});
    LogInfo("image ", images.size(), " is resized to ", image.width(), "x", image.height(),
            ", and its placeholder stands for ", Counted(tokens, "token"));
    if (folder.empty()) continue;
    const fs::path path =
        folder / absl::StrCat("row-", prompt.row(), "-image-", images.size(), ".png");
    RETURN_IF_ERROR(SaveImage(image, path));
    images.back()["path"] = path.string();
    LogInfo("saved ", path.string());
  }
  return images;
}

// With one placeholder for each image. Decoding shows what the tokenizer added or normalised, which
// the rendered text would not.
std::string TextOf(const v1::Sequence& sequence, const Tokenizer& tokenizer) {
  std::string text;
  std::vector<int32_t> run;
  bool in_target = false;
  const auto end_run = [&] {
    const std::string part =
        tokenizer.Decode(std::exchange(run, {}), /*skip_special_tokens=*/false);
    text += in_target ? absl::StrCat("⟦", part, "⟧") : part;
  };
  for (int index = 0; index < sequence.token_ids_size(); ++index) {
    const int32_t id = sequence.token_ids(index);
    if (std::ranges::binary_search(sequence.targets(), index) != in_target) {
      end_run();
      in_target = !in_target;
    }
    const bool is_placeholder =
        !sequence.image_starts().empty() && id == sequence.token_ids(sequence.image_starts(0));
    if (!is_placeholder || std::ranges::binary_search(sequence.image_starts(), index))
      run.push_back(id);
  }
  end_run();
  return text;
}

template <typename Ids>
Json ToList(const Ids& ids) {
  return std::vector<int32_t>(ids.begin(), ids.end());
}

}  // namespace

absl::Status ShowRow(const PromptSource& source, const v1::Prompt& prompt,
                     const ShowOptions& options) {
  v1::Sequence alone;
  *alone.mutable_token_ids() = prompt.token_ids();
  for (const v1::PromptImage& image : prompt.images()) alone.add_image_starts(image.first_token());
  const v1::Sequence& whole = prompt.sequences().empty() ? alone : prompt.sequences(0);
  LogInfo(source.Locate(prompt.row()), " has ", Counted(whole.token_ids_size(), "token"));
  ASSIGN_OR_RETURN(const Json images, DescribeImages(source, prompt, options.image_folder));
  ASSIGN_OR_RETURN(const auto tokenizer, Tokenizer::Load(options.model_folder));
  ASSIGN_OR_RETURN(const Json columns, ParseJson(prompt.columns_json()));
  Json shown = {{"row", prompt.row()},
                {"text", TextOf(alone, *tokenizer)},
                {"token_ids", ToList(prompt.token_ids())},
                {"images", images},
                {"columns", columns}};
  for (const v1::Sequence& sequence : prompt.sequences()) {
    const std::string text = TextOf(sequence, *tokenizer);
    shown["sequences"].push_back({{"text", text},
                                  {"token_ids", ToList(sequence.token_ids())},
                                  {"targets", ToList(sequence.targets())}});
    if (!options.json) PrintLine(text);
  }
  if (options.json) PrintLine(DumpJson(shown));
  if (!options.json && prompt.sequences().empty()) PrintLine(shown["text"].get<std::string>());
  return absl::OkStatus();
}

}  // namespace cohort
