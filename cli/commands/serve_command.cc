#include "absl/time/clock.h"
#include "cli/access_flags.h"
#include "cli/commands/trained_model.h"
#include "cli/stop_signal.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "services/chat/openai_routes.h"

namespace cohort {
namespace {

struct ServeFlags {
  TrainedModel model;
  std::string address = "127.0.0.1:8000";
  AccessFlags access;
};

absl::Status ServeModel(ServeFlags& flags) {
  ASSIGN_OR_RETURN(Address address, Address::Parse(flags.address));
  ASSIGN_OR_RETURN(const ServerAccess access, flags.access.Server(flags.address));
  RETURN_IF_ERROR(access.Check(address));
  const std::function<bool()> stop = StopOnSignal();
  ASSIGN_OR_RETURN(ChatModel* const model, flags.model.Load(stop));
  // Twice the batch, so that a probe is answered while the batch is full.
  ASSIGN_OR_RETURN(
      const auto server,
      HttpServer::Start(flags.address, access, OpenAiRoutes(*model, flags.model.name(), stop),
                        2 * ChatModel::kMostAtOnce));
  address.port = server->port();
  if (access.default_token) LogInfo("the API key is in ", DefaultTokenFile().string());
  PrintLine(absl::StrCat("serving ", flags.model.name(), " at http", access.tls() ? "s" : "", "://",
                         address.ToString(), "/v1"));
  while (!stop() && model->health().ok()) absl::SleepFor(absl::Milliseconds(50));
  return model->health();
}

}  // namespace

void DefineServe(Command& command) {
  auto& flags = command.Keep<ServeFlags>();
  flags.model.AddFlags(command);
  command.Add("--http", &flags.address, "Where to listen", {.value_name = "HOST:PORT"});
  flags.access.AddServerFlags(command);
  command.Run([&flags] { return ServeModel(flags); });
}

}  // namespace cohort
