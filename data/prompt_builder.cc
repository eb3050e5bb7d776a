#include "data/prompt_builder.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "data/as_text.h"
#include "data/image_source.h"
#include "data/readers/row_reader.h"
#include "model/config/image_processor.h"
#include "model/config/model_config.h"
#include "runtime/base/files.h"
#include "runtime/base/hash.h"
#include "runtime/base/proto_json.h"
#include "runtime/base/random.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

// A template may print what a protobuf Struct loses, so keys are sorted and whole numbers integers.
nlohmann::json TemplateArguments(nlohmann::json value) {
  if (value.is_structured()) {
    for (nlohmann::json& item : value) item = TemplateArguments(std::move(item));
  } else if (value.is_number_float()) {
    const double number = value;
    if (number == std::trunc(number) && std::abs(number) < 0x1p53)
      return static_cast<int64_t>(number);
  }
  return value;
}

// Reads or measures one image.
absl::StatusOr<ImageSize> Inspect(ImageSource& source, PromptBuilder::Images images,
                                  v1::PromptImage& image) {
  if (images == PromptBuilder::Images::kMeasure) return source.Measure();
  ASSIGN_OR_RETURN(*image.mutable_data(), source.TakeBytes());
  if (images != PromptBuilder::Images::kTrust || !HasSoundChecksums(image.data()))
    RETURN_IF_ERROR(VerifyImage(image.data()));
  return MeasureImage(image.data());
}

}  // namespace

absl::StatusOr<PromptBuilder> PromptBuilder::Create(const v1::JobSpec& spec,
                                                    int max_completion_length,
                                                    const fs::path& model_folder, PathPolicy policy,
                                                    std::time_t now) {
  ASSIGN_OR_RETURN(const ModelConfig config, LoadModelConfig(model_folder));
  PromptBuilder builder;
  ASSIGN_OR_RETURN(builder.tokenizer_, Tokenizer::Load(model_folder));
  builder.template_ = spec.has_chat_template_text()
                          ? ChatTemplate::Replace(model_folder, spec.chat_template_text())
                          : ChatTemplate::Load(model_folder);
  if (builder.template_.ok()) builder.habits_ = TemplateHabits::Of(*builder.template_);
  builder.template_name_ =
      spec.has_chat_template()
          ? "the chat template " + fs::path(spec.chat_template()).filename().string()
          : "the chat template of " + spec.model();
  builder.end_ids_ = config.end_token_ids;
  if (const auto end = builder.tokenizer_->eos_id())
    builder.end_ids_.insert(builder.end_ids_.begin(), *end);
  builder.mark_ids_ = builder.end_ids_;
  std::vector<absl::string_view> tags = {"<tool_call>", "</tool_call>"};
  for (const ThoughtMarks& marks : kThoughtMarks)
    tags.insert(tags.end(), {marks.open, marks.close});
  for (const absl::string_view tag : tags) {
    if (const auto id = builder.tokenizer_->Find(tag)) builder.mark_ids_.push_back(*id);
  }
  builder.answers_only_ = spec.assistant_only_loss() || !spec.has_assistant_only_loss();
  builder.template_arguments_ = TemplateArguments(ToJson(spec.chat_template_kwargs()));
  if (spec.has_tool_schemas()) {
    ASSIGN_OR_RETURN(builder.tools_, ParseJson(spec.tool_schemas()));
    if (builder.call_syntax() == CallSyntax::kNone) {
      return InputError(
          "the job has tools, but the chat template writes no tool call that Cohort ",
          "can read. Set chat_template to one that does, such as Qwen's or Llama 3.1's.");
    }
  }
  builder.policy_ = std::move(policy);
  builder.now_ = now;
  builder.vocab_size_ = config.vocab_size;
  builder.context_length_ = config.max_positions;
  builder.max_prompt_length_ = spec.max_prompt_length();
  builder.max_completion_length_ = max_completion_length;
  if (!config.vision) return builder;

  builder.vision_ = config.vision;
  ASSIGN_OR_RETURN(const Json processor, ReadImageProcessor(model_folder));
  builder.pixel_limits_ = config.vision->Limits(processor);
  if (spec.min_pixels() > 0) builder.pixel_limits_.least = spec.min_pixels();
  if (spec.max_pixels() > 0) builder.pixel_limits_.most = spec.max_pixels();
  for (const int32_t id : {config.vision->ids().image, config.vision->ids().video}) {
    if (!builder.tokenizer_->Has(id)) continue;
    builder.reserved_tokens_.push_back(builder.tokenizer_->Decode({&id, 1}, false));
  }
  const auto& [image, video, markers] = config.vision->ids();
  const std::array whole = {markers[0], image, markers[1]};
  if (config.vision->is_gemma() &&
      std::ranges::all_of(whole, [&](int32_t id) { return builder.tokenizer_->Has(id); })) {
    builder.image_text_ = {builder.tokenizer_->Decode({whole.data(), 1}, false),
                           "\n\n" + builder.tokenizer_->Decode(whole, false) + "\n\n"};
  }
  return builder;
}

