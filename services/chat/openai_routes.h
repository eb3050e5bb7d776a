#pragma once

#include <string>
#include <vector>

#include "rollout/chat/chat_model.h"
#include "services/monitor/http_server.h"

namespace cohort {

// OpenAI's API for one model, which is listed as `name` and answers to any. An answer under way
// ends once `stopping` is true.
std::vector<HttpServer::Route> OpenAiRoutes(ChatModel& model, const std::string& name,
                                            const std::function<bool()>& stopping);

}  // namespace cohort
