#include <sys/resource.h>

#include <barrier>
#include <csignal>
#include <stdexcept>

#include "services/jobs/job_queue.h"
#include "services/jobs/rate_limiter.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using v1::Job;
using Body = std::function<absl::Status(JobControl&)>;

v1::JobEvent Step(int step) {
  v1::JobEvent event;
  event.mutable_step()->set_step(step);
  (*event.mutable_step()->mutable_values())["reward"] = step / 4.0;
  return event;
}

v1::JobEvent Checkpoint(int step) {
  v1::JobEvent event;
  event.set_checkpoint(step);
  return event;
}

// While this lives, every write to a file fails.
class FullDisk {
 public:
  FullDisk() {
    std::signal(SIGXFSZ, SIG_IGN);
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit none = {0, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &none);
  }
  ~FullDisk() { setrlimit(RLIMIT_FSIZE, &before_); }

 private:
  rlimit before_;
};

class QueueTest : public testing::Test {
 protected:
  QueueTest() { Restart(); }

  void Restart() {
    queue_.reset();
    queue_.emplace(JobStore::Open(scratch_.path()).value(), limits_);
    ASSERT_OK(queue_->Recover());
  }

  absl::StatusOr<Job> TrySubmit(const std::string& output, int priority = 0,
                                const std::string& request_id = "") {
    v1::SubmitJobRequest request;
    request.mutable_spec()->set_output_dir(output);
    request.set_priority(priority);
    request.set_request_id(request_id);
    return queue_->Submit({}, request, [&](const std::string&) { return request.spec(); });
  }

  std::string Submit(const std::string& output, int priority = 0) {
    return TrySubmit(output, priority).value().id();
  }

  // Runs a job for each body, and notes their output folders in `ran_`.
  absl::Status Run(const std::vector<Body>& bodies) {
    std::atomic<size_t> done = 0;
    const auto runner = [&](const Job& job, JobControl& control) {
      ran_.push_back(job.spec().output_dir());
      absl::Status status = Catching([&] { return bodies[done](control); });
      ++done;
      return status;
    };
    absl::Status status = queue_->Run(runner, [&] { return done == bodies.size(); });
    Restart();
    return status;
  }

  // Goes on from the state folder as it is in the middle of `body`, which is what a kill leaves.
  void KillAfter(const std::function<void(JobControl&)>& body) {
    const Scratch copy;
    ASSERT_OK(Run({[&](JobControl& control) {
      body(control);
      fs::copy(scratch_.path(), copy.path());
      return absl::OkStatus();
    }}));
    queue_.reset();
    fs::remove_all(scratch_.path());
    fs::copy(copy.path(), scratch_.path());
    Restart();
  }

  Job Get(const std::string& id) { return queue_->Get(id).value(); }

  std::vector<v1::WatchJobResponse> Events(const std::string& id, int64_t after = 0) {
    return queue_->Await(id, after, Job::STATE_UNSPECIFIED, {}).value().events;
  }

  const Body succeed_ = [](JobControl&) { return absl::OkStatus(); };
  const Scratch scratch_;
  JobLimits limits_ = {.unfinished_jobs = 4, .crashes = 2, .concurrent_jobs = 1};
  std::optional<JobQueue> queue_;
  std::vector<std::string> ran_;
};

TEST_F(QueueTest, RunsByPriorityAndThenInOrderOfSubmission) {
  Submit("/a");
  Submit("/b", -1);
  Submit("/c", 5);
  Submit("/d");
  Restart();
  ASSERT_OK(Run({succeed_, succeed_, succeed_, succeed_}));
  EXPECT_THAT(ran_, ElementsAre("/c", "/a", "/d", "/b"));
}

TEST_F(QueueTest, ARepeatedRequestGivesTheFirstJobEvenWhenTheQueueIsFull) {
  const std::string id = TrySubmit("/a", 0, "once")->id();
  for (const char* output : {"/b", "/c", "/d"}) Submit(output);
  Restart();
  EXPECT_EQ(TrySubmit("/a", 0, "once").value().id(), id);
  EXPECT_TRUE(absl::IsAlreadyExists(TrySubmit("/other", 0, "once").status()));
  EXPECT_TRUE(absl::IsResourceExhausted(TrySubmit("/e").status()));
  ASSERT_OK(queue_->Cancel(id));
  EXPECT_OK(TrySubmit("/e"));
  EXPECT_TRUE(absl::IsResourceExhausted(queue_->Resume(id).status()));
}

