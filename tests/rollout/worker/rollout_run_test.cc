#include "rollout/worker/rollout_run.h"

#include "absl/time/clock.h"
#include "job/file/job_file.h"
#include "tests/rollout/tiny_model.h"

namespace cohort {
namespace {

constexpr uint64_t kRun = 7;

class RolloutRunTest : public testing::Test {
 protected:
  RolloutRunTest() {
    v1::JobSpec spec =
        ParseJob("{model: m, dataset: {path: a}, output_dir: o, rewards: [{builtin: random}]}",
                 "job")
            .value();
    EXPECT_OK(CompleteJob(spec, "/"));
    const auto deliver = [this](const v1::WorkerMessage& message) {
      absl::MutexLock lock(&mutex_);
      if (message.has_group()) groups_.push_back(message.group());
      for (const uint64_t id : message.returned().ids()) groups_.emplace_back().set_id(id);
    };
    v1::StartRollout start;
    *start.mutable_spec() = spec;
    const auto fail = [](const absl::Status& status) { ADD_FAILURE() << status; };
    run_ = RolloutRun::Start(kRun, loop_, loaded_, start, {deliver, fail}).value();
  }

  // The group's id is that of the adapter that is staged before it.
  void StageAndAssign(int id, int max_tokens) {
    loop_.StageAdapter(kRun, run_->NewStagingBuffer().zero_(), id);
    v1::Assignments assignments;
    v1::Assignment& group = *assignments.add_groups();
    group.set_id(id);
    for (const int token : {10, 11, 12}) group.mutable_prompt()->add_token_ids(token);
    group.mutable_sampling()->set_samples(2);
    group.mutable_sampling()->set_max_tokens(max_tokens);
    group.mutable_sampling()->set_temperature(1);
    group.mutable_sampling()->set_top_p(1);
    run_->Assign(std::move(assignments));
  }

  std::vector<v1::Group> Await(size_t count) {
    const auto enough = [&]()
                            ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return groups_.size() >= count; };
    absl::MutexLock lock(&mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&enough), absl::Seconds(60));
    return groups_;
  }

  JobDevice device_{{}};
  const JobDevice::Loaded loaded_ = {
      .model = TinyModel(), .plan = {.decode_rows = 8, .cache_pages = 100, .prefill_tokens = 100}};
  DecodeLoop loop_{device_, loaded_, std::nullopt};
  absl::Mutex mutex_;
  std::vector<v1::Group> groups_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<RolloutRun> run_;
};

TEST_F(RolloutRunTest, EachGroupIsScoredOnceAndNeverComesFromAnOlderAdapter) {
  for (int id = 0; id < 20; ++id) {
    StageAndAssign(id, 1 + id % 4);
    absl::SleepFor(absl::Milliseconds(id % 3));
    EXPECT_LE(loop_.status().policy_version(), id);
  }
  std::set<uint64_t> ids;
  for (const v1::Group& group : Await(20)) {
    EXPECT_TRUE(ids.insert(group.id()).second);
    EXPECT_EQ(group.rewards(0).scores_size(), 2);
    for (const v1::Sample& sample : group.samples()) EXPECT_GE(sample.policy_version(), group.id());
  }
  EXPECT_EQ(ids.size(), 20);
}

TEST_F(RolloutRunTest, ARecalledGroupIsReturnedOrSampledButNeverBoth) {
  v1::GroupIds all;
  for (int id = 0; id < 40; ++id) {
    StageAndAssign(id, 200);
    all.add_ids(id);
  }
  ASSERT_FALSE(Await(1).empty());
  run_->Recall(all);
  const std::vector<v1::Group> groups = Await(40);
  std::set<uint64_t> ids;
  for (const v1::Group& group : groups) ids.insert(group.id());
  EXPECT_EQ(ids.size(), 40);
  EXPECT_EQ(groups.size(), 40);
  EXPECT_GT(std::ranges::count(groups, 0, &v1::Group::samples_size), 0);
}

TEST_F(RolloutRunTest, ItEndsWithoutFinishingItsGroups) {
  StageAndAssign(0, 1);
  for (int id = 1; id < 100; ++id) StageAndAssign(id, 500);
  ASSERT_FALSE(Await(1).empty());
  run_.reset();
  EXPECT_LT(Await(0).size(), 100);
}

}  // namespace
}  // namespace cohort