absl::Status PromptBuilder::CheckText(absl::string_view text) const {
  if (text.size() > kMaxPromptBytes) {
    return InputError("the prompt has ", HumanBytes(text.size()), " of text, over the limit of ",
                      HumanBytes(kMaxPromptBytes));
  }
  for (const std::string& token : reserved_tokens_) {
    if (absl::StrContains(text, token)) {
      return InputError("the prompt's text has ", token,
                        ", which the model reserves for pictures. ",
                        "Remove it, and mark an image's place with <image>.");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<ChatView> PromptBuilder::ViewOf(const Example& example, const Json& messages,
                                               const std::string& divider) const {
  if (absl::IsNotFound(template_.status())) {
    return InputError(
        "the row is a chat, as any row with an image or a system prompt is, but the "
        "model has no chat template. Give text prompts, set chat_template, or use an instruct "
        "model.");
  }
  if (!template_.ok()) return InputError(template_.status().message());
  ChatView view = {*template_, habits_, template_name_, template_arguments_, now_};
  Json& arguments = view.arguments;
  if (const auto own = example.columns.find("chat_template_kwargs");
      own != example.columns.end() && own->is_object()) {
    for (auto it = own->begin(); it != own->end(); ++it) {
      if (!it->is_null()) arguments[it.key()] = KeptAsText(*it, *tokenizer_, divider);
    }
  }
  if (const Json& tools = tools_.is_null() ? example.tools : tools_; !tools.is_null()) {
    arguments.erase("tools");
    const absl::StatusOr<std::string> without = view.Render(messages, true);
    arguments["tools"] = KeptAsText(tools, *tokenizer_, divider);
    if (without.ok() && without == view.Render(messages, true)) {
      return InputError(
          "there are 'tools', but ", template_name_,
          " does not show them. Set "
          "chat_template to one that does, or describe them in a message and rename the column.");
    }
  }
  return view;
}

absl::StatusOr<std::vector<int32_t>> PromptBuilder::Encode(const std::string& text,
                                                           const std::string& divider) const {
  const std::string whole = divider.empty() ? text : absl::StrReplaceAll(text, {image_text_});
  // A template writes the begin token itself. Text may have one typed in, beside the tokenizer's.
  ASSIGN_OR_RETURN(std::vector<int32_t> ids, tokenizer_->Encode(whole, divider.empty(), divider));
  if (ids.size() >= 2 && ids[0] == tokenizer_->bos_id() && ids[1] == ids[0]) ids.erase(ids.begin());
  if (ids.empty()) return InputError("the prompt is empty");
  if (const int32_t largest = std::ranges::max(ids); largest >= vocab_size_) {
    return InputError("the prompt has token ", largest, " but the model has only ",
                      WithCommas(vocab_size_), ". Its tokenizer does not fit it.");
  }
  return ids;
}

absl::Status PromptBuilder::AddImages(const Example& example, const std::vector<int32_t>& ids,
                                      const fs::path& folder, Images images,
                                      v1::Prompt& prompt) const {
  const int64_t placeholders =
      std::ranges::count_if(ids, [this](int32_t id) { return IsPlaceholder(id); });
  if (placeholders != std::ssize(example.images)) {
    return InputError("the row has ", example.images.size(),
                      " images but the chat template placed ", placeholders,
                      ". It shows only those in user and tool messages.");
  }
  // Each image has a token at least, which bounds the number that are opened.
  if (context_length_ > 0 && placeholders > context_length_) {
    return InputError("the row has more images than the model's context has tokens");
  }
  int64_t bytes = 0;
  for (const Json& value : example.images) {
    v1::PromptImage& image = *prompt.add_images();
    std::string name = absl::StrCat("image ", prompt.images_size());
    const auto add = [&]() -> absl::Status {
      ASSIGN_OR_RETURN(ImageSource source, ImageSource::Parse(value, folder, policy_));
      if (!source.path().empty()) absl::StrAppend(&name, " (", source.path().string(), ")");
      RETURN_IF_ERROR(CheckRowSize(bytes += source.size()));
      prompt.set_key(Derive(prompt.key(), source.Key()));
      ASSIGN_OR_RETURN(const ImageSize upright, Inspect(source, images, image));
      ASSIGN_OR_RETURN(const ImageSize fitted, vision_->Fit(upright, pixel_limits_));
      image.set_width(fitted.width);
      image.set_height(fitted.height);
      image.set_bilinear(vision_->is_gemma());
      return absl::OkStatus();
    };
    if (const absl::Status status = add(); !status.ok()) return WithContext(status, name);
  }
  return absl::OkStatus();
}

void PromptBuilder::AddTokens(const std::vector<int32_t>& ids, v1::Prompt& prompt) const {
  auto image = prompt.mutable_images()->begin();
  for (const int32_t id : ids) {
    int64_t repeats = 1;
    if (IsPlaceholder(id)) {
      image->set_first_token(prompt.token_ids_size());
      repeats = Tokens(*image++);
    }
    while (repeats-- > 0) prompt.add_token_ids(id);
  }
}

int64_t PromptBuilder::Tokens(const v1::PromptImage& image) const {
  return vision_->Tokens({image.width(), image.height()});
}

absl::Status PromptBuilder::CheckLength(const char* what, const std::vector<int32_t>& ids,
                                        const v1::Prompt& prompt, int room) const {
  int64_t image_tokens = 0;
  int images = 0;
  for (const int32_t id : ids) {
    if (!IsPlaceholder(id)) continue;
    if (images == prompt.images_size()) return InputError("the chat template repeats an image");
    image_tokens += Tokens(prompt.images(images++));
  }
  const int64_t length = std::ssize(ids) - images + image_tokens;
  const bool over_limit = max_prompt_length_ > 0 && length > max_prompt_length_;
  const bool over_context = context_length_ > 0 && length + room > context_length_;
  if (!over_limit && !over_context) return absl::OkStatus();

  std::string size = absl::StrCat("the ", what, " has ", WithCommas(length), " tokens");
  if (image_tokens > 0) {
    absl::StrAppend(&size, " (", WithCommas(image_tokens), " from its image",
                    images > 1 ? "s)" : ")");
  }
  const std::string remedy =
      image_tokens > 0 ? "lower max_pixels." : absl::StrCat("shorten the ", what, ".");
  if (over_limit) {
    return InputError(size, " but max_prompt_length is ", WithCommas(max_prompt_length_),
                      ". Raise it or ", remedy);
  }
  if (room == 0) {
    return InputError(size, ", over the model's context of ", WithCommas(context_length_),
                      ". No row is cut, so ", remedy);
  }
  return InputError(size, ", which with max_completion_length of ", WithCommas(room),
                    " is over the model's context of ", WithCommas(context_length_),
                    ". Lower max_completion_length or ", remedy);
}

absl::Status PromptBuilder::AddSequence(const AnsweredTokens& tokens, v1::Prompt& prompt) const {
  RETURN_IF_ERROR(CheckLength("row", tokens.ids, prompt, /*room=*/0));
  v1::Sequence& sequence = *prompt.add_sequences();
  for (size_t index = 0; index < tokens.ids.size(); ++index) {
    const int32_t id = tokens.ids[index];
    const int place = sequence.token_ids_size();
    int64_t repeats = 1;
    if (IsPlaceholder(id)) {
      repeats = Tokens(prompt.images(sequence.image_starts_size()));
      sequence.add_image_starts(place);
    } else if (tokens.is_target[index]) {
      if (!vision_ || std::ranges::count(vision_->ids().markers, id) == 0)
        sequence.add_targets(place);
    }
    while (repeats-- > 0) sequence.add_token_ids(id);
  }
  return sequence.targets().empty() ? InputError("the row has no target to train on")
                                    : absl::OkStatus();
}

bool PromptBuilder::HasControlMarks(absl::string_view text) const {
  return std::ranges::any_of(kThoughtMarks, [&](const ThoughtMarks& marks) {
    return tokenizer_->IsControl(tokenizer_->Find(marks.close).value_or(-1)) &&
           absl::StrContains(text, marks.close);
  });
}

absl::Status PromptBuilder::AddSequences(const Example& example, Rendered rendered,
                                         v1::Prompt& prompt) const {
  const std::string& divider = rendered.divider;
  Json& messages = rendered.messages;
  const AnswerEncoder encoder = {
      *tokenizer_, end_ids_, [&](const std::string& text) { return Encode(text, divider); },
      [&](const std::string& text) { return tokenizer_->Encode(text, false, divider); }};
  std::vector<AnsweredText> texts;
  if (const std::optional<ChatView>& view = rendered.view) {
    for (Json& message : MessagesAsText(example.completion, *tokenizer_, divider))
      messages.push_back(std::move(message));
    if (view->Adapts(messages)) prompt.set_new_rule("its roles or calls");
    const AnsweredChat chat = {*view,
                               messages,
                               rendered.text,
                               example.answers,
                               example.masked,
                               !answers_only_,
                               divider + divider,
                               std::bind_front(&AnswerEncoder::SplitsAt, &encoder)};
    ASSIGN_OR_RETURN(texts, chat.Render());
  } else {
    const std::string whole = example.text + StringOf(example.completion);
    texts = {{.text = whole,
              .answers = {{example.text.size(), whole.size()}},
              .trains_all = !answers_only_}};
  }
  for (const AnsweredText& text : texts) {
    const bool has_that_prompt = text.ends_with_answer &&
                                 text.answers[0].begin == rendered.text.size() &&
                                 &text == &texts.front();
    ASSIGN_OR_RETURN(const AnsweredTokens tokens,
                     encoder.Encode(text, has_that_prompt ? &rendered.ids : nullptr));
    RETURN_IF_ERROR(AddSequence(tokens, prompt));
    if (text.is_reshaped || tokens.has_seam)
      prompt.set_new_rule(
          "its answers, which are trained after the tokens that they are sampled after");
    for (const int32_t id : std::span(tokens.ids).subspan(tokens.last_answer)) {
      const bool is_mark = tokenizer_->IsControl(id) || std::ranges::count(mark_ids_, id) > 0;
      if (is_mark && std::ranges::count(prompt.answer_marks(), id) == 0)
        prompt.add_answer_marks(id);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Prompt> PromptBuilder::Build(const Example& example, const fs::path& folder,
                                                Images images) const {
  const bool is_chat = !example.messages.is_null();
  v1::Prompt prompt;
  prompt.set_columns_json(DumpJson(example.columns));
  prompt.set_layout(example.layout);
  prompt.set_new_rule(example.new_rule);
  prompt.mutable_unread_columns()->Add(example.unread_columns.begin(),
                                       example.unread_columns.end());
  prompt.set_prompt_column_json(DumpJson(example.prompt_column));
  const bool is_answered = !example.completion.is_null();
  const std::string answer = is_answered ? DumpJson(example.completion) : "";
  RETURN_IF_ERROR(CheckText(answer));
  Rendered rendered;
  auto& [view, messages, divider, text, ids] = rendered;
  if (is_chat) {
    prompt.set_messages_json(DumpJson(example.messages));
    RETURN_IF_ERROR(CheckText(prompt.messages_json()));
    ASSIGN_OR_RETURN(divider,
                     ChooseDivider({prompt.messages_json(), prompt.columns_json(), answer}));
    messages = MessagesAsText(example.messages, *tokenizer_, divider);
    ASSIGN_OR_RETURN(ChatView made, ViewOf(example, messages, divider));
    view.emplace(std::move(made));
    if (view->Adapts(messages)) prompt.set_new_rule("its roles or calls");
    if (HasControlMarks(prompt.messages_json()) || HasControlMarks(answer))
      prompt.set_new_rule("the marks around its thoughts");
    ASSIGN_OR_RETURN(text, view->Render(messages, /*add_generation_prompt=*/true));
    RETURN_IF_ERROR(view->CheckShown(messages, /*add_generation_prompt=*/true));
  } else {
    RETURN_IF_ERROR(CheckText(example.text));
    // A document has no prompt, so it stands for itself.
    text = example.text.empty() ? StringOf(example.completion) : example.text;
  }
  ASSIGN_OR_RETURN(ids, Encode(text, divider));
  prompt.set_text(absl::StrReplaceAll(text, {{divider, ""}}));
  prompt.set_key(Checksum(prompt.text()));

  RETURN_IF_ERROR(AddImages(example, ids, folder, images, prompt));
  RETURN_IF_ERROR(CheckLength("prompt", ids, prompt, max_completion_length_));
  AddTokens(ids, prompt);
  if (is_answered) RETURN_IF_ERROR(AddSequences(example, std::move(rendered), prompt));
  return prompt;
}

absl::StatusOr<v1::Prompt> PromptBuilder::BuildTurn(const Example& example,
                                                    std::optional<Answered> after) const {
  ASSIGN_OR_RETURN(const std::string divider,
                   ChooseDivider({DumpJson(example.messages), DumpJson(example.columns),
                                  DumpJson(example.tools)}));
  Json messages = MessagesAsText(example.messages, *tokenizer_, divider);
  ASSIGN_OR_RETURN(const ChatView view, ViewOf(example, messages, divider));
  const std::string mark = divider + divider;
  if (after) messages[after->message] = {{"role", "assistant"}, {"content", mark}};
  ASSIGN_OR_RETURN(std::string text, view.Render(messages, /*add_generation_prompt=*/true));
  if (after) {
    const size_t at = text.find(mark);
    if (at == std::string::npos)
      return InputError("the chat template does not show earlier answers");
    text.erase(0, at + mark.size());
  }
  ASSIGN_OR_RETURN(std::vector<int32_t> ids, Encode(text, divider));
  const auto closing =
      std::ranges::find_if(ids, [this](int32_t id) { return tokenizer_->IsControl(id); });
  if (after && after->ended && closing != ids.end() &&
      absl::StripAsciiWhitespace(tokenizer_->Decode({ids.begin(), closing}, false)).empty()) {
    ids.erase(ids.begin(), closing + 1);
  }
  v1::Prompt prompt;
  RETURN_IF_ERROR(AddImages(example, ids, {}, Images::kLoad, prompt));
  AddTokens(ids, prompt);
  return prompt;
}

}  // namespace cohort
