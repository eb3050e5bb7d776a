// Lets the Python tests call data/. Each line of input is a request, answered by a line of output.

#include <google/protobuf/util/json_util.h>

#include <fstream>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

#include "data/image/image.h"
#include "data/prompt_source.h"
#include "data/readers/dataset.h"
#include "model/config/qwen_vl.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

Json Describe(const absl::Status& status) {
  return {{"error", std::string(status.message())},
          {"code", absl::StatusCodeToString(status.code())}};
}

Json Save(const RgbImage& image, const std::string& path) {
  std::ofstream(path).write(reinterpret_cast<const char*>(image.rgb.data()), image.rgb.size());
  return {{"width", image.width}, {"height", image.height}, {"rgb", path}};
}

std::vector<int64_t> Rows(const Json& request, int64_t size) {
  if (request.contains("rows")) return request["rows"];
  std::vector<int64_t> rows(size);
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

PathPolicy Policy(const Json& request) {
  return request.contains("root") ? PathPolicy({request["root"].get<std::string>()}) : PathPolicy();
}

// A counter of this process, from a file of /proc.
int64_t Counter(const char* file, const char* name) {
  std::ifstream input(file);
  std::string word;
  while (input >> word && word != name) continue;
  int64_t value = 0;
  input >> value;
  return value;
}

// Beyond what the libraries take as they load.
const int64_t kStartBytes = 1024 * Counter("/proc/self/status", "VmHWM:");
int64_t PeakBytes() { return 1024 * Counter("/proc/self/status", "VmHWM:") - kStartBytes; }

absl::StatusOr<Json> Image(const Json& request) {
  ASSIGN_OR_RETURN(const std::string file, ReadFile(request["path"].get<std::string>()));
  absl::StatusOr<RgbImage> image = DecodeImage(file);
  if (image.ok() && request.contains("resize")) {
    image = Resize(*std::move(image), {request["resize"][0], request["resize"][1]});
  }
  Json answer = image.ok() ? Save(*image, request["out"]) : Describe(image.status());
  const absl::StatusOr<ImageSize> size = MeasureImage(file);
  answer["measured"] = size.ok() ? Json{size->width, size->height} : Describe(size.status());
  answer["sound"] = HasSoundChecksums(file);
  answer["verified"] = VerifyImage(file).ok();
  answer["peak_bytes"] = PeakBytes();
  return answer;
}

absl::StatusOr<Json> Fit(const Json& request) {
  const QwenVl family({.patch_size = 16, .merge_size = 2}, {});
  ASSIGN_OR_RETURN(const ImageSize size, family.Fit({request["width"], request["height"]},
                                                    {request["min"], request["max"]}));
  return Json{size.width, size.height};
}

absl::StatusOr<Json> ReadRows(const Json& request) {
  ASSIGN_OR_RETURN(
      const Dataset dataset,
      Dataset::Open({.paths = request["paths"],
                     .split = {request.value("split", ""), request.value("held_out", false)},
                     .key_columns = {"prompt"},
                     .policy = Policy(request)}));
  Json rows = Json::array();
  for (const int64_t row : Rows(request, dataset.size())) {
    const absl::StatusOr<Json> columns = dataset.Read(row);
    rows.push_back(!columns.ok()              ? Describe(columns.status())
                   : request.contains("only") ? (*columns)[request["only"].get<std::string>()]
                                              : *columns);
  }
  return Json{{"rows", std::move(rows)},
              {"peak_bytes", PeakBytes()},
              {"read_bytes", Counter("/proc/self/io", "rchar:")}};
}

Json Describe(const v1::Prompt& prompt, const std::string& out) {
  Json images = Json::array();
  for (const v1::PromptImage& image : prompt.images()) {
    const std::string path = absl::StrCat(out, "-", prompt.row(), "-", images.size());
    images.push_back(Save(LoadPromptImage(image).value(), path));
    images.back()["first_token"] = image.first_token();
  }
  Json sequences = Json::array();
  for (const v1::Sequence& sequence : prompt.sequences()) {
    sequences.push_back(
        {{"ids", std::vector(sequence.token_ids().begin(), sequence.token_ids().end())},
         {"targets", std::vector(sequence.targets().begin(), sequence.targets().end())}});
  }
  return {{"row", prompt.row()},
          {"sequences", std::move(sequences)},
          {"ids", std::vector(prompt.token_ids().begin(), prompt.token_ids().end())},
          {"text", prompt.text()},
          {"messages", ParseJson(prompt.messages_json()).value_or(Json())},
          {"columns", ParseJson(prompt.columns_json()).value()},
          {"images", std::move(images)}};
}

absl::StatusOr<Json> Prompts(const Json& request) {
  v1::JobSpec spec;
  COHORT_CHECK(google::protobuf::util::JsonStringToMessage(DumpJson(request["job"]), &spec).ok());
  const auto split =
      request.value("held_out", false) ? PromptSource::Split::kEval : PromptSource::Split::kTrain;
  ASSIGN_OR_RETURN(const auto source,
                   PromptSource::Open(spec, split, spec.model(), Policy(request)));
  Json answer = {{"prompts", Json::array()}, {"order", Json::array()}};
  for (const int64_t row : Rows(request, source->size())) {
    const absl::StatusOr<v1::Prompt> prompt = source->Get(row);
    answer["prompts"].push_back(prompt.ok() ? Describe(*prompt, request["out"])
                                            : Describe(prompt.status()));
  }
  for (int64_t position = 0; position < request.value("positions", 0); ++position) {
    answer["order"].push_back(source->RowAt(position));
  }
  return answer;
}

absl::StatusOr<Json> Answer(const Json& request) {
  if (request["do"] == "image") return Image(request);
  if (request["do"] == "fit") return Fit(request);
  return request["do"] == "rows" ? ReadRows(request) : Prompts(request);
}

}  // namespace
}  // namespace cohort

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<cohort::Json> answer = cohort::Answer(cohort::ParseJson(line).value());
    std::cout << cohort::DumpJson(answer.ok() ? *answer : cohort::Describe(answer.status()))
              << std::endl;
  }
}
