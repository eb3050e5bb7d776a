#include "job/file/job_file.h"

#include <google/protobuf/descriptor.h>

#include <cstdlib>

#include "absl/strings/str_replace.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

// Three lines, so that what a test adds is on line 4.
constexpr const char* kMinimal =
    "model: Qwen/Qwen3-0.6B\ndataset: {path: train.jsonl}\nrewards: [{builtin: exact_match}]\n";

class JobFileTest : public ::testing::Test {
 protected:
  absl::StatusOr<v1::JobSpec> LoadText(absl::string_view text,
                                       const std::vector<std::string>& overrides = {}) {
    return LoadJob(scratch_.Write("job.yaml", text), overrides);
  }
  absl::StatusOr<v1::JobSpec> Load(const std::string& more,
                                   const std::vector<std::string>& overrides = {}) {
    return LoadText(kMinimal + more, overrides);
  }
  std::string Path(const char* name) const { return fs::canonical(scratch_.path()) / name; }

  Scratch scratch_;
};

TEST_F(JobFileTest, FillsInTheDocumentedDefaults) {
  const v1::JobSpec job = Load("").value();
  EXPECT_EQ(job.prompts_per_step(), 8);
  EXPECT_EQ(job.learning_rate(), 2e-5);
  EXPECT_EQ(job.max_staleness(), 1);
  EXPECT_EQ(job.epsilon_high(), 0.2);
  EXPECT_EQ(job.num_train_epochs(), 1);
  EXPECT_EQ(job.lora().r(), 16);
  EXPECT_EQ(job.rewards(0).name(), "exact_match");
  EXPECT_EQ(job.output_dir(), Path("runs/job"));

  std::vector<std::string> unset;
  for (int i = 0; i < job.GetDescriptor()->field_count(); ++i) {
    const auto* const field = job.GetDescriptor()->field(i);
    if (field->is_repeated() || job.GetReflection()->HasField(job, field)) continue;
    unset.push_back(field->name());
  }
  EXPECT_THAT(
      unset, ElementsAre("model_revision", "load_in_4bit", "eval", "run_name", "teacher",
                         "max_steps", "chat_template_kwargs", "min_pixels", "max_pixels",
                         "chat_template", "chat_template_text", "environment", "agent",
                         "max_tool_calling_iterations", "tool_schemas", "use_bias_correction_kl",
                         "delta", "assistant_only_loss", "routing_replay", "gradient_checkpointing",
                         "tensor_parallel_size", "metric_for_best_model", "benchmark"));
}

TEST_F(JobFileTest, SomeDefaultsFollowOtherSettings) {
  EXPECT_EQ(Load("epsilon: 0.1")->epsilon_high(), 0.1);
  EXPECT_EQ(Load("loss_type: cispo")->epsilon_high(), 5);
  EXPECT_EQ(Load("method: SFT")->learning_rate(), 1e-4);
  EXPECT_EQ(Load("teacher: {adapter: a}")->teacher().coefficient(), 1);
  EXPECT_FALSE(Load("max_steps: 3")->has_num_train_epochs());
  const v1::EvalSpec eval =
      Load("temperature: 0.7\ntop_k: 5\neval: {split: test, top_k: 0}")->eval();
  EXPECT_EQ(eval.temperature(), 0.7);
  EXPECT_EQ(eval.top_k(), 0);
  EXPECT_THAT(eval.path(), ElementsAre(Path("train.jsonl")));
  const v1::LoraSpec lora = Load("lora: {init_from: start}")->lora();
  EXPECT_FALSE(lora.has_r() || lora.has_lora_alpha() || lora.has_use_rslora());
  EXPECT_THAT(lora.target_modules(), ElementsAre());
}

TEST_F(JobFileTest, ZeroAndFalseAreNotReplacedByDefaults) {
  const v1::JobSpec job =
      Load("max_staleness: 0\nshuffle_dataset: false\nlearning_rate: 0").value();
  EXPECT_EQ(job.max_staleness(), 0);
  EXPECT_FALSE(job.shuffle_dataset());
  EXPECT_EQ(job.learning_rate(), 0);
}