TEST_F(QueueTest, AFailingJobKeepsItsErrorAndTheNextOneRuns) {
  const std::string refused = Submit("/a");
  const std::string thrown = Submit("/b");
  const std::string fine = Submit("/c");
  std::atomic<int> started = 0;
  const auto runner = [&](const Job&, JobControl&) {
    if (++started == 2) throw std::runtime_error("out of memory");
    return started == 1 ? InputError("row 3: \xff") : absl::OkStatus();
  };
  ASSERT_OK(queue_->Run(runner, [&] { return started == 3; }));
  EXPECT_EQ(Get(refused).state(), Job::FAILED);
  EXPECT_EQ(Get(refused).error(), "row 3: \uFFFD");
  EXPECT_EQ(Get(refused).error_code(), 3);
  EXPECT_EQ(Get(thrown).error(), "out of memory");
  EXPECT_EQ(Get(fine).state(), Job::SUCCEEDED);
  EXPECT_THAT(queue_->Cancel(fine), IsInputError("has succeeded, so it cannot be cancelled"));
  EXPECT_EQ(queue_->Resume(refused)->error(), "");
}

TEST_F(QueueTest, ARunningJobStopsForAPauseOrACancelAndCanGoOn) {
  const std::string id = Submit("/a");
  for (const auto& [request, state] :
       {std::pair(&JobQueue::Pause, Job::PAUSED), std::pair(&JobQueue::Cancel, Job::CANCELLED)}) {
    ASSERT_OK(Run({[&, request = request](JobControl& control) {
      EXPECT_FALSE(control.stop_requested());
      EXPECT_OK(std::invoke(request, *queue_, id));
      EXPECT_TRUE(control.stop_requested());
      return absl::CancelledError();
    }}));
    EXPECT_EQ(Get(id).state(), state);
    EXPECT_EQ(std::invoke(request, *queue_, id)->state(), state);
    EXPECT_EQ(queue_->Resume(id)->state(), Job::QUEUED);
  }
  ASSERT_OK(Run({succeed_}));
  EXPECT_EQ(Get(id).attempts(), 3);
}

TEST_F(QueueTest, AResumeThatOvertakesAPauseLeavesTheJobRunning) {
  const std::string id = Submit("/a");
  Submit("/b");
  const Body change_of_mind = [&](JobControl&) {
    EXPECT_OK(queue_->Pause(id));
    EXPECT_OK(queue_->Resume(id));
    return absl::CancelledError();
  };
  ASSERT_OK(Run({change_of_mind, succeed_}));
  EXPECT_THAT(ran_, ElementsAre("/a", "/a"));
}

TEST_F(QueueTest, AJobThatTheServiceStoppedUnderGoesFirstAndNeverFailsForIt) {
  const std::string id = Submit("/a");
  for (const char* urgent : {"/b", "/c", "/d"}) {
    ASSERT_OK(Run({[&](JobControl& control) {
      Submit(urgent, 9);
      queue_->Stop();
      EXPECT_TRUE(control.stop_requested());
      return absl::CancelledError();
    }}));
  }
  EXPECT_THAT(ran_, ElementsAre("/a", "/a", "/a"));
  EXPECT_EQ(Get(id).state(), Job::QUEUED);
}

TEST_F(QueueTest, ABrokenClusterEndsTheServiceAndKeepsTheJob) {
  const std::string id = Submit("/a");
  const Body lose_rank = [](JobControl&) { return absl::AbortedError("rank 1 is gone"); };
  EXPECT_EQ(Run({lose_rank, succeed_}), absl::AbortedError("rank 1 is gone"));
  EXPECT_EQ(Get(id).state(), Job::QUEUED);
  EXPECT_FALSE(Run({lose_rank, succeed_}).ok());
  EXPECT_EQ(Get(id).state(), Job::FAILED);
  EXPECT_THAT(Get(id).error(), HasSubstr("rank 1 is gone"));
}

