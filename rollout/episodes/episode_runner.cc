#include "rollout/episodes/episode_runner.h"

#include <algorithm>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "data/token_path.h"
#include "rollout/episodes/episode.h"
#include "runtime/base/hash.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

// How often a group is played again without learning which episode is at fault.
constexpr int kMostBlindRetries = 4;

// Plays a group until none of its episodes is lost. One that has failed is not played again.
class GroupPlay {
 public:
  GroupPlay(EpisodeContext& context, Scorer& scorer, const v1::Assignment& assignment)
      : context_(context),
        scorer_(scorer),
        assignment_(assignment),
        episodes_(assignment.sampling().samples()) {}

  absl::StatusOr<v1::Group> Run() {
    for (int attempt = 0, blind = 0;; ++attempt) {
      const int64_t failed_before = Count(IsFailure);
      RETURN_IF_ERROR(Attempt(/*again=*/attempt > 0));
      if (Count(absl::IsUnavailable) == 0) break;
      if (Count(IsFailure) > failed_before) continue;
      if (++blind > kMostBlindRetries) break;
      // A server that has gone gets some seconds to come back.
      const absl::Time until = absl::Now() + absl::Seconds((1 << (blind - 1)) - 1);
      while (absl::Now() < until && !context_.closing) absl::SleepFor(absl::Milliseconds(50));
    }
    return Result();
  }

 private:
  static bool IsFailure(const absl::Status& status) {
    return !status.ok() && !absl::IsUnavailable(status);
  }

  int64_t Count(bool (*test)(const absl::Status&)) const {
    return std::ranges::count_if(
        episodes_, [&](const auto& episode) { return episode && test(episode->status()); });
  }

  void InParallel(const std::function<void(Episode&)>& work) {
    std::vector<std::jthread> threads;
    threads.reserve(playing_.size());
    for (Episode* episode : playing_) threads.emplace_back([&work, episode] { work(*episode); });
  }

  absl::StatusOr<v1::PlayRequest::Reset> NewReset(bool again) const {
    const v1::Prompt& row = assignment_.prompt();
    ASSIGN_OR_RETURN(Json columns, ParseJson(row.columns_json()));
    ASSIGN_OR_RETURN(const Json prompt, ParseJson(row.prompt_column_json()));
    columns.update(prompt);
    v1::PlayRequest::Reset reset;
    reset.set_row(row.row());
    reset.set_columns_json(DumpJson(columns));
    for (const v1::PromptImage& image : row.images()) reset.add_images(image.data());
    reset.set_group(Checksum(RandomHex(16)));
    reset.set_again(again);
    return reset;
  }

  absl::Status ShareThePrompt() {
    std::vector<TurnSampler*> samplers;
    const v1::Prompt* first = nullptr;
    int length = INT_MAX;
    for (Episode* episode : playing_) {
      if (episode->first_input() == nullptr) continue;
      if (first == nullptr) first = episode->first_input();
      length = std::min(length, SharedLength(*first, *episode->first_input()));
      samplers.push_back(&episode->sampler());
    }
    if (first == nullptr || length == 0) return absl::OkStatus();
    return TurnSampler::Share(samplers, Slice(*first, 0, length));
  }

  absl::Status Attempt(bool again) {
    playing_.clear();
    for (int index = 0; index < std::ssize(episodes_); ++index) {
      if (episodes_[index] && IsFailure(episodes_[index]->status())) continue;
      episodes_[index] = std::make_unique<Episode>(context_, assignment_, index);
      playing_.push_back(episodes_[index].get());
    }
    ASSIGN_OR_RETURN(const v1::PlayRequest::Reset reset, NewReset(again));
    InParallel([&](Episode& episode) { episode.Start(reset); });
    RETURN_IF_ERROR(ShareThePrompt());
    InParallel(&Episode::Play);
    // The rewards come first, while the environments are there to be read.
    RETURN_IF_ERROR(Score(reset.group()));
    InParallel([](Episode& episode) {
      episode.Finish();
      episode.Close();
    });
    for (const Episode* episode : playing_) {
      if (absl::IsFailedPrecondition(episode->status())) return episode->status();
    }
    return context_.closing ? absl::CancelledError("the run has ended") : absl::OkStatus();
  }

  absl::Status Score(uint64_t group) {
    std::vector<ScoredText> texts;
    scored_.clear();
    outcomes_.assign(context_.spec.rewards_size(), {});
    for (const Episode* episode : playing_) {
      if (!episode->status().ok()) continue;
      scored_.push_back(texts.emplace_back(episode->ForRewards()).sample);
    }
    if (texts.empty()) return absl::OkStatus();
    const auto promise = std::make_shared<std::promise<std::vector<v1::RewardOutcome>>>();
    scorer_.Score(
        std::make_shared<const v1::Prompt>(assignment_.prompt()), std::move(texts),
        [promise](std::vector<v1::RewardOutcome> outcomes) {
          promise->set_value(std::move(outcomes));
        },
        assignment_.step(), assignment_.sampling().max_tokens(), group);
    ASSIGN_OR_RETURN(outcomes_, context_.Await(promise->get_future()));
    return absl::OkStatus();
  }

