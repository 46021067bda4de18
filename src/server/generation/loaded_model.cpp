#include "server/generation/loaded_model.h"

#include <spdlog/spdlog.h>

#include <future>
#include <nlohmann/json.hpp>
#include <random>

#include "core/strings.h"
#include "server/json/field.h"

namespace pergola::server {
namespace {

template <typename Value>
void overwrite(Value& target, const std::optional<Value>& choice) {
  if (choice) target = *choice;
}

// Each message, call and tool counts for more than its text, as the template works on it too.
size_t text_size(const Conversation& conversation) {
  constexpr size_t framing = 256;
  size_t bytes = conversation.response_prefix.size() + conversation.template_variables.size();
  for (const std::string& tool : conversation.tools) bytes += framing + tool.size();
  for (const Message& message : conversation.messages) {
    bytes += framing + message.reasoning.size();
    for (const Part& part : message.parts) bytes += part.image < 0 ? part.text.size() : framing;
    for (const ToolCall& call : message.tool_calls) bytes += framing + call.name.size() + call.arguments.size();
  }
  return bytes;
}

// Template variables outrank the other spellings, so the server's must give way to a request that uses those.
std::string merge_variables(const std::string& defaults, const Conversation& conversation) {
  if (defaults.empty()) return conversation.template_variables;
  Json variables = Json::parse(defaults);
  if (conversation.thinking || conversation.effort == "none") variables.erase("enable_thinking");
  if (!conversation.effort.empty()) variables.erase("reasoning_effort");
  if (!conversation.template_variables.empty()) variables.update(Json::parse(conversation.template_variables));
  return to_text(variables);
}

}  // namespace

void SamplingChoices::apply_to(SamplerSettings& settings) const {
  overwrite(settings.temperature, temperature);
  overwrite(settings.top_p, top_p);
  overwrite(settings.min_p, min_p);
  overwrite(settings.presence_penalty, presence_penalty);
  overwrite(settings.frequency_penalty, frequency_penalty);
  overwrite(settings.repetition_penalty, repetition_penalty);
  overwrite(settings.dry_multiplier, dry_multiplier);
  overwrite(settings.dry_base, dry_base);
  overwrite(settings.xtc_probability, xtc_probability);
  overwrite(settings.xtc_threshold, xtc_threshold);
  overwrite(settings.top_k, top_k);
  overwrite(settings.repetition_window, repetition_window);
  overwrite(settings.dry_allowed_length, dry_allowed_length);
  overwrite(settings.dry_window, dry_window);
  overwrite(settings.dry_breakers, dry_breakers);
  overwrite(settings.seed, seed);
  settings.top_k = std::max(settings.top_k, 0);
}

ModelFiles open_model_files(const ModelSettings& settings) {
  ModelFiles files = pergola::open_model_files(settings.location, settings.draft_location);
  open_tower(files, settings.vision);
  return files;
}

struct LoadedModel::Text {
  Text(const TextAssets& assets, const ModelConfig& config)
      : tokenizer(assets.vocabulary),
        format(tokenizer, assets),
        grammars(tokenizer, assets.stop_tokens, config.vocabulary_size),
        stop_tokens(assets.stop_tokens),
        sampling(assets.sampling) {}