TEST_F(QueueTest, AJobThatKeepsKillingTheServiceFailsUnlessItMakesProgress) {
  const std::string id = Submit("/a");
  for (int step = 1; step <= 3; ++step) {
    KillAfter([&](JobControl& control) { control.report(Checkpoint(step)); });
    EXPECT_EQ(Get(id).state(), Job::QUEUED);
  }
  KillAfter([](JobControl& control) { control.report(Step(4)); });
  EXPECT_EQ(Get(id).state(), Job::FAILED);
  EXPECT_THAT(Get(id).error(), HasSubstr("died 2 times"));
  EXPECT_EQ(Events(id).size(), 4);
}

TEST_F(QueueTest, AJobIsNotBlamedForTheCrashesOfItsNeighbour) {
  limits_ = {.crashes = 1};
  Restart();
  const std::string innocent = Submit("/a"), guilty = Submit("/b");
  for (int life = 0; life < 2; ++life) {
    std::atomic<bool> crashed = false;
    const auto runner = [&](const Job& job, JobControl&) {
      crashed = crashed || job.id() == guilty;
      while (life == 0 && !crashed) std::this_thread::yield();
      return crashed ? absl::AbortedError("a rank is gone") : absl::OkStatus();
    };
    EXPECT_FALSE(queue_->Run(runner).ok());
    Restart();
  }
  EXPECT_EQ(Get(innocent).state(), Job::SUCCEEDED);
  EXPECT_EQ(Get(guilty).state(), Job::FAILED);
}

TEST_F(QueueTest, AUsersWeightIsDividedAmongTheirRunningJobs) {
  queue_.reset();
  queue_.emplace(JobStore::Open(scratch_.path()).value(), JobLimits(),
                 [](const std::string& name) { return User{.weight = name == "a" ? 2.0 : 1.0}; });
  for (const auto& [user, weight] : {std::pair("a", 1), {"a", 3}, {"b", 5}}) {
    v1::SubmitJobRequest request;
    request.set_weight(weight);
    request.mutable_spec()->set_output_dir(absl::StrCat("/", weight));
    ASSERT_OK(queue_->Submit({user}, request, [&](const std::string&) { return request.spec(); }));
  }
  std::barrier all(3);
  std::array<double, 3> weights = {};
  const auto runner = [&](const Job& job, JobControl& control) {
    all.arrive_and_wait();
    weights[static_cast<int>(job.weight()) / 2] = control.weight();
    all.arrive_and_wait();
    queue_->Stop();
    return absl::OkStatus();
  };
  ASSERT_OK(queue_->Run(runner));
  EXPECT_THAT(weights, ElementsAre(0.5, 1.5, 1));
}

TEST_F(QueueTest, AnAcknowledgedPauseOrCancelOutlivesAKill) {
  const std::string first = Submit("/a");
  const std::string second = Submit("/b");
  KillAfter([&](JobControl&) { EXPECT_OK(queue_->Pause(first)); });
  KillAfter([&](JobControl&) { EXPECT_OK(queue_->Cancel(second)); });
  EXPECT_EQ(Get(first).state(), Job::PAUSED);
  EXPECT_EQ(Get(second).state(), Job::CANCELLED);
}

TEST_F(QueueTest, AnOutputFolderHasOneJobAtATime) {
  const std::string first = Submit("/runs/a");
  for (const char* output : {"/runs/a", "/runs/a/b", "/runs"}) {
    EXPECT_THAT(TrySubmit(output), IsInputError(first)) << output;
  }
  EXPECT_OK(TrySubmit("/runs/ab", -1));
  ASSERT_OK(Run({succeed_}));
  const std::string cancelled = Submit("/runs/a");
  ASSERT_OK(queue_->Cancel(cancelled));
  const std::string longer = Submit("/runs/a");
  EXPECT_THAT(queue_->Resume(cancelled), IsInputError(longer));
  EXPECT_EQ(queue_->ForDownload(first)->spec().output_dir(), "/runs/a");
  ASSERT_OK(Run({succeed_}));
  EXPECT_THAT(queue_->ForDownload(first), IsInputError(longer));
  EXPECT_OK(queue_->ForDownload(longer));
}

