#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "server/generation/pictures.h"
#include "server/generation/request.h"
#include "text/chat_format.h"
#include "text/constraint.h"
#include "text/tokenizer.h"

namespace pergola::server {

// For what a request leaves out.
struct RequestDefaults : Preferences {
  std::optional<bool> thinking;
  std::string effort;
  std::string template_variables;  // JSON text of an object, or empty.
};

struct ModelSettings {
  std::string location;  // On this machine: a folder, a GGUF file or a synthetic model.
  std::string draft_location;
  std::string name;           // Empty for the checkpoint's own.
  std::string chat_template;  // Empty for the model's own.
  EngineOptions engine;
  VisionSettings vision;
  RequestDefaults defaults;
};

ModelFiles open_model_files(const ModelSettings& settings);

// What clients are told about a model. It outlives the weights.
struct ModelCard {
  std::string name;
  std::string location;
  std::string description;
  ModelConfig config;
  Plan plan;
  std::string chat_template;
  ChatFormat::Capabilities capabilities;
  SamplerSettings sampler;
  bool vision = false;
};

// A model that is ready to answer. Any number of threads may use one.
class LoadedModel {
 public:
  // A second thread reads the vocabulary while the devices start, and builds the tokenizer while the weights load.
  LoadedModel(const ModelFiles& files, const ModelSettings& settings);
  ~LoadedModel();

  const std::shared_ptr<const ModelCard>& card() const { return card_; }
  Engine& engine() const { return *engine_; }
  const Tokenizer& tokenizer() const;
  const GrammarCompiler& grammars() const;
  const std::vector<Token>& stop_tokens() const;
  const RequestDefaults& defaults() const { return defaults_; }

  // The request's conversation, with the server's defaults for what it leaves open.
  Prompt build_prompt(const GenerationRequest& request) const;
  // Throws ContextOverflow for more text than any context holds, before time is spent on counting its tokens.
  void check_text_size(size_t bytes, const std::string& field) const;
  // Those that `prompt` shows.
  std::vector<PromptPicture> prepare_pictures(const GenerationRequest& request, const Prompt& prompt) const;
  SamplerSettings sampler(const SamplingChoices& requested, bool thinking) const;

 private:
  struct Text;

  void measure_pictures(const GenerationRequest& request, Conversation& conversation) const;

  RequestDefaults defaults_;
  std::unique_ptr<Text> text_;
  std::unique_ptr<PictureReader> pictures_;  // Null without vision.
  std::unique_ptr<Engine> engine_;           // After text_, which its requests use until it is gone.
  std::shared_ptr<const ModelCard> card_;
};

}  // namespace pergola::server
