#include "tests/support/property.h"

#include <google/protobuf/util/message_differencer.h>

#include <cmath>

#include "job/file/job_file.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

using google::protobuf::util::MessageDifferencer;

// Text made of the pieces that mean something in YAML.
std::string AwkwardText() {
  static const std::vector<std::string> pieces = {
      "true",   "null",   "no",     "None", "~",    "1e3",     "0x1f",
      "-",      ": ",     " #",     "\n",   "\r",   "\t",      " ",
      "\"",     "'",      "\\",     "[",    "]",    "{",       "}",
      ",",      "&a",     "*a",     "!",    "|",    ">",       "?",
      "<<",     "---",    "...",    "%",    "a",    "é",       "😀",
      "\u0085", "\u00a0", "\ufeff", "\x7f", "\x04", "\\ud83d", std::string(1, '\0')};
  std::string text;
  for (int count = Pick(5); count > 0; --count) text += pieces[Pick(pieces.size())];
  return text;
}

void FillValue(google::protobuf::Value& value, int depth) {
  switch (Pick(depth > 0 ? 6 : 4)) {
    case 0:
      return value.set_string_value(AwkwardText());
    case 1:
      return value.set_number_value(std::ldexp(Pick(2001) - 1000, Pick(200) - 100) / 3);
    case 2:
      return value.set_bool_value(Pick(2) == 1);
    case 3:
      return value.set_null_value(google::protobuf::NULL_VALUE);
    case 4:
      return FillValue(*value.mutable_list_value()->add_values(), depth - 1);
    default:
      return FillValue((*value.mutable_struct_value()->mutable_fields())[AwkwardText()], depth - 1);
  }
}

v1::JobSpec CompleteExample() {
  v1::JobSpec job = ParseJob(
                        "model: a/b\ndataset: {path: a}\neval: {path: [b, c], pass_at_k: 1}\n"
                        "rewards: [{builtin: exact_match}, {python: 'r.py:f'}]\noutput_dir: o",
                        "example")
                        .value();
  EXPECT_OK(CompleteJob(job, "/jobs"));
  return job;
}

TEST(JobPropertyTest, AWrittenJobReadsBackTheSame) {
  const v1::JobSpec example = CompleteExample();
  EXPECT_TRUE(Holds([&] {
    v1::JobSpec job = example;
    job.mutable_dataset()->set_system_prompt(AwkwardText());
    job.add_stop_strings(AwkwardText() + "x");
    job.set_seed(*rc::gen::arbitrary<uint64_t>());
    job.set_learning_rate(std::ldexp(Pick(1000), Pick(200) - 100) / 7);
    FillValue((*job.mutable_chat_template_kwargs()->mutable_fields())[AwkwardText()], 3);

    const std::string yaml = JobToYaml(job);
    RC_LOG() << yaml;
    absl::StatusOr<v1::JobSpec> read = ParseJob(yaml, "job.yaml");
    RC_ASSERT(read.ok());
    RC_ASSERT(CompleteJob(*read, "/elsewhere").ok());
    RC_ASSERT(MessageDifferencer::Equals(*read, job));
  }));
}

TEST(JobPropertyTest, ADamagedFileGivesAJobOrAnInputError) {
  const std::string whole = JobToYaml(CompleteExample());
  EXPECT_TRUE(Holds([&] {
    std::string text = whole;
    for (int edits = 1 + Pick(3); edits > 0; --edits) {
      const std::string patch = Pick(8) == 0 ? std::string(1, Pick(256)) : AwkwardText();
      text.replace(Pick(text.size()), Pick(6), patch);
    }
    std::vector<std::string> overrides;
    if (Pick(4) == 0) overrides.push_back("dataset." + AwkwardText() + "=" + AwkwardText());
    RC_LOG() << text;
    const absl::StatusOr<v1::JobSpec> job = ParseJob(text, "job.yaml", overrides);
    if (job.ok()) {
      v1::JobSpec sent;  // Parsing fails on text that is not UTF-8.
      RC_ASSERT(sent.ParseFromString(job->SerializeAsString()));
    } else {
      const std::string message(job.status().message());
      RC_ASSERT(ExitCode(job.status()) == 2);
      RC_ASSERT(message.starts_with("job.yaml") || message.starts_with("--set"));
    }
  }));
}

}  // namespace
}  // namespace cohort
