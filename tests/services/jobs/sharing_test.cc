#include "services/jobs/job_progress.h"
#include "services/jobs/next_in_line.h"
#include "services/jobs/users_file.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

v1::Job JobOn(const std::string& model, int priority, int shards = 1) {
  v1::Job job;
  job.set_priority(priority);
  job.mutable_spec()->set_model(model);
  job.mutable_spec()->set_tensor_parallel_size(shards);
  return job;
}

TEST(NextInLine, JoinsItsOwnModelAndPreemptsOnlyWhatItOutranksAndCannotJoin) {
  const v1::Job low = JobOn("a", 0), high = JobOn("a", 2);
  const std::vector<Contender> running = {{&low}, {&high}};
  const auto judge = [&](const v1::Job& next, int most, bool alone = false) {
    return JudgeNext({&next, alone}, running, most);
  };
  EXPECT_EQ(judge(JobOn("a", -1), 3), NextMove::kStart);
  EXPECT_EQ(judge(JobOn("a", 9), 2), NextMove::kWait);
  EXPECT_EQ(judge(JobOn("b", 2), 3), NextMove::kWait);
  EXPECT_EQ(judge(JobOn("b", 3), 3), NextMove::kPreempt);
  EXPECT_EQ(judge(JobOn("a", 0, /*shards=*/2), 3), NextMove::kWait);
  EXPECT_EQ(judge(JobOn("a", 3), 3, /*alone=*/true), NextMove::kPreempt);
  EXPECT_EQ(JudgeNext({&low, /*alone=*/true}, {}, 1), NextMove::kStart);
}

TEST(JobProgress, ACurveStaysShortAndTrueAndRepeatsNoStep) {
  StoredJob stored;
  const auto take = [&](int first, int last) {
    for (int step = first; step <= last; ++step) {
      v1::JobEvent event;
      event.mutable_step()->set_step(step);
      (*event.mutable_step()->mutable_values())["reward"] = step;
      Apply(event, stored);
    }
  };
  take(1, 1000);
  take(641, 1024);
  const v1::Curve& curve = stored.job.training_curve();
  ASSERT_EQ(curve.points_size(), 32);
  for (int i = 0; i < 32; ++i) {
    EXPECT_EQ(curve.points(i).step(), 32 * (i + 1));
    EXPECT_DOUBLE_EQ(curve.points(i).value(), 32 * i + 16.5);
  }
}

TEST(UsersFile, ReadsAFileAsEditorsSaveIt) {
  const auto users = ParseUsers(
      "\xEF\xBB\xBF# The team\r\nUsers:\r\n\r\n- Name: vision\r\n  Token: 0123456789012345\r\n"
      "  weight: 2\r\n-\r\n- {name: nodes, role: WORKER, certificate: nodes}\r\n",
      "users.yaml");
  ASSERT_OK(users);
  ASSERT_EQ(users->size(), 2);
  EXPECT_EQ((*users)[0].role, User::kUser);
  EXPECT_EQ((*users)[0].token, "0123456789012345");
  EXPECT_EQ((*users)[0].weight, 2);
  EXPECT_EQ((*users)[1].role, User::kWorker);
}

TEST(UsersFile, NamesWhatIsWrongAndNeverAToken) {
  const std::pair<const char*, const char*> cases[] = {
      {"{name: a}", "needs a token or a certificate"},
      {"{name: ../a, token: secretsecretsecret}", "needs a name"},
      {"{name: a, token: secret}", "at least 16"},
      {"{name: a, secretsecretsecret: 1}", "a user has only"},
      {"{name: a, token:secretsecretsecret}", "`key: value`"},
      {"{name: a, certificate: a, max_queued_jobs: }", "max_queued_jobs needs"},
      {"{name: a, token: '${secret_of_the_team}'}", "looks like a variable"},
      {"{name: a, token: $secret_of_the_team}", "looks like a variable"},
      {"{name: a, token: secret-of-the-service}", "service's own token"},
      {"{name: a, certificate: a, role: root}", "role must be"},
      {"{name: admin, certificate: a}", "Choose another"},
      {"{name: a, certificate: a, weight: 0}", "weight must be"},
      {"{name: a, certificate: a, max_queued_jobs: 1.5}", "whole number"},
      {"{name: a, certificate: a}, {name: A, certificate: b}", "same name"},
      {"{name: a, token: secretsecretsecret}, {name: b, token: secretsecretsecret}", "same token"}};
  for (const auto& [entries, message] : cases) {
    const auto users =
        ParseUsers(absl::StrCat("users: [", entries, "]"), "users.yaml", "secret-of-the-service");
    EXPECT_THAT(users, IsInputError(message));
    EXPECT_THAT(users, testing::Not(IsInputError("secret")));
  }
  for (const char* text : {"", "- {name: a, certificate: a}"})
    EXPECT_THAT(ParseUsers(text, "users.yaml"), IsInputError("one key, users"));
}

}  // namespace
}  // namespace cohort