TEST_F(JobFileTest, ReadsValuesAsPeopleWriteThem) {
  EXPECT_EQ(Load("learning_rate: 3e-6")->learning_rate(), 3e-6);
  EXPECT_EQ(Load("max_steps: 1e3")->max_steps(), 1000);
  EXPECT_EQ(Load("max_pixels: 1_003_520")->max_pixels(), 1003520);
  EXPECT_EQ(Load("seed: \"18446744073709551615\"")->seed(), ~uint64_t{0});
  EXPECT_TRUE(Load("log_completions: Yes")->log_completions());
  EXPECT_FALSE(Load("delta: None")->has_delta());
  EXPECT_FALSE(Load("max_steps: -1")->has_max_steps());
  EXPECT_EQ(Load("scale_rewards: False")->scale_rewards(), "none");
  EXPECT_THAT(Load("stop_strings: </a>")->stop_strings(), ElementsAre("</a>"));
  EXPECT_THAT(Load(R"(stop_strings: "é\_\N")")->stop_strings(), ElementsAre("é\u00a0\u0085"));
  EXPECT_THAT(Load("lora: {target_modules: 'v_proj,q_proj'}")->lora().target_modules(),
              ElementsAre("v_proj", "q_proj"));
}

TEST_F(JobFileTest, TemplateArgumentsKeepTheirTypes) {
  const auto fields = Load("chat_template_kwargs: {a: false, b: 'false', c: 2, d: [x, null]}")
                          ->chat_template_kwargs()
                          .fields();
  EXPECT_TRUE(fields.at("a").has_bool_value());
  EXPECT_EQ(fields.at("b").string_value(), "false");
  EXPECT_EQ(fields.at("c").number_value(), 2);
  EXPECT_TRUE(fields.at("d").list_value().values(1).has_null_value());
}

TEST_F(JobFileTest, ReadsJsonAsPythonWritesIt) {
  const auto job = LoadText(
      "{\n\t\"model\":\"a\\/b\",\n\t\"rewards\":[{\"builtin\":\"random\"}],\"learning_rate\":1e-05,"
      R"("dataset":{"path":"t.jsonl","system_prompt":"\u00e9\ud83d\ude00\\ud83d"}})");
  ASSERT_OK(job);
  EXPECT_EQ(job->model(), "a/b");
  EXPECT_EQ(job->dataset().system_prompt(), "é😀\\ud83d");
}

TEST_F(JobFileTest, ReadsFilesAsEditorsSaveThem) {
  const std::string text = absl::StrCat(kMinimal, "stop_strings: |\n  a\n  b\n");
  const std::string expected = JobToYaml(LoadText(text).value());
  const std::string windows = absl::StrReplaceAll(text, {{"\n", "\r\n"}});
  std::string little = "\xFF\xFE";
  std::string big = "\xFE\xFF";
  for (const char c : windows) {
    little += {c, '\0'};
    big += {'\0', c};
  }
  for (const std::string& saved :
       {windows, "\xEF\xBB\xBF" + windows, little, big, little.substr(2),
        absl::StrReplaceAll(text, {{"\n", "\r"}}), "---\n" + text + "...\n", text + "---\n"}) {
    const auto job = LoadText(saved);
    ASSERT_OK(job) << saved;
    EXPECT_EQ(JobToYaml(*job), expected);
  }
}

TEST_F(JobFileTest, ExpandsAliasesAndMergeKeys) {
  const auto job = LoadText(
      "model: m\ndataset: {path: &p a.jsonl}\neval: {path: *p}\n"
      "rewards:\n- &r {grpc: 'a:1', weight: 2, max_retries: 7}\n- {weight: 3, <<: *r}\n");
  ASSERT_OK(job);
  EXPECT_EQ(job->eval().path(0), Path("a.jsonl"));
  EXPECT_EQ(job->rewards(1).weight(), 3);
  EXPECT_EQ(job->rewards(1).max_retries(), 7);
}

TEST_F(JobFileTest, PathsStartAtTheFile) {
  const auto job = Load("output_dir: ./a/../out/\nlora: {init_from: ~/start}",
                        {"rewards=[{python: 'r.py:f'}, {python: 'trl.rewards:g'}]"});
  ASSERT_OK(job);
  EXPECT_EQ(job->output_dir(), Path("out"));
  EXPECT_EQ(job->lora().init_from(), fs::path(std::getenv("HOME")) / "start");
  EXPECT_EQ(job->rewards(0).python(), Path("r.py:f"));
  EXPECT_EQ(job->rewards(1).python(), "trl.rewards:g");
}

TEST_F(JobFileTest, AModelIsAFolderIfItExistsOrLooksLikeOne) {
  scratch_.Write("models/tiny/config.json", "{}");
  EXPECT_EQ(Load("", {"model=models/tiny"})->model(), Path("models/tiny"));
  EXPECT_EQ(Load("", {"model=models/other"})->model(), "models/other");
  EXPECT_EQ(Load("", {"model=./other"})->model(), Path("other"));
  EXPECT_EQ(Load("", {"model=a/b/c"})->model(), Path("a/b/c"));
  EXPECT_THAT(Load("model_revision: v1", {"model=./m"}), IsInputError("line 4: model_revision"));
}

