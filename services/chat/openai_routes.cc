#include "services/chat/openai_routes.h"

#include <ctime>

#include "rollout/chat/openai_reply.h"
#include "runtime/base/hash.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

using WriteBody = std::function<bool(absl::string_view)>;

HttpServer::Reply AsReply(OpenAiBody body) {
  return {body.status, std::move(body.content_type), std::move(body.text)};
}

struct Completer {
  HttpServer::Reply operator()(const HttpServer::Post& post) const {
    const absl::StatusOr<OpenAiRequest> request = ParseOpenAiRequest(post.body, is_chat);
    const absl::StatusOr<ChatModel::Pending> pending =
        request.ok() ? Catching([&] { return model.Accept(*request); }) : request.status();
    if (!pending.ok()) return AsReply(OpenAiError(InputError(pending.status().message())));
    OpenAiReply reply(*request, name, RandomHex(12));
    const auto is_wanted = [stopping = stopping, has_left = post.has_left] {
      return !stopping() && !has_left();
    };
    if (!request->stream) {
      const auto answer =
          Catching([&] { return (*pending)([&](const ModelAnswer&) { return is_wanted(); }); });
      return AsReply(answer.ok() ? reply.Whole(*answer) : OpenAiError(answer.status()));
    }
    const auto stream = [reply, is_wanted, pending = *pending](const WriteBody& write) mutable {
      const auto on_progress = [&](const ModelAnswer& settled) {
        return is_wanted() && write(reply.Progress(settled));
      };
      const auto answer = Catching([&] { return pending(on_progress); });
      write(answer.ok() ? reply.End(*answer) : OpenAiReply::Failure(answer.status()));
    };
    return {.content_type = OpenAiReply::kEventsType, .stream = stream};
  }

  ChatModel& model;
  std::string name;
  std::function<bool()> stopping;
  bool is_chat;
};

}  // namespace

std::vector<HttpServer::Route> OpenAiRoutes(ChatModel& model, const std::string& name,
                                            const std::function<bool()>& stopping) {
  const Json listed = {
      {"id", name}, {"object", "model"}, {"created", std::time(nullptr)}, {"owned_by", "cohort"}};
  const std::string models = DumpJson({{"object", "list"}, {"data", Json::array({listed})}});
  return {
      {"/healthz", true, [](const auto&) { return HttpServer::Reply{200, "text/plain", "ok\n"}; }},
      {"/v1/models", false, [models](const auto&) { return AsReply({.text = models}); }},
      {.path = "/v1/chat/completions", .post = Completer{model, name, stopping, /*is_chat=*/true}},
      {.path = "/v1/completions", .post = Completer{model, name, stopping, /*is_chat=*/false}},
  };
}

}  // namespace cohort
