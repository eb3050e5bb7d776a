#include "tests/fuzz/parsers.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "absl/strings/str_format.h"
#include "model/weights/safetensors.h"
#include "runtime/base/json.h"
#include "runtime/base/strings.h"
#include "tests/support/property.h"
#include "tests/support/testing.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace cohort {
namespace {

std::vector<std::string> Seeds(const std::string& parser) {
  std::vector<std::string> seeds;
  for (const fs::path& path : fs::directory_iterator("tests/fuzz/seeds/" + parser)) {
    seeds.push_back(ReadFile(path).value());
  }
  std::ranges::sort(seeds);
  return seeds;
}

// Overwrites a few places with a byte, an extreme number, nothing, or a piece of a valid input.
std::string Damaged(const std::vector<std::string>& seeds) {
  std::string text = OneOf(seeds);
  for (int edits = 1 + Pick(2); edits > 0; --edits) {
    const std::string donor = OneOf(seeds);
    const std::string patch = OneOf<std::string>(
        {std::string(1, static_cast<char>(Pick(256))), "",
         OneOf<std::string>({"-1", "0", "4294967296", "9223372036854775807", "1e999", "null"}),
         donor.substr(Pick(donor.size()), Pick(24))});
    text.replace(Pick(text.size()), Pick(4), patch);
  }
  return text;
}

std::string AnyText() {
  std::string text;
  for (int count = Pick(12); count > 0; --count) {
    text += OneOf<std::string>({" ",
                                "  ",
                                "\n",
                                "\r",
                                "a",
                                "b",
                                "ab",
                                "'s",
                                "12",
                                "é",
                                "😀",
                                "\"",
                                "\\",
                                "{{ 1 }}",
                                "{%",
                                "<s>",
                                "<s",
                                "\u3000",
                                {'\0'}});
  }
  return text;
}

class ParserTest : public testing::TestWithParam<std::string> {};

TEST_P(ParserTest, DamagedInputGivesASoundResultOrAnInputError) {
  const Feed feed = Parsers().at(GetParam());
  const std::vector<std::string> seeds = Seeds(GetParam());
  for (const std::string& seed : seeds) EXPECT_TRUE(feed(seed)) << seed;
  std::map<bool, int> outcomes;
  EXPECT_TRUE(Holds([&] { ++outcomes[feed(Damaged(seeds))]; }));
  EXPECT_GT(outcomes[true], 20);
  EXPECT_GT(outcomes[false], 20);
}

INSTANTIATE_TEST_SUITE_P(, ParserTest,
                         testing::Values("job_file", "safetensors", "tokenizer", "template",
                                         "dataset"),
                         [](const auto& info) { return info.param; });

TEST(SafetensorsProperty, TensorsReadBackBitForBitAndACutFileIsRefused) {
  // In memory, because each write waits for its disk.
  const TemporaryFolder scratch = TemporaryFolder::Create("/dev/shm").value();
  const fs::path path = scratch.path() / "file";
  std::string noise = *ReadFile("tests/fuzz/seeds/template/chat.jinja");
  const auto bits = [](const at::Tensor& tensor) {
    return std::string(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
  };
  EXPECT_TRUE(Holds([&] {
    std::map<std::string, at::Tensor> tensors;
    for (int count = Pick(4); count > 0; --count) {
      std::vector<int64_t> shape(Pick(4));
      for (int64_t& size : shape) size = Pick(4);
      const auto type = OneOf<at::ScalarType>({at::kDouble, at::kFloat, at::kHalf, at::kBFloat16});
      tensors[AnyText()] = at::from_blob(&noise[8 * Pick(8)], shape, type);
    }
    RC_ASSERT(WriteSafetensors(path, tensors).ok());
    const SafetensorsFile file = SafetensorsFile::Open(path).value();
    RC_ASSERT(file.header().size() == tensors.size());
    for (const auto& [name, tensor] : tensors) {
      const at::Tensor read = file.Read(name, tensor.sizes()).value();
      RC_ASSERT(read.scalar_type() == tensor.scalar_type() && bits(read) == bits(tensor));
    }
    fs::resize_file(path, Pick(fs::file_size(path)));
    RC_ASSERT(ExitCode(SafetensorsFile::Open(path).status()) == 2);
  }));
}

TEST(TokenizerProperty, WithEveryByteInTheVocabularyAnyTextDecodesToItself) {
  const std::string seed = *ReadFile("tests/fuzz/seeds/tokenizer/sentence_piece.txt");
  Json file = *ParseJson(seed.substr(seed.find('\n')));
  for (int byte = 0; byte < 256; ++byte) {
    file["model"]["vocab"][absl::StrFormat("<0x%02X>", byte)] = 100 + byte;
  }
  const auto tokenizer = Tokenizer::Parse(DumpJson(file)).value();
  EXPECT_TRUE(Holds([&] {
    const std::string text = AnyText();
    const std::vector<int32_t> ids = tokenizer->Encode(text, /*add_special_tokens=*/false).value();
    RC_ASSERT(tokenizer->Decode(ids, /*skip_special_tokens=*/false) == text);
  }));
}

TEST(TemplateProperty, AMessageStaysTextAndSurvivesJson) {
  const ChatTemplate plain = *ChatTemplate::Parse("{{ messages[0][::-1][::-1] }}", nullptr);
  const ChatTemplate json =
      *ChatTemplate::Parse("{{ messages | tojson(ensure_ascii=true) }}", nullptr);
  EXPECT_TRUE(Holds([&] {
    const Json messages = Json::array({AnyText(), {{AnyText(), AnyText()}}});
    RC_ASSERT(plain.Render(messages, nullptr).value() == messages[0].get<std::string>());
    RC_ASSERT(DumpJson(ParseJson(json.Render(messages, nullptr).value()).value()) ==
              DumpJson(messages));
  }));
}

}  // namespace
}  // namespace cohort
