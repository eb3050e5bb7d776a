#include "rollout/episodes/abridger.h"

#include "tests/support/testing.h"

namespace cohort {
namespace {

// A template, as the one token that it writes after the last message.
using Template = std::function<int(const Json::array_t&)>;

bool HasImage(const Json& message) { return message["content"].is_array(); }

// Compares each turn with the whole chat's rendering. Returns how many messages were rendered.
int64_t Play(int turns, const Template& last_token) {
  int64_t rendered = 0;
  const auto render = [&](const Json& messages, int answer) -> absl::StatusOr<v1::Prompt> {
    rendered += std::ssize(messages);
    v1::Prompt following;
    for (int index = answer; index < std::ssize(messages); ++index)
      following.add_token_ids(messages[index]["turn"]);
    following.add_token_ids(last_token(messages.get_ref<const Json::array_t&>()));
    return following;
  };
  Abridger abridger;
  Json messages = Json::array({{{"role", "user"}, {"content", "Go."}, {"turn", -1}}});
  std::vector<int> answers;
  for (int turn = 0; turn < turns; ++turn) {
    answers.push_back(static_cast<int>(messages.size()));
    messages.push_back({{"role", "assistant"}, {"content", ""}, {"turn", turn}});
    Json content = turn == 90 ? "/no_think" : "ok";
    if (turn % 50 == 45) content = Json::array({{{"type", "image"}, {"image", "data:"}}});
    messages.push_back({{"role", "tool"}, {"content", content}, {"turn", turn}});
    const v1::Prompt following = abridger.Following(messages, answers, render).value();
    EXPECT_THAT(following.token_ids(),
                testing::ElementsAre(turn, turn, last_token(messages.get_ref<Json::array_t&>())));
  }
  return rendered;
}

TEST(Abridger, TheRenderedMessagesGrowWithTheTurnsAndNoFaster) {
  const auto plain = [](const Json::array_t&) { return 0; };
  EXPECT_LT(Play(200, plain), 5 * Play(50, plain));
}

TEST(Abridger, ATemplateThatCountsOrRemembersGetsTheWholeChat) {
  const auto asks = [](const Json& message) { return message["content"] == "/no_think"; };
  Play(200, [](const auto& chat) { return chat.size(); });
  Play(200, [](const auto& chat) { return chat.size() / 2 % 10 == 0; });
  Play(200, [&](const auto& chat) { return std::ranges::any_of(chat, asks); });
  Play(200, [](const auto& chat) {
    return HasImage(chat.back()) ? std::ranges::count_if(chat, HasImage) : 0;
  });
}

}  // namespace
}  // namespace cohort
