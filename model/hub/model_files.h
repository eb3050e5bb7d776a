#pragma once

#include <array>

namespace cohort {

// The files beside a model's weights that Cohort or a server of its export reads. Only the last two
// are required. They are fetched in this order, so a snapshot that has those has all that exist.
inline constexpr std::array kModelFiles = {
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "config.json",
    "tokenizer.json",
};

}  // namespace cohort
