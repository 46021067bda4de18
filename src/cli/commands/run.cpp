#include <editline/readline.h>
#include <spdlog/spdlog.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <clocale>
#include <csignal>
#include <cstdlib>
#include <semaphore>

#include "cli/command.h"
#include "cli/options/model_options.h"
#include "core/installation.h"
#include "core/mapped_file.h"
#include "core/strings.h"
#include "server/generation/generation.h"

namespace pergola {
namespace {

using server::Block;

struct RunSettings {
  server::ModelSettings model;
  std::string system;
  std::optional<std::string> prompt;
  std::string file_text;
  std::vector<server::Picture> pictures;
};

volatile std::sig_atomic_t interrupted = 0;

// In a terminal, control characters that a model writes must not become commands.
void print_text(std::FILE* stream, std::string text, bool faint = false) {
  if (isatty(fileno(stream)) != 0) {
    std::erase_if(text, [](unsigned char byte) { return byte < ' ' && byte != '\n' && byte != '\t'; });
    if (faint) text = "\x1b[2m" + text + "\x1b[0m";
  }
  std::fwrite(text.data(), 1, text.size(), stream);
  std::fflush(stream);
}

// The answer goes to standard output, and thinking to standard error.
void print_change(const Block& block, const server::Change& change) {
  const bool thinking = block.kind == Block::Kind::reasoning;
  const char* ending = thinking ? "\n\n" : block.text.ends_with('\n') ? "" : "\n";
  print_text(thinking ? stderr : stdout, change.kind == server::Change::Kind::close ? ending : change.text, thinking);
}

Message answer(const server::LoadedModel& model, const server::GenerationRequest& request) {
  const auto woken = std::make_shared<std::counting_semaphore<>>(0);
  server::Generation generation(model, request, [woken] { woken->release(); });
  const server::Choice& choice = generation.reply().choices.front();
  while (!generation.finished() && interrupted == 0) {
    if (!woken->try_acquire_for(std::chrono::milliseconds(50))) continue;
    for (const server::Update& update : generation.advance()) {
      for (const server::Change& change : update.changes) print_change(choice.blocks[change.block], change);
    }
  }
  if (!generation.finished()) print_text(stdout, "\n");
  if (choice.ending == server::Ending::length) spdlog::warn("the reply was cut off by the token limit or the context");
  if (choice.ending == server::Ending::loop) spdlog::warn("the reply was ended because it fell into a loop");
  if (isatty(STDERR_FILENO) != 0) {
    const double rate = server::output_tokens_per_second(choice.timings);
    print_text(stderr, fmt::format("[{} tokens, {:.1f} tok/s]\n", choice.timings.output_tokens, rate), true);
  }
  return {Role::assistant, {{choice.joined(Block::Kind::content)}}, choice.joined(Block::Kind::reasoning)};
}

// A line that ends in a backslash goes on in the next.
std::optional<std::string> read_message() {
  std::string text;
  while (true) {
    const std::unique_ptr<char, decltype(&std::free)> line(readline(text.empty() ? "> " : ". "), std::free);
    if (!line) return std::nullopt;
    add_history(line.get());
    text += line.get();
    if (!text.ends_with('\\')) return text;
    text.back() = '\n';
  }
}

// The first message shows the pictures, ahead of its words.
void add_question(server::GenerationRequest& request, const std::string& text) {
  std::vector<Message>& messages = request.conversation.messages;
  const bool is_first = messages.empty() || messages.back().role == Role::system;
  std::vector<Part>& parts = messages.emplace_back(Role::user).parts;
  for (int index = 0; is_first && index < std::ssize(request.pictures); ++index) parts.push_back({.image = index});
  parts.push_back({text});
}

void chat(const server::LoadedModel& model, const server::GenerationRequest& opening) {
  std::setlocale(LC_CTYPE, "");
  // The bundled ncurses cannot read the system's descriptions of terminals, whose folders it names otherwise.
  setenv("TERMINFO_DIRS", (installed_data_folder() / "terminfo").c_str(), 1);
  print_text(stderr, model.card()->name + ". Ctrl-C stops a reply, /clear starts again, Ctrl-D leaves.\n", true);
  server::GenerationRequest request = opening;
  std::vector<Message>& messages = request.conversation.messages;
  while (const std::optional<std::string> text = read_message()) {
    const std::string command = lower_case(trim(*text));
    if (command == "/exit" || command == "/quit") return;
    if (command == "/clear") request = opening;
    if (command == "/clear" || command.empty()) continue;
    add_question(request, *text);
    interrupted = 0;
    std::signal(SIGINT, [](int /*signal*/) { interrupted = 1; });
    try {
      messages.push_back(answer(model, request));
    } catch (const RequestError& error) {
      spdlog::error("{}", error.what());
      messages.pop_back();
    }
    std::signal(SIGINT, SIG_DFL);
  }
}

// -p, then the file; with neither, standard input unless that is a terminal.
std::optional<std::string> single_prompt(const RunSettings& settings) {
  std::string text = settings.prompt.value_or("");
  if (!settings.file_text.empty()) text += (text.empty() ? "" : "\n\n") + settings.file_text;
  if (!settings.prompt && text.empty()) {
    if (isatty(STDIN_FILENO) != 0) return std::nullopt;
    text = read_text_file("-");
  }
  if (trim(text).empty()) fail("the prompt is empty");
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

int run(RunSettings& settings) {
  if (spdlog::get_level() == spdlog::level::info) spdlog::set_level(spdlog::level::warn);
  const std::optional<std::string> prompt = single_prompt(settings);
  locate_model(settings.model);
  const server::LoadedModel model(open_model_files(settings.model), settings.model);
  if (!settings.pictures.empty() && !model.card()->vision) {
    fail("{} cannot see pictures: it has no vision tower. For a GGUF model, put its mmproj file beside it",
         model.card()->name);
  }
  server::GenerationRequest request;
  request.pictures = settings.pictures;
  if (!settings.system.empty()) request.conversation.messages.push_back({Role::system, {{settings.system}}});
  if (prompt) {
    // Reading it unasked would hang a script whose standard input is an idle pipe.
    int unread = 0;
    if (isatty(STDIN_FILENO) == 0 && ioctl(STDIN_FILENO, FIONREAD, &unread) == 0 && unread > 0) {
      spdlog::warn("standard input is not part of the prompt; add `-f -` if it should be");
    }
    add_question(request, *prompt);
    answer(model, request);
  } else {
    chat(model, request);
  }
  return 0;
}

}  // namespace

Action declare_run(Options& options) {
  const auto settings = std::make_shared<RunSettings>();
  declare_model_options(options, settings->model);
  options.group("Prompt; with none, standard input or a chat");
  options.add("--prompt,-p", "TEXT", "Answer this and leave", text_into(settings->prompt));
  options.add("--file,-f", "FILE", "Answer this file, after any --prompt; - is standard input",
              [&text = settings->file_text](const std::string& path) {
                text = read_text_file(path);
                if (text.empty()) fail("{} is empty", path);
              });
  options
      .add("--image", "FILE", "Show this picture with the first message; may be repeated",
           [&pictures = settings->pictures](const std::string& path) {
             const auto file = std::make_shared<std::string>(MappedFile(path).text());
             measure_picture(*file);  // A wrong file is refused before the model loads.
             pictures.push_back({path, file});
           })
      .list = true;
  options.add("--system-prompt,-sys,--system", "TEXT", "The system message", text_into(settings->system));
  declare_engine_options(options, settings->model.engine);
  declare_reply_options(options, settings->model);
  return [settings] { return run(*settings); };
}

}  // namespace pergola
