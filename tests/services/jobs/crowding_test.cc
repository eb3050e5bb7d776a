// Jobs of one model that turn out, when they load, not to fit beside each other.

#include "absl/time/clock.h"
#include "runtime/base/status.h"
#include "services/jobs/job_queue.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

using v1::Job;

// A job loads and then runs until it is stopped. Only jobs of one dtype fit together.
class CrowdingTest : public testing::Test {
 protected:
  ~CrowdingTest() override { queue_.Stop(); }

  std::string Submit(const std::string& dtype, int priority = 0) {
    v1::SubmitJobRequest request;
    request.mutable_spec()->set_output_dir(absl::StrCat("/", ++submitted_));
    request.mutable_spec()->set_dtype(dtype);
    request.set_priority(priority);
    return queue_.Submit({}, request, [&](const std::string&) { return request.spec(); })->id();
  }

  void Await(const std::function<bool()>& done) {
    const absl::Time deadline = absl::Now() + absl::Seconds(60);
    while (!done() && absl::Now() < deadline) absl::SleepFor(absl::Milliseconds(1));
    ASSERT_TRUE(done());
  }

  int Count(const std::map<std::string, int>& counts, const std::string& id) {
    const absl::MutexLock lock(&mutex_);
    return counts.contains(id) ? counts.at(id) : 0;
  }
  int Loads(const std::string& id) { return Count(loads_, id); }
  void AwaitLoad(const std::string& id) {
    Await([&] { return Loads(id) > 0; });
  }
  void AwaitRefusals(const std::string& id, int count) {
    Await([&] { return Count(refusals_, id) >= count && queue_.Get(id)->state() == Job::QUEUED; });
  }

  absl::Status Run(const Job& job, JobControl& control) {
    const std::string& dtype = job.spec().dtype();
    // Long enough for the queue to start another job meanwhile, if it would.
    if (dtype == "other") absl::SleepFor(absl::Milliseconds(100));
    {
      const absl::MutexLock lock(&mutex_);
      if (loaded_.size() > loaded_.count(dtype)) {
        ++refusals_[job.id()];
        return NoRoom("other weights");
      }
      loaded_.insert(dtype);
      ++loads_[job.id()];
    }
    control.loaded();
    while (!control.stop_requested()) absl::SleepFor(absl::Milliseconds(1));
    if (dtype == "usual" && job.spec().output_dir() == "/1")
      absl::SleepFor(absl::Milliseconds(300));  // Its checkpoint takes longer than the others'.
    const absl::MutexLock lock(&mutex_);
    loaded_.erase(loaded_.find(dtype));
    return absl::CancelledError("stopped");
  }

  const Scratch scratch_;
  JobQueue queue_{JobStore::Open(scratch_.path()).value(), {.concurrent_jobs = 4}};
  int submitted_ = 0;
  absl::Mutex mutex_;
  std::multiset<std::string> loaded_;
  std::map<std::string, int> loads_, refusals_;
  const JobRunner runner_ = std::bind_front(&CrowdingTest::Run, this);
  std::jthread thread_{[this] { EXPECT_OK(queue_.Run(runner_)); }};
};

TEST_F(CrowdingTest, ThoseBehindAJobThatFoundNoRoomWaitWhileItTriesAgain) {
  const std::string first = Submit("usual"), second = Submit("usual");
  AwaitLoad(first);
  AwaitLoad(second);
  const std::string odd = Submit("other");
  AwaitRefusals(odd, 1);
  const std::string later = Submit("usual");
  ASSERT_OK(queue_.Cancel(first));
  AwaitRefusals(odd, 2);
  ASSERT_EQ(Loads(later), 0);
  ASSERT_OK(queue_.Cancel(second));
  AwaitLoad(odd);
  EXPECT_EQ(Loads(later), 0);
  ASSERT_OK(queue_.Cancel(odd));
  AwaitLoad(later);
}

TEST_F(CrowdingTest, JobsMakeWayOnce) {
  const std::string low[] = {Submit("usual"), Submit("usual"), Submit("usual")};
  for (const std::string& id : low) AwaitLoad(id);
  const std::string urgent = Submit("other", /*priority=*/1);
  AwaitLoad(urgent);
  EXPECT_EQ(Count(refusals_, urgent), 1);
  for (const std::string& id : low) EXPECT_EQ(Loads(id), 1);
  ASSERT_OK(queue_.Cancel(urgent));
  for (const std::string& id : low) Await([&] { return Loads(id) == 2; });
}

}  // namespace
}  // namespace cohort
