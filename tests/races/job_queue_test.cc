#include "services/jobs/job_queue.h"

#include <thread>

#include "services/jobs/job_state.h"
#include "services/jobs/rate_limiter.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

constexpr int kClients = 4;
constexpr int kJobsEach = 3;
constexpr int kSteps = 20;

// Submits jobs, disturbs them, and expects to see each of their steps once.
void Client(JobQueue& queue, int client) {
  for (int i = 0; i < kJobsEach; ++i) {
    v1::SubmitJobRequest request;
    request.mutable_spec()->set_output_dir(absl::StrCat("/", client, "-", i));
    const std::string id =
        queue.Submit({}, request, [&](const std::string&) { return request.spec(); }).value().id();
    int64_t seen = 0;
    for (v1::Job::State state = v1::Job::STATE_UNSPECIFIED; seen < kSteps || !IsFinished(state);) {
      const JobQueue::News news = queue.Await(id, seen, state, absl::Seconds(1)).value();
      for (const auto& update : news.events) ASSERT_EQ(update.event().step().step(), ++seen);
      state = news.job.state();
      ASSERT_NE(state, v1::Job::FAILED);
      if (!news.events.empty() && queue.Pause(id).ok()) queue.Resume(id).IgnoreError();
      EXPECT_OK(queue.List({.max_jobs = 3}));
    }
  }
}

TEST(JobQueueRaceTest, ClientsSeeEveryStepOnceWhileTheyPauseAndResume) {
  const Scratch scratch;
  JobQueue queue(JobStore::Open(scratch.path()).value(), {});
  const auto runner = [&](const v1::Job& job, JobControl& control) {
    for (int step = job.step() + 1; step <= kSteps; ++step) {
      if (control.stop_requested()) return absl::CancelledError();
      v1::JobEvent event;
      event.mutable_step()->set_step(step);
      control.report(event);
      control.charge({});
      EXPECT_LE(control.weight(), 1);
    }
    return absl::OkStatus();
  };
  std::jthread service([&] { EXPECT_OK(queue.Run(runner)); });
  std::vector<std::jthread> clients;
  for (int client = 0; client < kClients; ++client) {
    clients.emplace_back(Client, std::ref(queue), client);
  }
  clients.clear();
  queue.Stop();
  EXPECT_EQ(queue.List({.states = {v1::Job::SUCCEEDED}})->size(), kClients * kJobsEach);
}

TEST(RateLimiterRaceTest, ThreadsShareOneBurst) {
  RateLimiter limiter(100);
  std::atomic<int> allowed = 0;
  std::vector<std::jthread> threads;
  for (int i = 0; i < kClients; ++i) {
    threads.emplace_back([&] {
      for (int call = 0; call < 500; ++call) allowed += limiter.Allows("a", absl::Seconds(9));
    });
  }
  threads.clear();
  EXPECT_EQ(allowed, 200);
}

}  // namespace
}  // namespace cohort