TEST_F(QueueTest, EventsAreNumberedAndOnlyTheLastExampleIsKept) {
  const std::string id = Submit("/a");
  ASSERT_OK(Run({[&](JobControl& control) {
    v1::JobEvent event;
    for (const int row : {7, 8}) {
      event.mutable_example()->set_row(row);
      control.report(event);
    }
    control.report(Step(3));
    EXPECT_EQ(Get(id).reward(), 0.75);
    event.set_resumed_from(2);
    control.report(event);
    return absl::OkStatus();
  }}));
  const std::vector<v1::WatchJobResponse> events = Events(id);
  ASSERT_EQ(events.size(), 3);
  EXPECT_EQ(events[0].sequence(), 2);
  EXPECT_EQ(events[0].event().example().row(), 8);
  EXPECT_EQ(Events(id, 3).size(), 1);
  EXPECT_EQ(Get(id).step(), 2);
}

TEST_F(QueueTest, AFullDiskRefusesChangesAndLosesNoEvent) {
  const std::string id = Submit("/a");
  absl::Status submitted, cancelled;
  ASSERT_OK(Run({[&](JobControl& control) {
    {
      const FullDisk full;
      control.report(Step(1));
      submitted = TrySubmit("/b").status();
      cancelled = queue_->Cancel(id).status();
    }
    EXPECT_FALSE(control.stop_requested());
    control.report(Step(2));
    return absl::OkStatus();
  }}));
  EXPECT_TRUE(absl::IsUnavailable(submitted)) << submitted;
  EXPECT_TRUE(absl::IsUnavailable(cancelled)) << cancelled;
  EXPECT_EQ(queue_->List({})->size(), 1);
  EXPECT_EQ(Events(id).size(), 2);
}

TEST(JobStoreTest, RefusesANewerFormatAndADamagedFileAndLeavesThemAlone) {
  const Scratch scratch;
  ASSERT_OK(Database::Open(scratch.path() / "jobs.sqlite")->Run("PRAGMA user_version = 999"));
  EXPECT_THAT(JobStore::Open(scratch.path()), IsInputError("has format 999"));
  const fs::path file = scratch.Write("jobs.sqlite", std::string(5000, 'x'));
  EXPECT_THAT(JobStore::Open(scratch.path()), IsInputError("not a database"));
  EXPECT_EQ(*ReadFile(file), std::string(5000, 'x'));
}

// The fixture is what version 0.1.0 left when it was killed. It must never be made again.
TEST_F(QueueTest, OpensAStoreOfFormat1) {
  queue_.reset();
  scratch_.Write("jobs.sqlite", ReadFile("tests/services/jobs/store_v1/jobs.sqlite").value());
  Restart();
  const std::vector<StoredJob> jobs = queue_->List({}).value();
  std::vector<Job::State> states;
  for (const StoredJob& stored : jobs) states.push_back(stored.job.state());
  ASSERT_THAT(states, ElementsAre(Job::QUEUED, Job::PAUSED, Job::QUEUED, Job::FAILED,  //
                                  Job::SUCCEEDED));
  EXPECT_EQ(jobs[0].job.priority(), 7);
  EXPECT_EQ(jobs[3].job.error(), "row 3 is wrong");
  const Job& first = jobs[4].job;
  EXPECT_EQ(first.request_id(), "first");
  EXPECT_EQ(first.spec().rewards(0).builtin(), "exact_match");
  EXPECT_EQ(Events(first.id()).at(1).event().step().values().at("reward"), 0.5);
  ASSERT_OK(Run({succeed_, succeed_}));
  EXPECT_THAT(ran_, ElementsAre(jobs[2].job.spec().output_dir(), jobs[0].job.spec().output_dir()));
}

TEST(RateLimiterTest, AllowsABurstAndThenTheRateToEachClient) {
  RateLimiter limiter(10);
  const auto allowed = [&](const char* client, double seconds) {
    int count = 0;
    for (int i = 0; i < 100; ++i) count += limiter.Allows(client, absl::Seconds(seconds));
    return count;
  };
  EXPECT_EQ(allowed("a", 100), 20);
  EXPECT_EQ(allowed("b", 100), 20);
  EXPECT_EQ(allowed("a", 100.5), 5);
  EXPECT_EQ(allowed("a", 1000), 20);
}

}  // namespace
}  // namespace cohort
