#include "rollout/chat/chat_model.h"

#include <algorithm>
#include <random>
#include <thread>

#include "data/model_input/model_input.h"
#include "job/choice_settings.h"
#include "job/device/job_device.h"
#include "job/lora_options.h"
#include "kernels/cpu/instructions.h"
#include "model/hub/hub.h"
#include "model/lora/peft.h"
#include "rollout/engine/engine.h"
#include "rollout/episodes/transcript.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "runtime/device/device.h"

namespace cohort {
namespace {

class EngineChatModel : public ChatModel {
 public:
  EngineChatModel(JobDevice::Loaded loaded, v1::JobSpec job, PromptBuilder builder,
                  at::Tensor adapter)
      : model_(std::move(loaded.model)),
        job_(std::move(job)),
        builder_(std::move(builder)),
        syntax_(builder_.call_syntax()),
        decoder_([this, plan = loaded.plan, adapter = std::move(adapter)] {
          const absl::Status status = Catching([&] { return Decode(plan, adapter); });
          const absl::MutexLock lock(&mutex_);
          health_ = status;
        }) {}

  ~EngineChatModel() override {
    const absl::MutexLock lock(&mutex_);
    closing_ = true;
  }

  absl::StatusOr<Pending> Accept(ChatRequest request) override {
    if (SurelyExceeds(request, job_.max_completion_length())) {
      return InputError("the prompt is far too long for a context of ",
                        WithCommas(job_.max_completion_length()));
    }
    ASSIGN_OR_RETURN(v1::Prompt prompt, BuildPrompt(request));
    const int room = job_.max_completion_length() - prompt.token_ids_size();
    if (room <= 0) {
      return InputError("the prompt has ", WithCommas(prompt.token_ids_size()),
                        " tokens, which leaves no room in a context of ",
                        WithCommas(job_.max_completion_length()));
    }
    request.stop_strings.insert(request.stop_strings.end(), job_.stop_strings().begin(),
                                job_.stop_strings().end());
    request.max_tokens = request.max_tokens > 0 ? std::min(request.max_tokens, room) : room;
    return Pending([this, request = std::move(request),
                    prompt = std::move(prompt)](const OnProgress& on_progress) {
      return Answer(request, prompt, on_progress);
    });
  }

  uint64_t base_fingerprint() const override { return model_->fingerprint; }

  absl::Status health() const override {
    const absl::MutexLock lock(&mutex_);
    return health_;
  }

 private:
  // An answer under way, guarded by the model's lock.
  struct Draft {
    std::vector<int32_t> tokens;
    bool wanted = true;
    std::optional<v1::Sample> result;
  };

  absl::StatusOr<v1::Prompt> BuildPrompt(const ChatRequest& request) const {
    if (request.text)
      return builder_.Build({.text = *request.text, .columns = Json::object()}, {},
                            PromptBuilder::Images::kLoad);
    Chat chat = request.chat;
    const std::string& system = job_.dataset().system_prompt();
    if (!system.empty() && chat.messages.at(0).at("role") != "system")
      chat.messages.insert(chat.messages.begin(), Json{{"role", "system"}, {"content", system}});
    Transcript transcript(builder_, *model_->tokenizer, syntax_, Json::object());
    ASSIGN_OR_RETURN(Transcript::Input input, transcript.Read(chat));
    return std::move(input.path);
  }

  std::shared_ptr<Draft> Submit(Engine::Request request) {
    auto draft = std::make_shared<Draft>();
    request.on_token = [this, draft](int32_t token) {
      const absl::MutexLock lock(&mutex_);
      draft->tokens.push_back(token);
      return draft->wanted;
    };
    const absl::MutexLock lock(&mutex_);
    request.id = ++last_id_;
    drafts_[request.id] = draft;
    queue_.push_back(std::move(request));
    return draft;
  }

  absl::StatusOr<ChatAnswer> Answer(const ChatRequest& request, const v1::Prompt& prompt,
                                    const OnProgress& on_progress) {
    const Turn turn(*model_, syntax_, request.chat.tools, request, prompt);
    uint64_t key = request.seed.value_or(std::random_device()());
    const auto draw =
        [&](const v1::Prompt& input, int max_tokens,
            const std::vector<std::string>& stop_strings) -> absl::StatusOr<v1::Sample> {
      if (!on_progress({})) return GivenUp();
      Engine::Request sampled = {.random_key = std::exchange(key, Derive(key, 1)),
                                 .stop_strings = stop_strings};
      ASSIGN_OR_RETURN(sampled.prompt, ToModelPrompt(input, *model_));
      sampled.sampling.set_samples(1);
      sampled.sampling.set_max_tokens(max_tokens);
      sampled.sampling.set_temperature(request.temperature.value_or(job_.temperature()));
      sampled.sampling.set_top_p(request.top_p.value_or(job_.top_p()));
      sampled.sampling.set_top_k(request.top_k.value_or(job_.top_k()));
      return Follow(*Submit(std::move(sampled)), turn, on_progress);
    };
    return turn.Take(request.max_tokens, draw);
  }

