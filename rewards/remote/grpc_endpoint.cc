#include <grpcpp/channel.h>

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "cohort/v1/reward.grpc.pb.h"
#include "rewards/remote/connect.h"
#include "rewards/remote/endpoint.h"
#include "runtime/base/json.h"
#include "runtime/base/strings.h"
#include "runtime/rpc/channel.h"

namespace cohort {
namespace {

absl::Status Classify(const grpc::Status& status, absl::Duration timeout) {
  const std::string message =
      absl::StrCat(absl::StatusCodeToString(static_cast<absl::StatusCode>(status.error_code())),
                   ": ", status.error_message());
  switch (status.error_code()) {
    case grpc::DEADLINE_EXCEEDED:
      return absl::DeadlineExceededError("no answer within " + absl::FormatDuration(timeout));
    case grpc::UNAVAILABLE:
    case grpc::CANCELLED:
      return absl::UnavailableError(message);
    case grpc::INVALID_ARGUMENT:
    case grpc::FAILED_PRECONDITION:
    case grpc::OUT_OF_RANGE:
      return absl::InvalidArgumentError(message);
    case grpc::UNIMPLEMENTED:
      return absl::FailedPreconditionError("it does not implement cohort.v1.RewardService");
    case grpc::NOT_FOUND:
    case grpc::PERMISSION_DENIED:
    case grpc::UNAUTHENTICATED:
      return absl::FailedPreconditionError(message);
    default:
      return absl::InternalError(message);
  }
}

v1::RewardOutcome ToOutcome(const v1::ScoreResponse& response) {
  v1::RewardOutcome outcome;
  for (const v1::ScoreResponse::Score& given : response.scores()) {
    v1::RewardScore& score = *outcome.add_scores();
    if (!given.error().empty()) {
      score.set_failed(true);
      outcome.set_error(given.error());
    } else if (given.has_value()) {
      score.set_value(given.value());
    }
  }
  *outcome.mutable_metrics() = response.metrics();
  return outcome;
}

class GrpcEndpoint : public Endpoint {
 public:
  GrpcEndpoint(const v1::JobSpec& job, const v1::RewardSpec& spec, const std::string& address)
      : spec_(spec),
        max_steps_(job.max_steps()),
        channel_(Connect(address, spec)),
        stub_(v1::RewardService::NewStub(channel_)) {}

  absl::StatusOr<v1::RewardOutcome> Call(const RewardGroup& group,
                                         absl::Duration timeout) override {
    const v1::ScoreRequest request = ToRequest(group);
    HelpReconnect(*channel_);
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
    if (spec_.has_token()) context.AddMetadata("authorization", "Bearer " + spec_.token());
    {
      absl::MutexLock lock(&mutex_);
      if (cancelled_) return absl::UnavailableError("cancelled");
      calls_.insert(&context);
    }
    v1::ScoreResponse response;
    const grpc::Status status = stub_->Score(&context, request, &response);
    {
      absl::MutexLock lock(&mutex_);
      calls_.erase(&context);
    }
    if (!status.ok()) return Classify(status, timeout);
    return ToOutcome(response);
  }

  void Cancel() override {
    absl::MutexLock lock(&mutex_);
    cancelled_ = true;
    for (grpc::ClientContext* call : calls_) call->TryCancel();
  }

 private:
  v1::ScoreRequest ToRequest(const RewardGroup& group) const {
    const v1::Prompt& prompt = *group.prompt;
    v1::ScoreRequest request;
    request.set_reward(spec_.name());
    request.set_row(prompt.row());
    request.set_prompt(prompt.text());
    request.set_messages_json(prompt.messages_json());
    request.set_columns_json(prompt.columns_json().empty() ? "{}" : prompt.columns_json());
    request.set_prompt_column_json(prompt.prompt_column_json());
    request.set_step(group.step);
    request.set_group(group.id);
    request.set_max_steps(max_steps_);
    const auto is_untagged = [&](const ScoredText& completion) {
      return HasUntaggedThought(group.Sampled(completion));
    };
    const bool as_messages =
        !prompt.messages_json().empty() && std::ranges::any_of(group.completions, is_untagged);
    for (const ScoredText& completion : group.completions) {
      // A function would take such a thought for a part of the answer.
      const ModelAnswer answer = is_untagged(completion) ? ReadAnswer(group.Sampled(completion))
                                                         : ModelAnswer{.text = completion.text};
      v1::ScoreRequest::Completion& sent = *request.add_completions();
      sent.set_text(ToValidUtf8(answer.text));
      sent.mutable_token_ids()->Add(completion.token_ids.begin(), completion.token_ids.end());
      sent.set_truncated(completion.truncated);
      sent.set_messages_json(completion.messages_json);
      sent.set_prompt_messages_json(completion.prompt_messages_json);
      sent.set_sample(completion.sample);
      if (!as_messages || !completion.messages_json.empty()) continue;
      sent.set_messages_json(DumpJson(Json::array({answer.ToMessage()})));
      sent.set_prompt_messages_json(prompt.messages_json());
    }
    if (spec_.send_images()) {
      for (const v1::PromptImage& image : prompt.images()) request.add_images(image.data());
    }
    return request;
  }

  const v1::RewardSpec spec_;
  const int32_t max_steps_;
  const std::shared_ptr<grpc::Channel> channel_;
  const std::unique_ptr<v1::RewardService::Stub> stub_;
  absl::Mutex mutex_;
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
  std::set<grpc::ClientContext*> calls_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<Endpoint> MakeGrpcEndpoint(const v1::JobSpec& job, const v1::RewardSpec& spec,
                                           const std::string& address) {
  return std::make_unique<GrpcEndpoint>(job, spec, address);
}

}  // namespace cohort
