#include "services/jobs/admission.h"

#include <google/protobuf/text_format.h>

#include "tests/support/testing.h"

namespace cohort {
namespace {

MATCHER_P(IsDenied, text, "") {
  const absl::Status status = StatusOf(arg);
  *result_listener << status;
  return absl::IsPermissionDenied(status) && status.message().find(text) != std::string::npos;
}

class AdmissionTest : public testing::Test {
 protected:
  AdmissionTest() {
    for (const char* file : {"data/train.jsonl", "data/tiny/config.json", "models/big/weights",
                             "data-private/rows.jsonl"}) {
      scratch_.Write(file, "");
    }
    fs::create_symlink(private_, root_ / "link");
  }

  // A good job with `changes`, in text format, merged in.
  absl::StatusOr<v1::JobSpec> Admit(const std::string& changes) const {
    v1::JobSpec spec;
    const std::string good =
        "model: 'tiny' dataset {path: 'train.jsonl'} rewards {builtin: 'random'}";
    for (const std::string& text : {good, changes}) {
      EXPECT_TRUE(google::protobuf::TextFormat::MergeFromString(text, &spec));
    }
    return Rules().Admit(spec, "id");
  }

  Admission Rules() const { return Admission::Create(options_, root_ / "ops/state").value(); }

  const Scratch scratch_;
  const fs::path top_ = fs::canonical(scratch_.path());
  const fs::path root_ = top_ / "data";
  const fs::path private_ = top_ / "data-private";
  AdmissionOptions options_ = {.data_root = root_, .model_folders = {top_ / "models"}};
};

TEST_F(AdmissionTest, PathsStartAtTheDataRootAndAModelMayBeInAModelFolder) {
  const v1::JobSpec spec = Admit("").value();
  EXPECT_EQ(spec.model(), root_ / "tiny");
  EXPECT_EQ(spec.dataset().path(0), root_ / "train.jsonl");
  EXPECT_EQ(spec.output_dir(), root_ / "runs/id");
  EXPECT_EQ(Admit("model: 'big'").value().model(), top_ / "models/big");
  EXPECT_EQ(Admit("teacher {model: 'big'}").value().teacher().model(), top_ / "models/big");
  EXPECT_THAT(Admit("eval {path: 'absent.jsonl'}"), IsInputError("absent.jsonl does not exist"));
  EXPECT_OK(Admit("eval {path: 'part-*.jsonl'} lora {init_from: 'runs/earlier/adapter'}"));
}

TEST_F(AdmissionTest, NoPathOfAJobLeavesTheDataRoot) {
  options_.python_rewards = true;
  for (const std::string& way :
       {private_.string(), std::string("../data-private"), std::string("link"),
        std::string("tiny/../../absent"), std::string("link/absent")}) {
    for (const std::string& change :
         {"model: '" + way + "/a/b'", "dataset {path: '" + way + "/rows.jsonl'}",
          "eval {path: '" + way + "/*'}", "lora {init_from: '" + way + "'}",
          "teacher {model: '" + way + "/a/b'}", "teacher {adapter: '" + way + "'}",
          "chat_template: '" + way + "/rows.jsonl'", "output_dir: '" + way + "/out'",
          "rewards {python: '" + way + "/r.py:f'}", "tools: '" + way + "/r.py:f'",
          "environment {python: '" + way + "/r.py:f'}", "agent {python: '" + way + "/r.py:f'}"}) {
      EXPECT_THAT(Admit(change), IsDenied("leads outside")) << change;
    }
  }
}

TEST_F(AdmissionTest, LinksInsideAJobsFoldersCountUnlessTheyAreTheOperators) {
  const v1::JobSpec waiting = Admit("output_dir: 'out'").value();
  fs::create_directories(root_ / "out/checkpoints");
  fs::create_symlink(root_ / "train.jsonl", root_ / "out/checkpoints/state");
  EXPECT_THAT(Rules().Check(waiting), IsDenied("checkpoints/state"));

  fs::create_symlink(private_ / "rows.jsonl", root_ / "tiny/tokenizer.json");
  EXPECT_THAT(Admit(""), IsDenied("tokenizer.json"));
  fs::create_symlink(private_ / "rows.jsonl", top_ / "models/big/tokenizer.json");
  EXPECT_OK(Admit("model: 'big'"));
}

TEST_F(AdmissionTest, AJobCannotWriteOverTheRootTheStateOrAModelFolder) {
  options_.model_folders.push_back(root_ / "tiny");
  for (const char* output : {".", "ops", "ops/state", "ops/state/x", "tiny/out", "../models/out"}) {
    EXPECT_THAT(Admit(absl::StrCat("output_dir: '", output, "'")), IsDenied("output_dir"))
        << output;
  }
}

TEST_F(AdmissionTest, AnOutputFolderHasOneName) {
  fs::create_directory(root_ / "runs");
  fs::create_symlink("runs", root_ / "alias");
  EXPECT_EQ(Admit("output_dir: 'alias/./a/'").value().output_dir(), root_ / "runs/a");
}

TEST_F(AdmissionTest, AHubIdMayBeRefusedAndNeverNamesAFolderOutside) {
  EXPECT_EQ(Admit("model: 'Qwen/Qwen3-0.6B'").value().model(), "Qwen/Qwen3-0.6B");
  ASSERT_TRUE(IsFolder("tests/services"));
  EXPECT_THAT(Admit("model: 'tests/services'"), IsDenied("leads outside"));
  options_.no_hub_models = true;
  EXPECT_THAT(Admit("model: 'Qwen/Qwen3-0.6B'"), IsDenied("hub models"));
}

TEST_F(AdmissionTest, RewardsMustBeOnTheOperatorsList) {
  options_.rewards = {"localhost:7100", "judge.test:443", "http://scores.test:5000/math"};
  for (const char* reward :
       {"grpc: '127.0.0.1:7100'", "http: 'http://localhost:7100/any'",
        "http: 'https://judge.test/'", "http: 'http://scores.test:5000/math'"}) {
    EXPECT_OK(Admit(absl::StrCat("rewards {", reward, "}"))) << reward;
  }
  for (const char* reward :
       {"grpc: '127.0.0.1:7101'", "grpc: '127.0.0.1:7100,other.test:7100'",
        "http: 'http://judge.test/'", "http: 'https://judge.test.other.test/'",
        "http: 'http://other.test#judge.test:443/'", "http: 'http://scores.test:5000/math/../x'",
        "grpc: 'scores.test:5000'", "python: 'rewards.py:f'", "python: 'package.module:f'"}) {
    EXPECT_THAT(Admit(absl::StrCat("rewards {", reward, "}")), IsDenied("rewards[1]")) << reward;
  }
}

TEST_F(AdmissionTest, ToolsEnvironmentsAndAgentsFollowTheRulesOfRewards) {
  options_.rewards = {"localhost:7100"};
  EXPECT_OK(Admit("environment {grpc: '127.0.0.1:7100'}"));
  EXPECT_THAT(Admit("environment {grpc: '127.0.0.1:7101'}"), IsDenied("environment"));
  EXPECT_THAT(Admit("tools: 'module:f'"), IsDenied("tools"));
  EXPECT_THAT(Admit("environment {python: 'module:f'}"), IsDenied("environment"));
  EXPECT_THAT(Admit("agent {python: 'module:f'}"), IsDenied("agent"));
}

TEST_F(AdmissionTest, RefusesAHugeJobAndSettingsOfALaterVersion) {
  EXPECT_THAT(Admit("stop_strings: '" + std::string(1 << 20, 'x') + "'"), IsInputError("1.0 MiB"));
  v1::JobSpec spec = Admit("").value();
  v1::LoraSpec::GetReflection()->MutableUnknownFields(spec.mutable_lora())->AddVarint(999, 1);
  EXPECT_THAT(Rules().Admit(spec, "id"), IsInputError("does not know"));
}

TEST_F(AdmissionTest, NamesTheOperatorsWrongFlag) {
  EXPECT_THAT(Admission::Create({}, top_), IsInputError("--data-root is missing"));
  EXPECT_THAT(Admission::Create({.data_root = top_ / "no"}, top_), IsInputError("not a folder"));
  options_.rewards = {"judge"};
  EXPECT_THAT(Admission::Create(options_, top_), IsInputError("--allow-reward judge"));
}

}  // namespace
}  // namespace cohort
