#include "bench/leader/simulated_worker.h"

#include <ATen/ops/empty.h>
#include <grpcpp/channel.h>

#include "absl/time/clock.h"
#include "cohort/v1/rollout.grpc.pb.h"
#include "job/lora_options.h"
#include "model/lora/adapter.h"
#include "model/policy/model.h"
#include "runtime/base/status.h"
#include "runtime/base/thread_pool.h"
#include "runtime/comm/adapter_link.h"
#include "runtime/device/device.h"
#include "runtime/rpc/channel.h"
#include "runtime/rpc/live_stream.h"

namespace cohort {
namespace {

constexpr int kCapacity = 8;
constexpr int kTokenId = 40'000;  // As most real ids, it takes three bytes.
constexpr int kTextBytesPerToken = 4;

v1::Group Answer(const v1::Assignment& assignment, int version) {
  v1::Group group;
  group.set_id(assignment.id());
  v1::RewardOutcome& outcome = *group.add_rewards();
  const int length = assignment.sampling().max_tokens();
  for (int i = 0; i < assignment.sampling().samples(); ++i) {
    v1::Sample& sample = *group.add_samples();
    sample.mutable_token_ids()->Resize(length, kTokenId);
    sample.mutable_logprobs()->Resize(length, -1);
    sample.set_policy_version(version);
    sample.set_text(std::string(length * kTextBytesPerToken, 'x'));
    outcome.add_scores()->set_value(1);
  }
  return group;
}

class Simulation {
 public:
  using Call = grpc::ClientReaderWriter<v1::WorkerMessage, v1::LeaderMessage>;

  Simulation(Call* call, grpc::ClientContext* context, const ModelFacts& model, double rate)
      : model_(model), rate_(rate), stream_(call, context, absl::Minutes(1), [] {
          v1::WorkerMessage message;
          message.mutable_heartbeat();
          return message;
        }) {}

  absl::Status Serve(const std::string& name) {
    v1::WorkerMessage greeting;
    greeting.mutable_hello()->set_protocol(v1::PROTOCOL_CURRENT);
    greeting.mutable_hello()->set_name(name);
    greeting.mutable_hello()->set_device("cpu");
    stream_.Send(std::move(greeting));
    for (v1::LeaderMessage message; stream_.Read(&message);) {
      if (message.has_end()) return absl::OkStatus();
      RETURN_IF_ERROR(Obey(message));
    }
    return Fault("the learner closed the stream");
  }

 private:
  absl::Status Obey(const v1::LeaderMessage& message) {
    v1::WorkerMessage reply;
    reply.set_run(message.run());
    if (message.has_start()) {
      reply.mutable_ready()->set_fingerprint(model_.fingerprint);
      reply.mutable_ready()->set_capacity(kCapacity);
      stream_.Send(reply);
    } else if (message.has_adapter()) {
      RETURN_IF_ERROR(Receive(message.adapter()));
      reply.set_adapter_received(version_);
      stream_.Send(reply);
    }
    for (const v1::Assignment& assignment : message.assignments().groups()) {
      decoder_.Run([this, reply, assignment, version = version_]() mutable {
        const int tokens = assignment.sampling().samples() * assignment.sampling().max_tokens();
        if (rate_ > 0) absl::SleepFor(absl::Seconds(tokens / rate_));
        *reply.mutable_group() = Answer(assignment, version);
        stream_.Send(std::move(reply));
      });
    }
    return absl::OkStatus();
  }

  absl::Status Receive(const v1::AdapterNotice& notice) {
    if (!notice.ticket().empty()) {
      ASSIGN_OR_RETURN(link_, AcceptLink(notice.ticket()));
    }
    const at::Tensor flat = at::empty({model_.adapter_size}, at::kFloat);
    RETURN_IF_ERROR(link_->Transfer(flat, absl::Seconds(notice.timeout_seconds())));
    if (AdapterChecksum(flat) != notice.checksum()) return Fault("the adapter's checksum is wrong");
    version_ = notice.version();
    return absl::OkStatus();
  }

  const ModelFacts model_;
  const double rate_;
  int version_ = -1;
  std::unique_ptr<AdapterLink> link_;
  LiveStream<v1::LeaderMessage, v1::WorkerMessage> stream_;
  ThreadPool decoder_{1};
};

}  // namespace

absl::StatusOr<ModelFacts> LoadModelFacts(const v1::JobSpec& spec) {
  SetCpuThreads(1);
  ASSIGN_OR_RETURN(
      const auto model,
      Model::Load({.folder = spec.model(), .random_weights = spec.benchmark().random_weights()}));
  return ModelFacts{model->fingerprint,
                    AdapterLayout(model->config, ToLoraConfig(spec.lora())).size()};
}

absl::Status SimulateWorker(const std::string& learner, const std::string& name,
                            const ModelFacts& model, double rate) {
  ASSIGN_OR_RETURN(const std::string token, ReadToken({}));
  ASSIGN_OR_RETURN(const auto channel, MakeChannel(learner, {.token = token}));
  grpc::ClientContext context;
  const auto call = v1::RolloutService::NewStub(channel)->Work(&context);
  absl::Status status = Simulation(call.get(), &context, model, rate).Serve(name);
  context.TryCancel();
  call->Finish();
  return WithContext(status, name);
}

}  // namespace cohort
