#include "runtime/comm/adapter_link.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include <future>

#include "tests/support/testing.h"

namespace cohort {
namespace {

using testing::HasSubstr;

constexpr char kLoopback[] = "127.0.0.1";
constexpr absl::Duration kAmple = absl::Minutes(2);

struct Pair {
  explicit Pair(const std::string& transport)
      : offer(OfferLink(transport, kLoopback).value()),
        receiver(AcceptLink(offer.ticket).value()) {}

  bool Carries(int first_value) const {
    const at::Tensor sent = at::arange(first_value, first_value + 1000, at::kFloat);
    const at::Tensor received = at::zeros({1000}, at::kFloat);
    auto sending = std::async([&] { return offer.link->Transfer(sent, kAmple); });
    EXPECT_OK(receiver->Transfer(received, kAmple));
    EXPECT_OK(sending.get());
    return received.equal(sent);
  }

  LinkOffer offer;
  std::unique_ptr<AdapterLink> receiver;
};

TEST(AdapterLink, TheLossOfOneLeavesTheOthersWorking) {
  const Pair kept("tcp");
  Pair lost("tcp");
  EXPECT_TRUE(kept.Carries(1));
  EXPECT_TRUE(lost.Carries(2));
  lost.offer.link.reset();
  EXPECT_FALSE(lost.receiver->Transfer(at::zeros({1000}, at::kFloat), kAmple).ok());
  EXPECT_TRUE(kept.Carries(3));
  EXPECT_TRUE(Pair("tcp").Carries(4));
}

TEST(AdapterLink, ASenderThatIsGoneBeforeTheFirstTransferIsNotWaitedFor) {
  Pair pair("tcp");
  pair.offer.link.reset();
  const absl::Status status = pair.receiver->Transfer(at::zeros({1}, at::kFloat), kAmple);
  EXPECT_THAT(std::string(status.message()), HasSubstr("Connection refused"));
}

TEST(AdapterLink, APeerWithoutTheSecretGetsNothingAndSpoilsNothing) {
  const Pair pair("tcp");
  std::string guess = pair.offer.ticket;
  guess.back() = guess.back() == '0' ? '1' : '0';
  const at::Tensor sent = at::arange(1, 9, at::kFloat), received = at::zeros({8}, at::kFloat);
  auto sending = std::async([&] { return pair.offer.link->Transfer(sent, kAmple); });
  EXPECT_FALSE(AcceptLink(guess).value()->Transfer(received, kAmple).ok());
  EXPECT_FALSE(received.any().item<bool>());
  EXPECT_OK(pair.receiver->Transfer(received, kAmple));
  EXPECT_OK(sending.get());
  EXPECT_TRUE(received.equal(sent));
}

TEST(AdapterLink, APeerThatNeverSpeaksCostsOnlyTheDeadline) {
  const at::Tensor flat = at::zeros({1}, at::kFloat);
  const absl::Duration brief = absl::Milliseconds(50);
  EXPECT_THAT(Pair("tcp").offer.link->Transfer(flat, brief).ToString(), HasSubstr("timed out"));
  EXPECT_THAT(Pair("tcp").receiver->Transfer(flat, brief).ToString(), HasSubstr("timed out"));
}

}  // namespace
}  // namespace cohort