  // With a score for each episode. One that has failed has failed every reward.
  v1::RewardOutcome OutcomeOf(int reward) const {
    v1::RewardOutcome outcome = outcomes_[reward];
    outcome.clear_scores();
    double lowest = 0;
    for (const auto& episode : episodes_) lowest = std::min(lowest, episode->reward().value_or(0));
    for (int index = 0; index < std::ssize(episodes_); ++index) {
      const Episode& episode = *episodes_[index];
      v1::RewardScore& score = *outcome.add_scores();
      if (!episode.status().ok()) {
        score.set_failed(true);
        outcome.set_error(ToValidUtf8(episode.status().message()));
        if (absl::IsUnavailable(episode.status())) outcome.set_down(true);
      } else if (!context_.spec.rewards(reward).has_episode()) {
        score = outcomes_[reward].scores(
            static_cast<int>(std::ranges::find(scored_, index) - scored_.begin()));
      } else if (episode.reward() || episode.was_stopped()) {
        score.set_value(episode.reward().value_or(lowest));
      }
    }
    return outcome;
  }

  absl::StatusOr<v1::Group> Result() const {
    const v1::Prompt* first = nullptr;
    int shared = INT_MAX;
    for (const auto& episode : episodes_) {
      if (first == nullptr) first = episode->transcript().any_path();
      if (first != nullptr) episode->transcript().LimitToShared(*first, shared);
    }
    if (shared == 0) {
      return InputError("the episodes of row ", assignment_.prompt().row(),
                        " do not start with the same token. ",
                        "Use a chat template that starts every conversation alike.");
    }
    v1::Group group;
    group.set_id(assignment_.id());
    *group.mutable_shared() = first == nullptr ? v1::Prompt() : Slice(*first, 0, shared);
    for (const auto& episode : episodes_)
      *group.add_samples() = episode->Export(shared, *group.mutable_routing());
    for (int reward = 0; reward < context_.spec.rewards_size(); ++reward)
      *group.add_rewards() = OutcomeOf(reward);
    return group;
  }

  EpisodeContext& context_;
  Scorer& scorer_;
  const v1::Assignment& assignment_;
  std::vector<std::unique_ptr<Episode>> episodes_;
  // Of the last attempt.
  std::vector<Episode*> playing_;
  std::vector<int> scored_;
  std::vector<v1::RewardOutcome> outcomes_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<EpisodeRunner>> EpisodeRunner::Create(const Model& model,
                                                                     uint64_t job,
                                                                     const v1::StartRollout& start,
                                                                     Scorer& scorer,
                                                                     PostToEngine post, Done done) {
  const v1::JobSpec& spec = start.spec();
  ASSIGN_OR_RETURN(const PromptBuilder builder,
                   PromptBuilder::Create(spec, 0, model.folder, {}, start.start_time()));
  std::unique_ptr<EpisodeContext> context(new EpisodeContext{
      model, spec, builder, builder.call_syntax(), ParseJson(spec.tool_schemas()).value_or(Json()),
      std::move(post), Environment(spec.environment())});
  context->last_engine_group = Engine::GroupId(job, 0);
  return std::unique_ptr<EpisodeRunner>(
      new EpisodeRunner(std::move(context), scorer, std::move(done)));
}

EpisodeRunner::~EpisodeRunner() {
  context_->closing = true;
  context_->environment.Cancel();
}

absl::StatusOr<v1::Group> EpisodeRunner::PlayInTurn(int64_t serial,
                                                    const v1::Assignment& assignment) {
  const int episodes = assignment.sampling().samples();
  const int limit = context_->spec.environment().max_concurrency();
  const auto has_turn = [&] {
    mutex_.AssertHeld();
    return groups_begun_ == serial &&
           (limit == 0 || episodes_under_way_ == 0 || episodes_under_way_ + episodes <= limit);
  };
  {
    absl::MutexLock lock(&mutex_, absl::Condition(&has_turn));
    ++groups_begun_;
    episodes_under_way_ += episodes;
  }
  const absl::Cleanup leave = [&] {
    absl::MutexLock lock(&mutex_);
    episodes_under_way_ -= episodes;
  };
  if (context_->closing) return absl::CancelledError("the run has ended");
  return GroupPlay(*context_, scorer_, assignment).Run();
}

void EpisodeRunner::Play(v1::Assignment assignment) {
  absl::MutexLock lock(&mutex_);
  groups_.remove_if([](const std::future<void>& group) {
    return group.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  groups_.push_back(std::async(
      std::launch::async, [this, serial = groups_given_, assignment = std::move(assignment)] {
        absl::StatusOr<v1::Group> group = Catching([&] { return PlayInTurn(serial, assignment); });
        if (!absl::IsCancelled(group.status())) done_(std::move(group));
      }));
  ++groups_given_;
}

}  // namespace cohort
