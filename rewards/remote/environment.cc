#include "rewards/remote/environment.h"

#include <grpcpp/channel.h>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "cohort/v1/environment.grpc.pb.h"
#include "rewards/remote/balancer.h"
#include "rewards/remote/connect.h"
#include "rewards/spec/episode_spec.h"
#include "runtime/base/status.h"
#include "runtime/rpc/channel.h"

namespace cohort {

class Environment::GrpcStream : public Stream {
 public:
  explicit GrpcStream(Environment& owner)
      : owner_(owner), stub_(v1::EnvironmentService::NewStub(owner.channel_)) {
    owner.Authorize(context_);
  }

  ~GrpcStream() override {
    if (call_ == nullptr || !ended_.ok()) return;
    owner_.SetDeadline(&context_, absl::Now() + absl::Seconds(1));
    call_->WritesDone();
    Finish();
    owner_.SetDeadline(&context_, absl::InfiniteFuture());
  }

  absl::StatusOr<v1::PlayResponse> Ask(const v1::PlayRequest& request) override {
    RETURN_IF_ERROR(ended_);
    const absl::Duration timeout = absl::Seconds(owner_.spec_.timeout_seconds());
    const absl::Time deadline = absl::Now() + timeout;
    owner_.SetDeadline(&context_, deadline);
    const absl::Cleanup unwatch = [this] { owner_.SetDeadline(&context_, absl::InfiniteFuture()); };
    if (call_ == nullptr) {
      HelpReconnect(*owner_.channel_);
      call_ = stub_->Play(&context_);
    }
    if (v1::PlayResponse response; call_->Write(request) && call_->Read(&response)) return response;

    const grpc::Status status = Finish();
    const bool is_late = absl::Now() >= deadline;
    const bool is_lost = !is_late && (status.error_code() == grpc::UNAVAILABLE ||
                                      status.error_code() == grpc::CANCELLED);
    std::string cause =
        status.ok() ? "the server ended the episode without an answer" : status.error_message();
    if (is_late) cause = "no answer within " + absl::FormatDuration(timeout);
    if (is_late && request.has_reset())
      cause +=
          " to a reset. If it cannot hold all episodes at once, set environment.max_concurrency.";
    ended_ = {is_lost ? absl::StatusCode::kUnavailable : absl::StatusCode::kAborted,
              Quote("the environment", cause)};
    return ended_;
  }

 private:
  grpc::Status Finish() {
    for (v1::PlayResponse unread; call_->Read(&unread);) {
    }
    return call_->Finish();
  }

  Environment& owner_;
  const std::unique_ptr<v1::EnvironmentService::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::PlayRequest, v1::PlayResponse>> call_;
  absl::Status ended_;
};

Environment::Environment(const v1::EnvironmentSpec& spec)
    : spec_(spec), channel_(Connect(spec.grpc(), ServerOf(spec))), watcher_([this] { Watch(); }) {}

Environment::~Environment() {
  absl::MutexLock lock(&mutex_);
  closing_ = true;
}

void Environment::Authorize(grpc::ClientContext& context) const {
  if (spec_.has_token()) context.AddMetadata("authorization", "Bearer " + spec_.token());
}

absl::StatusOr<v1::DescribeResponse> Environment::Describe(const std::function<bool()>& cancelled) {
  constexpr int kRetries = 4;
  for (int retry = 0; !cancelled(); ++retry) {
    HelpReconnect(*channel_);
    grpc::ClientContext context;
    Authorize(context);
    context.set_deadline(absl::ToChronoTime(absl::Now() + absl::Seconds(10)));
    v1::DescribeResponse response;
    const grpc::Status status =
        v1::EnvironmentService::NewStub(channel_)->Describe(&context, {}, &response);
    if (status.ok()) return response;
    const std::string cause =
        Quote(spec_.grpc(), status.error_code() == grpc::UNIMPLEMENTED
                                ? "it does not implement cohort.v1.EnvironmentService"
                                : status.error_message());
    if (status.error_code() != grpc::UNAVAILABLE && status.error_code() != grpc::DEADLINE_EXCEEDED)
      return InputError(cause);
    if (retry == kRetries)
      return Fault("cannot reach ", cause, ". Start the server, or correct its address.");
    absl::SleepFor(Backoff(retry, /*jitter=*/0));
  }
  return absl::CancelledError("stopped");
}

std::unique_ptr<Environment::Stream> Environment::Open() {
  return std::make_unique<GrpcStream>(*this);
}

void Environment::Cancel() {
  absl::MutexLock lock(&mutex_);
  cancelled_ = true;
}

void Environment::SetDeadline(grpc::ClientContext* stream, absl::Time deadline) {
  absl::MutexLock lock(&mutex_);
  deadlines_[stream] = deadline;
  if (deadline == absl::InfiniteFuture()) deadlines_.erase(stream);
}

void Environment::Watch() {
  absl::MutexLock lock(&mutex_);
  while (!mutex_.AwaitWithTimeout(absl::Condition(&closing_), absl::Milliseconds(50))) {
    const absl::Time now = absl::Now();
    for (const auto& [stream, deadline] : deadlines_) {
      if (cancelled_ || now >= deadline) stream->TryCancel();
    }
  }
}

}  // namespace cohort
