#include "job/placement/placement.h"

#include <map>

#include "absl/strings/str_join.h"
#include "runtime/machine/rank_environment.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

absl::StatusOr<std::string> Placed(const LayoutOptions& layout, int gpus,
                                   const std::string& device = "auto", int too_old = -1,
                                   int shards = 1) {
  v1::JobSpec job;
  job.set_tensor_parallel_size(shards);
  Gpus all = {gpus};
  for (int index = 0; index < gpus; ++index) {
    if (index != too_old) all.usable.push_back(index);
  }
  ASSIGN_OR_RETURN(const Placement placement,
                   Place(layout, job, device, all, [](int count) { return Split{1, count - 1}; }));
  return absl::StrCat(absl::StrJoin(placement.learners, ","), placement.colocated ? " + " : " | ",
                      absl::StrJoin(placement.workers, ","));
}

TEST(Placement, FollowsTheGpusAndTheFlags) {
  EXPECT_EQ(*Placed({}, 0), "cpu | cpu");
  EXPECT_EQ(*Placed({2, 0}, 8, "cpu"), "cpu,cpu | ");
  EXPECT_EQ(*Placed({}, 1), "cuda:0 | ");
  EXPECT_EQ(*Placed({}, 3), "cuda:0 | cuda:1,cuda:2");
  EXPECT_EQ(*Placed({}, 3, "cuda:2"), "cuda:2 | ");
  EXPECT_EQ(*Placed({.workers = 1}, 3), "cuda:0,cuda:1 | cuda:2");
  EXPECT_EQ(*Placed({.rollout_gpus = {1}}, 3), "cuda:0,cuda:2 | cuda:1");
  EXPECT_EQ(*Placed({.learner_gpus = {0, 0}, .rollout_gpus = {0}}, 1), "cuda:0,cuda:0 | cuda:0");
}

TEST(Placement, WithoutSamplesEveryGpuLearns) {
  const auto counts = [](const LayoutOptions& layout, bool generates, const char* device = "auto") {
    v1::JobSpec job;
    job.set_method("sft");
    if (generates) {
      job.add_rewards();
      job.mutable_eval();
    }
    const auto all = [](int gpus) { return Split{gpus}; };
    const Placement placement = Place(layout, job, device, {3, {0, 1, 2}}, all).value();
    return Split{static_cast<int>(placement.learners.size()),
                 static_cast<int>(placement.workers.size())};
  };
  EXPECT_EQ(counts({}, true), (Split{3, 0}));
  EXPECT_EQ(counts({}, true, "cpu"), (Split{1, 0}));
  EXPECT_EQ(counts({.learners = 2}, true), (Split{2, 0}));
  EXPECT_EQ(counts({.learner_gpus = {1}}, true), (Split{1, 0}));
  EXPECT_EQ(counts({.workers = 1}, true), (Split{2, 1}));
  EXPECT_EQ(counts({.workers = 1}, false), (Split{3, 0}));
  EXPECT_EQ(counts({.rollout_gpus = {2}}, false), (Split{3, 0}));
}

TEST(Placement, ColocatesAndSplits) {
  EXPECT_EQ(*Placed({.learners = 2, .colocate = true}, 0), "cpu,cpu + ");
  EXPECT_EQ(*Placed({.workers = 1, .colocate = true}, 3), "cuda:0,cuda:1 + cuda:2");
  EXPECT_EQ(*Placed({.learner_gpus = {1}, .colocate = true}, 3), "cuda:1 + ");
  EXPECT_EQ(*Placed({}, 0, "cpu", -1, 2), "cpu,cpu | cpu,cpu");
  EXPECT_EQ(*Placed({.workers = 0}, 5, "auto", -1, 2), "cuda:0,cuda:1,cuda:2,cuda:3 + ");
  EXPECT_EQ(*Placed({.learner_gpus = {0, 1}}, 5, "auto", -1, 2), "cuda:0,cuda:1 | cuda:2,cuda:3");
  EXPECT_THAT(Placed({1, 1}, 3, "auto", -1, 2), IsInputError("need 2 GPUs each"));
  EXPECT_THAT(Placed({.learner_gpus = {0}}, 3, "auto", -1, 2), IsInputError("a multiple of"));
}

TEST(Placement, LeavesOutACardThatIsTooOld) {
  EXPECT_EQ(*Placed({}, 3, "auto", 0), "cuda:1 | cuda:2");
  EXPECT_EQ(*Placed({.learner_gpus = {0}}, 3, "auto", 1), "cuda:0 | cuda:2");
  EXPECT_THAT(Placed({.rollout_gpus = {1}}, 3, "auto", 1), IsInputError("GPU 1 is too old"));
  // Choosing the device then says why it cannot be used.
  EXPECT_EQ(*Placed({}, 1, "auto", 0), "auto | ");
}

TEST(Placement, RefusesWhatCannotBe) {
  EXPECT_THAT(Placed({.learner_gpus = {2}}, 2), IsInputError("GPU 2"));
  EXPECT_THAT(Placed({.rollout_gpus = {0}}, 1), IsInputError("no GPU for the learner"));
  EXPECT_THAT(Placed({2, 2}, 3), IsInputError("need a GPU each"));
  EXPECT_THAT(Placed({.learner_gpus = {0}}, 1, "cpu"), IsInputError("--device cpu"));
}

absl::StatusOr<std::string> Found(const std::map<std::string, std::string>& variables,
                                  const RankFlags& flags = {}) {
  ASSIGN_OR_RETURN(const RankEnvironment place, FindRank(flags, [&](const char* name) {
                     return variables.contains(name) ? variables.at(name).c_str() : nullptr;
                   }));
  return absl::StrCat(place.rank, "/", place.world_size, " local ", place.local_rank, " at ",
                      place.master_address);
}

TEST(FindRank, ReadsFlagsThenTorchrunThenSlurm) {
  std::map<std::string, std::string> variables = {
      {"SLURM_NTASKS", "8"}, {"SLURM_PROCID", "5"}, {"SLURM_LOCALID", "1"}};
  EXPECT_EQ(*Found(variables), "0/1 local 0 at 127.0.0.1");
  variables["SLURM_STEP_NUM_TASKS"] = "8";
  EXPECT_THAT(Found(variables), IsInputError("MASTER_ADDR"));
  variables["MASTER_ADDR"] = "head";
  EXPECT_EQ(*Found(variables), "5/8 local 1 at head");
  variables.insert({{"RANK", "2"}, {"WORLD_SIZE", "4"}, {"LOCAL_RANK", "2"}});
  EXPECT_EQ(*Found(variables), "2/4 local 2 at head");
  EXPECT_EQ(*Found(variables, {.rank = 3, .master_address = "other"}), "3/4 local 2 at other");
  EXPECT_THAT(Found(variables, {.rank = 4}), IsInputError("world size"));
}

TEST(FindRank, RanksThatMeetOnLoopbackShareAMachine) {
  EXPECT_EQ(*Found({}, {.rank = 1, .world_size = 2}), "1/2 local 1 at 127.0.0.1");
  EXPECT_EQ(*Found({{"MASTER_ADDR", "10.0.0.1"}}, {.rank = 1, .world_size = 2}),
            "1/2 local 0 at 10.0.0.1");
}

}  // namespace
}  // namespace cohort
