#include "rewards/scorer.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <future>

#include "rewards/remote/balancer.h"
#include "rewards/reward_servers.h"
#include "rewards/spec/reward_spec.h"
#include "tests/rewards/scoring.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

// A loopback port that takes connections and never answers.
class SilentServer {
 public:
  SilentServer() {
    sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(address);
    auto* const generic = reinterpret_cast<sockaddr*>(&address);
    COHORT_CHECK(::bind(fd_, generic, size) == 0 && ::listen(fd_, 16) == 0 &&
                 ::getsockname(fd_, generic, &size) == 0);
    address_ = absl::StrCat("127.0.0.1:", ntohs(address.sin_port));
  }
  ~SilentServer() { ::close(fd_); }

  bool HasCaller(int wait_ms) const {
    pollfd waiter = {.fd = fd_, .events = POLLIN};
    return ::poll(&waiter, 1, wait_ms) == 1;
  }

  // One for each protocol, which would wait for a day.
  std::vector<v1::JobSpec> Jobs() const {
    const std::string rest = "' timeout_seconds: 86400 max_retries: 100 }";
    return {JobFrom("rewards { grpc: '" + address_ + rest),
            JobFrom("rewards { http: 'http://" + address_ + rest)};
  }

 private:
  const int fd_ = ::socket(AF_INET, SOCK_STREAM, 0);
  std::string address_;
};

TEST(NormalizeRewards, FillsInUniqueNamesAndIsIdempotent) {
  v1::JobSpec job = JobFrom(R"(
      rewards { builtin: "exact_match" }
      rewards { builtin: "length_penalty" name: "exact_match" weight: 0 }
      rewards { python: "/a:b/rewards.py:mine" }
      rewards { grpc: "a:1, [::1]:2" })");
  ASSERT_OK(NormalizeRewards(job));
  EXPECT_EQ(job.rewards(0).name(), "exact_match_2");
  EXPECT_EQ(job.rewards(0).column(), "answer");
  EXPECT_EQ(job.rewards(0).weight(), 1);
  EXPECT_EQ(job.rewards(1).weight(), 0);
  EXPECT_EQ(job.rewards(1).soft_punish_cache(), 20);
  EXPECT_EQ(job.rewards(2).name(), "mine");
  EXPECT_EQ(job.rewards(3).grpc(), "a:1,[::1]:2");
  const std::string once = job.DebugString();
  ASSERT_OK(NormalizeRewards(job));
  EXPECT_EQ(job.DebugString(), once);
}

TEST(NormalizeRewards, SaysWhatIsWrong) {
  const std::pair<const char*, const char*> cases[] = {
      {"rewards {}", "rewards[0]: give one of"},
      {"rewards { builtin: 'exact' }", "Choose from exact_match"},
      {"rewards { builtin: 'regex' }", "needs a pattern"},
      {"rewards { builtin: 'regex' pattern: '(?=a)' }", "look-around"},
      {"rewards { builtin: 'random' column: 'a' }", "column means nothing to the built-in random"},
      {"rewards { builtin: 'random' weight: nan }", "finite"},
      {"rewards { builtin: 'random' name: 'a/b' }", "name must be"},
      {"rewards { builtin: 'length_penalty' soft_punish_cache: 101 }", "from 1 to 100"},
      {"rewards { grpc: 'a:1' name: 'x' } rewards { grpc: 'a:2' name: 'x' }",
       "rewards[1]: another"},
      {"rewards { python: 'rewards.py' }", "file.py:function"},
      {"rewards { grpc: 'unix:/tmp/a:1' }", "HOST:PORT"},
      {"rewards { grpc: 'a:1,' }", "HOST:PORT"},
      {"rewards { grpc: 'a:1' timeout_seconds: nan }", "timeout_seconds"},
      {"rewards { grpc: 'a:1' token: 'secret' }", "Use token_env"},
      {"rewards { grpc: 'a:1' token_env: 'HF_TOKEN' }", "starts with COHORT_REWARD_TOKEN"},
      {"rewards { http: 'file:///a' }", "no URL"},
      {"rewards { http: 'http://me:secret@a/' }", "password"},
  };
  for (const auto& [text, message] : cases) {
    v1::JobSpec job = JobFrom(text);
    EXPECT_THAT(NormalizeRewards(job), IsInputError(message)) << text;
  }
}