  Tokenizer tokenizer;
  ChatFormat format;
  GrammarCompiler grammars;
  std::vector<Token> stop_tokens;
  SamplingDefaults sampling;
  // Indexing the vocabulary would delay the first constrained request, and the start need not wait for it.
  std::future<void> indexing = std::async(std::launch::async, [this] { grammars.prepare(); });
};

LoadedModel::LoadedModel(const ModelFiles& files, const ModelSettings& settings) : defaults_(settings.defaults) {
  const auto start = std::chrono::steady_clock::now();
  const Checkpoint& trunk = *files.trunk;
  auto reading = std::async(std::launch::async, [&] { return trunk.read_text_assets(); });
  const Plan plan = make_plan(files, probe_devices(settings.engine), settings.engine);
  const std::string name = settings.name.empty() ? trunk.name() : settings.name;
  spdlog::info("loading {} ({})\n{}", name, trunk.description(), trim(describe(plan)));
  TextAssets assets = reading.get();
  if (!settings.chat_template.empty()) assets.chat_template = settings.chat_template;
  auto building = std::async(std::launch::async, [&] { return std::make_unique<Text>(assets, trunk.config()); });
  engine_ = std::make_unique<Engine>(files, plan, settings.engine, static_cast<int>(assets.vocabulary.tokens.size()));
  text_ = building.get();

  const ChatFormat::Capabilities& capabilities = text_->format.capabilities();
  if (files.tower && capabilities.images)
    pictures_ = std::make_unique<PictureReader>(*files.tower, settings.vision.limits);
  card_ = std::make_shared<ModelCard>(ModelCard{
      .name = name,
      .location = settings.location,
      .description = trunk.description(),
      .config = trunk.config(),
      .plan = engine_->plan(),
      .chat_template = text_->format.source(),
      .capabilities = capabilities,
      .sampler = sampler({}, defaults_.thinking.value_or(capabilities.thinks_by_default)),
      .vision = pictures_ != nullptr,
  });
  spdlog::info("loaded in {:.2f} s", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}

LoadedModel::~LoadedModel() = default;

const Tokenizer& LoadedModel::tokenizer() const { return text_->tokenizer; }
const GrammarCompiler& LoadedModel::grammars() const { return text_->grammars; }
const std::vector<Token>& LoadedModel::stop_tokens() const { return text_->stop_tokens; }

void LoadedModel::check_text_size(size_t bytes, const std::string& field) const {
  constexpr size_t usual_token_bytes = 4;
  if (bytes <= max_text_bytes) return;
  throw ContextOverflow(field, static_cast<int>(std::min<size_t>(bytes / usual_token_bytes, INT32_MAX)),
                        card_->plan.context);
}

void LoadedModel::measure_pictures(const GenerationRequest& request, Conversation& conversation) const {
  if (request.pictures.empty()) return;
  if (!pictures_) return spdlog::warn("{} has no vision tower, and is told that pictures were left out", card_->name);
  // A few bytes can declare thousands of tokens, so a hopeless prompt is not built.
  constexpr int max_picture_tokens = 1 << 22;
  int total = 0;
  for (Message& message : conversation.messages) {
    for (Part& part : message.parts) {
      if (part.image < 0) continue;
      total += part.image_token_count = pictures_->token_count(request.pictures[part.image]);
      if (total > max_picture_tokens) throw ContextOverflow("messages", total, card_->plan.context);
    }
  }
}

Prompt LoadedModel::build_prompt(const GenerationRequest& request) const {
  check_text_size(text_size(request.conversation), "messages");
  Conversation conversation = request.conversation;
  conversation.template_variables = merge_variables(defaults_.template_variables, conversation);
  const bool turned_on = conversation.thinking.value_or(false);
  if (!conversation.thinking && conversation.effort != "none") {
    conversation.thinking = defaults_.thinking ? defaults_.thinking : request.thinking_by_default;
  }
  if (conversation.effort.empty() && !(turned_on && defaults_.effort == "none")) conversation.effort = defaults_.effort;
  measure_pictures(request, conversation);
  Prompt prompt = text_->format.build_prompt(conversation);
  prompt.reply.separate_reasoning = request.separate_reasoning.value_or(defaults_.separate_reasoning.value_or(true));
  return prompt;
}

std::vector<PromptPicture> LoadedModel::prepare_pictures(const GenerationRequest& request, const Prompt& prompt) const {
  std::vector<PromptPicture> prepared;
  for (const ImageSpan& span : prompt.images)
    prepared.push_back(pictures_->prepare(request.pictures[span.image], span.offset));
  return prepared;
}

SamplerSettings LoadedModel::sampler(const SamplingChoices& requested, bool thinking) const {
  const SamplingDefaults& own = text_->sampling;
  thread_local std::random_device random;
  SamplerSettings settings{.temperature = 1, .seed = random_bits(random(), random())};
  if (!own.temperature && !own.top_p && !own.top_k) {
    // The files are silent: these are what Qwen advises. Its penalty would surprise someone who chose a temperature.
    const bool penalised =
        !thinking && text_->format.capabilities().thinking && !requested.temperature && !defaults_.sampling.temperature;
    settings.temperature = thinking ? 0.6F : 0.7F;
    settings.top_p = thinking ? 0.95F : 0.8F;
    settings.top_k = 20;
    settings.presence_penalty = penalised ? 1.5F : 0;
  }
  const SamplingChoices from_files{.temperature = own.temperature,
                                   .top_p = own.top_p,
                                   .min_p = own.min_p,
                                   .presence_penalty = own.presence_penalty,
                                   .repetition_penalty = own.repetition_penalty,
                                   .top_k = own.top_k};
  for (const SamplingChoices* choices : {&from_files, &defaults_.sampling, &requested}) choices->apply_to(settings);
  return settings;
}

}  // namespace pergola::server