  static absl::Status GivenUp() { return absl::CancelledError("the answer was given up"); }

  absl::StatusOr<v1::Sample> Follow(Draft& draft, const Turn& turn, const OnProgress& on_progress) {
    Draft seen;
    const auto has_news = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return !health_.ok() || draft.result || draft.tokens.size() > seen.tokens.size();
    };
    do {
      const absl::MutexLock lock(&mutex_);
      mutex_.AwaitWithTimeout(absl::Condition(&has_news), absl::Milliseconds(100));
      if (!health_.ok()) return Fault(health_.message());
      if (draft.result) return *draft.result;
      seen = draft;
    } while (on_progress(turn.Settled(seen.tokens)));
    const absl::MutexLock lock(&mutex_);
    draft.wanted = false;
    return GivenUp();
  }

  // Those that have started end at their next token.
  void WithdrawUnwanted(Engine& engine) {
    const absl::MutexLock lock(&mutex_);
    for (const uint64_t id : engine.scheduler().Unstarted()) {
      if (drafts_.at(id)->wanted) continue;
      engine.Withdraw(id);
      drafts_.erase(id);
    }
  }

  absl::Status Decode(const MemoryPlan& plan, const at::Tensor& adapter) {
    UseDeviceWithOwnStream(model_->device());
    Engine engine(model_, plan);
    engine.AddJob(/*job=*/0, job_);
    engine.SetAdapter(/*job=*/0, adapter.to(model_->device()), /*version=*/0);
    const auto woken = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return closing_ || !queue_.empty() || engine.scheduler().has_work();
    };
    while (true) {
      std::vector<Engine::Request> requests;
      {
        const absl::MutexLock lock(&mutex_, absl::Condition(&woken));
        if (closing_) return absl::OkStatus();
        std::swap(requests, queue_);
      }
      for (Engine::Request& request : requests) RETURN_IF_ERROR(engine.Add(std::move(request)));
      WithdrawUnwanted(engine);
      const auto [ended, faults] = engine.Step();
      if (!faults.empty()) return faults.begin()->second;
      const absl::MutexLock lock(&mutex_);
      for (const v1::Group& group : ended)
        drafts_.extract(group.id()).mapped()->result = group.samples(0);
    }
  }

  const std::shared_ptr<const Model> model_;
  const v1::JobSpec job_;
  const PromptBuilder builder_;
  const CallSyntax syntax_;
  mutable absl::Mutex mutex_;
  absl::Status health_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Engine::Request> queue_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, std::shared_ptr<Draft>> drafts_ ABSL_GUARDED_BY(mutex_);
  std::jthread decoder_;  // Last, since it uses the rest.
};

}  // namespace

absl::StatusOr<std::unique_ptr<ChatModel>> ChatModel::Load(JobDevice& device, v1::JobSpec job,
                                                           int max_context,
                                                           const std::function<bool()>& cancelled) {
  ResolveDtype(job, device.device().is_cuda() || kernels::cpu::GetInstructions().bfloat16);
  ASSIGN_OR_RETURN(const ModelFolder folder,
                   FindModel(job.model(), {job.model_revision(), /*weights=*/false, cancelled}));
  ASSIGN_OR_RETURN(const ModelConfig config, LoadModelConfig(folder.path));
  const std::string adapter_folder = job.lora().init_from();
  ASSIGN_OR_RETURN(const LoraConfig lora, InspectPeftAdapter(adapter_folder, config));
  job.mutable_lora()->MergeFrom(ToLoraSpec(lora));
  ASSIGN_OR_RETURN(at::Tensor adapter,
                   ReadPeftAdapter(adapter_folder, AdapterLayout(config, lora)));
  ASSIGN_OR_RETURN(
      PromptBuilder builder,
      PromptBuilder::Create(job, /*max_completion_length=*/1, folder.path, {}, std::time(nullptr)));

  // Either the prompt or the answer may take nearly all of the context.
  const int context =
      config.max_positions > 0 ? std::min(max_context, config.max_positions) : max_context;
  job.set_max_completion_length(context);
  job.set_prompts_per_step(kMostAtOnce);
  job.set_num_generations(1);
  job.set_max_staleness(0);
  job.set_routing_replay(false);
  v1::StartRollout start;
  *start.mutable_spec() = job;
  v1::RowSizes& sizes = *start.mutable_rows();
  sizes.set_longest_prompt(context);
  sizes.set_mean_prompt(context / 8.0);
  sizes.set_largest_image(static_cast<int>(std::min<int64_t>(context, builder.MostImageTokens())));
  sizes.set_most_image_tokens(builder.takes_images() ? context : 0);
  ASSIGN_OR_RETURN(JobDevice::Loaded loaded, device.LoadForWorker(/*job=*/0, start, cancelled));
  return std::make_unique<EngineChatModel>(std::move(loaded), std::move(job), std::move(builder),
                                           std::move(adapter));
}

}  // namespace cohort