TEST(Balancer, PrefersTheLeastBusyAndRestsOneThatFailed) {
  const absl::Time now = absl::UnixEpoch();
  Balancer balancer(3);
  for (const int address : {0, 1, 2}) EXPECT_EQ(balancer.Begin(now), address);
  balancer.End(1, true, now);
  balancer.End(0, false, now);
  for (const int address : {1, 2, 1}) EXPECT_EQ(balancer.Begin(now), address);

  const absl::Time later = now + absl::Seconds(2);
  EXPECT_EQ(balancer.Begin(later), 0);
  EXPECT_NE(balancer.Begin(later), 0);  // Its trial call is still under way.
  balancer.End(0, true, later);
  EXPECT_EQ(balancer.Begin(later), 0);
}

TEST(Backoff, DoublesUpToALimitWithJitter) {
  EXPECT_EQ(Backoff(0, 0), absl::Milliseconds(250));
  EXPECT_EQ(Backoff(2, 0.5), absl::Seconds(2));
  EXPECT_EQ(Backoff(99, 0.5), absl::Seconds(15));
}

TEST(Scorer, GivesEachGroupItsOutcomesInTheJobsOrder) {
  const auto scorer = Scorer::Create(JobFrom(R"(
      rewards { builtin: "exact_match" }
      rewards { builtin: "regex" pattern: "x" }
      rewards { builtin: "exact_match" column: "absent" name: "other" })"));
  ASSERT_OK(scorer);
  std::vector<std::promise<std::vector<v1::RewardOutcome>>> results(100);
  for (int i = 0; i < results.size(); ++i) {
    const auto prompt = std::make_shared<v1::Prompt>();
    prompt->set_columns_json(absl::StrCat("{\"answer\": ", i, "}"));
    (*scorer)->Score(prompt, {{"x"}, {absl::StrCat(i)}},
                     [&results, i](auto outcomes) { results[i].set_value(std::move(outcomes)); });
  }
  for (auto& result : results) {
    const std::vector<v1::RewardOutcome> outcomes = result.get_future().get();
    ASSERT_EQ(outcomes.size(), 3);
    EXPECT_EQ(outcomes[0].scores(0).value(), 0);
    EXPECT_EQ(outcomes[0].scores(1).value(), 1);
    EXPECT_EQ(outcomes[1].scores(0).value(), 1);
    EXPECT_TRUE(outcomes[2].scores(1).failed());
    EXPECT_FALSE(outcomes[2].scores(1).has_value());
    EXPECT_THAT(outcomes[2].error(), testing::StartsWith("reward other: the row has no column"));
  }
}

TEST(Scorer, EndsWithoutWaitingForASilentServer) {
  for (const int protocol : {0, 1}) {
    const SilentServer server;
    std::atomic<int> finished = 0;
    auto scorer = Scorer::Create(server.Jobs()[protocol]).value();
    for (int i = 0; i < 40; ++i) {
      scorer->Score(std::make_shared<v1::Prompt>(), {{"a"}}, [&](auto) { ++finished; });
    }
    ASSERT_TRUE(server.HasCaller(/*wait_ms=*/60'000));
    scorer.reset();
    EXPECT_EQ(finished, 0);
  }
}

TEST(RewardServers, AProbeCanBeCancelled) {
  for (const int protocol : {0, 1}) {
    const SilentServer server;
    const auto servers = RewardServers::Start(server.Jobs()[protocol],
                                              {.cancelled = [&] { return server.HasCaller(0); }});
    EXPECT_TRUE(absl::IsCancelled(servers.status())) << servers.status();
  }
}

}  // namespace
}  // namespace cohort