TEST_F(JobFileTest, ASubmittedJobStaysAsWritten) {
  const v1::JobSpec job = ParseJob(kMinimal, "job.yaml").value();
  EXPECT_EQ(job.dataset().path(0), "train.jsonl");
  EXPECT_FALSE(job.has_learning_rate());
  EXPECT_EQ(job.output_dir(), "");
}

TEST_F(JobFileTest, OverridesReachEveryField) {
  const auto job = Load("max_steps: 5\nlora: {r: 4, lora_alpha: 8}",
                        {"lora.r=64", "max_steps=", "rewards[0].weight=0.5", "rewards.1.grpc=a:1",
                         "dataset.system_prompt=Answer: x=1 # only", "dataset.path=*.jsonl",
                         "stop_strings=[a, 'b c']", "chat_template_kwargs.enable_thinking=false"});
  ASSERT_OK(job);
  EXPECT_EQ(job->lora().r(), 64);
  EXPECT_EQ(job->lora().lora_alpha(), 8);
  EXPECT_FALSE(job->has_max_steps());
  EXPECT_EQ(job->rewards(0).weight(), 0.5);
  EXPECT_EQ(job->rewards(1).grpc(), "a:1");
  EXPECT_EQ(job->dataset().system_prompt(), "Answer: x=1 # only");
  EXPECT_EQ(job->dataset().path(0), Path("*.jsonl"));
  EXPECT_THAT(job->stop_strings(), ElementsAre("a", "b c"));
  EXPECT_TRUE(job->chat_template_kwargs().fields().at("enable_thinking").has_bool_value());
}

TEST_F(JobFileTest, AWrongOverrideIsNamed) {
  EXPECT_THAT(Load("", {"max_steps"}), IsInputError("--set max_steps: write key=value"));
  EXPECT_THAT(Load("", {"max_step=1"}), IsInputError("--set: unknown key max_step. Did you mean"));
  EXPECT_THAT(Load("beta: 0", {"beta=-1"}), IsInputError("--set: beta is -1"));
  EXPECT_THAT(Load("", {"rewards.weight=1"}), IsInputError("give an index"));
  EXPECT_THAT(Load("", {"rewards.5.weight=1"}), IsInputError("no item 5"));
  EXPECT_THAT(Load("", {"model.x=1"}), IsInputError("model has no keys"));
}

TEST_F(JobFileTest, AMistakeIsNamedWithItsLineAndItsCure) {
  const std::pair<const char*, const char*> cases[] = {
      {"learnig_rate: 1", "unknown key learnig_rate. Did you mean learning_rate?"},
      {"lr: 1", "unknown key lr. Did you mean learning_rate?"},
      {"lora: {alpha: 1}", "unknown key lora.alpha. Did you mean lora_alpha?"},
      {"lora_alpha: 1", "unknown key lora_alpha. It belongs under lora."},
      {"lora.r: 1", "unknown key lora.r. Write lora: {r: ...}."},
      {"lora: {r:1}", "unknown key lora.r:1. Put a space after the colon."},
      {"bf16: true", "bf16 is a setting of TRL that Cohort does not have. Use dtype"},
      {"model: again", "model is already set on line 1"},
      {"max_steps: 1.5", "max_steps is \"1.5\" but must be a whole number"},
      {"max_steps: 4294967297", "max_steps is \"4294967297\" but must be under 2^31"},
      {"seed: -1", "seed is \"-1\""},
      {"beta: 0,1", "beta is \"0,1\" but must be a number"},
      {"beta: .nan", "beta is \".nan\""},
      {"beta: [1]", "beta is a list"},
      {"eval: test.jsonl", "eval is \"test.jsonl\" but must be a mapping such as {path: ...}"},
      {"eval: {}", "eval has no path"},
      {"eval: {path: 's3://a/b'}", "eval.path is the URL"},
      {"scale_rewards: None", "scale_rewards is \"None\" but must be one of group, batch, none"},
      {"num_generations: 1", "num_generations is 1 but must be at least 2. GRPO learns by"},
      {"temperature: 1e-40", "temperature is 1e-40, which is too small for float32"},
      {"temperature: 1e39", "temperature is 1e+39, which is too large for float32"},
      {"eval: {split: test, top_p: 1e-50}", "eval.top_p is 1e-50, which is too small"},
      {"lora: {allow_other_base: true}", "lora.allow_other_base does nothing without"},
      {"temperature: 0", "temperature is 0 but must be above 0"},
      {"top_p: 1.5\neval: {path: a}", "top_p is 1.5 but must be at most 1"},
      {"lora: {lora_dropout: 1}", "lora.lora_dropout is 1 but must be below 1"},
      {"loss_type: bnpo", "loss_type is \"bnpo\""},
      {"stop_strings: ['']", "stop_strings holds empty text"},
      {"eval: {path: a, pass_at_k: [2]}", "eval.pass_at_k holds 2"},
      {"load_best_model_at_end: true", "load_best_model_at_end needs held-out rows"},
      {"warmup_ratio: 0.1\nwarmup_steps: 1", "warmup_ratio and warmup_steps are both set"},
      {"delta: 2\nloss_type: sapo", "delta does nothing"},
      {"min_pixels: 2\nmax_pixels: 1", "min_pixels is more than max_pixels"},
      {"benchmark: {completion_lengths: [1]}", "benchmark.completion_lengths has 1 entries"},
      {"benchmark: {completion_lengths: [1, 257]}\nnum_generations: 2",
       "benchmark.completion_lengths holds 257"},
      {"dtype: \"auto\n", "a quote is never closed"},
      {"lora: {r: 1\n", "expected a comma or }"},
      {"stop_strings: *.txt", "unknown alias"},
      {"stop_strings: !env A", "tags are not supported"},
      {"# caf\xE9", "this is not text in UTF-8"},
      {"\x04max_steps: 1", "this is not text"},
      {"--- {max_steps: 1}", "there is more after the end of the document"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_THAT(Load(text), IsInputError(absl::StrCat("job.yaml line 4: ", message))) << text;
  }
  EXPECT_THAT(LoadText("model: m\ndataset: {path: a}\nrewards:\n- builtin: random\n- weight: 1"),
              IsInputError("line 5: rewards[1]"));
  EXPECT_THAT(Load("", {"rewards.0.grpc=a:1"}), IsInputError("cannot go with builtin"));
  EXPECT_THAT(LoadText("# nothing"), IsInputError("is empty"));
  EXPECT_THAT(LoadText("- a"), IsInputError("is not a job"));
  EXPECT_THAT(LoadText("seed: 1"), IsInputError("job.yaml: model is missing"));
  EXPECT_THAT(LoadJob(Path("none.yaml")), IsInputError("none.yaml"));
}

TEST_F(JobFileTest, EveryNumberHasARule) {
  const auto check = [&](const std::string& prefix, const google::protobuf::Descriptor& type) {
    for (int i = 0; i < type.field_count(); ++i) {
      const auto& field = *type.field(i);
      const bool is_number = field.cpp_type() <= field.CPPTYPE_DOUBLE;
      if (!is_number || field.name() == "pass_threshold") continue;
      const std::string path = prefix + field.name();
      EXPECT_THAT(Load("eval: {path: a}", {path + "=-2"}), IsInputError("--set: " + path));
    }
  };
  check("", *v1::JobSpec::descriptor());
  check("eval.", *v1::EvalSpec::descriptor());
  check("lora.", *v1::LoraSpec::descriptor());
}

TEST_F(JobFileTest, SizeDepthAndAliasesAreBounded) {
  std::string aliases = "chat_template_kwargs:\n  a0: &a0 [x, x]\n";
  for (int i = 1; i < 20; ++i) {
    const std::string previous = absl::StrCat("*a", i - 1, ", ");
    absl::StrAppend(&aliases, "  a", i, ": &a", i, " [", previous, previous, previous, "x]\n");
  }
  EXPECT_THAT(Load(aliases), IsInputError("too many values"));
  EXPECT_THAT(Load("chat_template_kwargs: &a {b: *a}"), IsInputError("refers to the value"));
  EXPECT_THAT(Load("stop_strings: " + std::string(20'000, '[')), IsInputError("nested"));
  EXPECT_EQ(ExitCode(Load(std::string(kMaxJobBytes, '#')).status()), 2);
}

TEST_F(JobFileTest, TheWrittenJobHoldsNoToken) {
  v1::JobSpec job = Load("", {"rewards={grpc: 'a:1'}"}).value();
  job.mutable_rewards(0)->set_token("secret");
  EXPECT_THAT(JobToYaml(job), Not(HasSubstr("secret")));
  EXPECT_THAT(JobToYaml(job), HasSubstr("\nlearning_rate: 2.0e-05\n"));
}

}  // namespace
}  // namespace cohort
