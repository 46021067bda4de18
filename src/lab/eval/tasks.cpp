#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "core/strings.h"
#include "lab/dice.h"
#include "lab/eval/trial.h"
#include "lab/texts.h"

namespace pergola::lab {
namespace {

using Words = std::vector<std::string>;
using Pairs = std::vector<std::pair<std::string, std::string>>;

constexpr std::string_view closing = " End your reply with a line that starts with \"Answer:\".";

const Words names{"Ada", "Bruno", "Chen", "Dalia", "Emil", "Farah", "Goran", "Hana", "Ivo", "Jun", "Kofi", "Lena"};
const Words weekdays{"Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"};
const Pairs capitals{
    {"Australia", "Canberra"}, {"Canada", "Ottawa"},    {"Turkey", "Ankara"},    {"Morocco", "Rabat"},
    {"Nigeria", "Abuja"},      {"Vietnam", "Hanoi"},    {"Peru", "Lima"},        {"Kenya", "Nairobi"},
    {"Norway", "Oslo"},        {"Portugal", "Lisbon"},  {"Hungary", "Budapest"}, {"Ghana", "Accra"},
    {"Ecuador", "Quito"},      {"Croatia", "Zagreb"},   {"Nepal", "Kathmandu"},  {"Uruguay", "Montevideo"},
    {"Latvia", "Riga"},        {"Senegal", "Dakar"},    {"Jordan", "Amman"},     {"Slovenia", "Ljubljana"},
    {"Pakistan", "Islamabad"}, {"Finland", "Helsinki"}, {"Zambia", "Lusaka"},    {"New Zealand", "Wellington"}};
const Pairs elements{{"W", "tungsten"},   {"K", "potassium"},   {"Pb", "lead"},     {"Sn", "tin"},
                     {"Sb", "antimony"},  {"Hg", "mercury"},    {"Ag", "silver"},   {"Na", "sodium"},
                     {"Fe", "iron"},      {"Mn", "manganese"},  {"Se", "selenium"}, {"Rb", "rubidium"},
                     {"Pd", "palladium"}, {"Mo", "molybdenum"}, {"Bi", "bismuth"},  {"Sr", "strontium"}};
const Pairs authors{{"Moby-Dick", "Melville"},     {"Frankenstein", "Shelley"},   {"Don Quixote", "Cervantes"},
                    {"Madame Bovary", "Flaubert"}, {"Anna Karenina", "Tolstoy"},  {"Things Fall Apart", "Achebe"},
                    {"Mrs Dalloway", "Woolf"},     {"Dracula", "Stoker"},         {"Pride and Prejudice", "Austen"},
                    {"Bleak House", "Dickens"},    {"Brave New World", "Huxley"}, {"Heart of Darkness", "Conrad"}};

Trial number_trial(std::string question, int64_t number) {
  return {.prompt = question.append(closing),
          .expected = std::to_string(number),
          .check = [number](const Answer& answer) { return ends_with_number(answer.content, number); }};
}

Trial choice_trial(std::string question, const std::string& right, const Words& choices) {
  return {.prompt = question.append(closing), .expected = right, .check = [=](const Answer& answer) {
            return ends_with_choice(answer.content, right, choices);
          }};
}

Trial arithmetic(Dice& dice, int index) {
  const int64_t large = dice.between(1000, 99999);
  const int64_t middle = dice.between(101, 999);
  const int64_t small = dice.between(12, 99);
  const int64_t digit = dice.between(3, 9);
  switch (index % 5) {
    case 0:
      return number_trial(fmt::format("What is {} + {}?", middle, small), middle + small);
    case 1:
      return number_trial(fmt::format("What is {} * {}?", middle, small), middle * small);
    case 2:
      return number_trial(fmt::format("What is ({} - {}) * {} + {}?", large, middle, digit, small),
                          (large - middle) * digit + small);
    case 3:
      return number_trial(fmt::format("What is the remainder when {} is divided by {}?", large, small), large % small);
    default:
      return number_trial(
          fmt::format("A farm packs {} crates of {} eggs. {} eggs break, and the rest go in boxes of {}. "
                      "How many boxes are full?",
                      small, middle, small + digit, digit),
          (small * middle - small - digit) / digit);
  }
}

Trial logic(Dice& dice, int index) {
  Words people = dice.shuffled(names);
  people.resize(dice.between(4, 6));
  const int last = static_cast<int>(people.size()) - 1;
  Words clues;
  if (index % 4 == 0) {
    for (int place = 0; place < last; ++place) {
      clues.push_back(dice.between(0, 1) == 0 ? fmt::format("{} finished before {}.", people[place], people[place + 1])
                                              : fmt::format("{} finished after {}.", people[place + 1], people[place]));
    }
    const int asked = dice.between(0, last);
    return choice_trial(fmt::format("{} people ran a race. {} Who finished in place {}? Give one name.", last + 1,
                                    fmt::join(dice.shuffled(clues), " "), asked + 1),
                        people[asked], people);
  }
  if (index % 4 == 1) {
    const int today = dice.between(0, 6);
    const int days = dice.between(10, 400);
    return choice_trial(
        fmt::format("Today is {}. What day of the week will it be in {} days? Give one word.", weekdays[today], days),
        weekdays[(today + days) % 7], weekdays);
  }
  int holder = dice.between(0, last);
  if (index % 4 == 2) {
    clues.push_back(fmt::format("{} each hold a box, and a coin is in {}'s.", fmt::join(people, ", "), people[holder]));
    for (int swap = 0; swap < 5; ++swap) {
      const int first = swap % 2 == 0 ? holder : dice.between(0, last);
      const int second = (first + dice.between(1, last)) % (last + 1);
      clues.push_back(fmt::format("Then {} and {} swap boxes.", people[first], people[second]));
      holder = holder == first ? second : holder == second ? first : holder;
    }
    return choice_trial(fmt::format("{} Who has the coin now? Give one name.", fmt::join(clues, " ")), people[holder],
                        people);
  }
  bool honest = true;
  int liars = 0;
  for (int place = 1; place <= last; ++place) {
    const bool vouches = dice.between(0, 1) == 0;
    clues.push_back(
        fmt::format("{} says that {} {}.", people[place], people[place - 1], vouches ? "tells the truth" : "lies"));
    honest = honest == vouches;
    liars += honest ? 0 : 1;
  }
  return number_trial(
      fmt::format("Each person always lies or always tells the truth. {} tells the truth. {} How many of them lie? "
                  "Give the number in digits.",
                  people[0], fmt::join(clues, " ")),
      liars);
}

// Empty once all have been asked.
Trial fact(uint64_t seed, int index) {
  std::vector<Trial> all;
  const auto add = [&](const Pairs& table, fmt::format_string<const std::string&> question) {
    Words choices;
    for (const auto& pair : table) choices.push_back(pair.second);
    for (const auto& [subject, right] : table)
      all.push_back(choice_trial(fmt::format(question, subject), right, choices));
  };
  add(capitals, "What is the capital of {}?");
  add(elements, "What is the name of the chemical element with the symbol {}?");
  add(authors, "Who wrote the novel {}?");
  return index < std::ssize(all) ? Dice(seed, 0).shuffled(all)[index] : Trial();
}

Trial json_task(Dice& dice, int index) {
  const Words people = dice.shuffled(names);
  const std::string& city = dice.pick(capitals).second;
  const int age = dice.between(18, 80);
  std::string question;
  Json expected;
  if (index % 3 == 0) {
    const bool member = dice.between(0, 1) == 0;
    question =
        fmt::format(R"({} lives in {}, is {} years old and is {} member. Give this as an object with the keys "name", )"
                    R"("city", "age" (a number) and "member" (a boolean).)",
                    people[0], city, age, member ? "a" : "not a");
    expected = {{"name", people[0]}, {"city", city}, {"age", age}, {"member", member}};
  } else if (index % 3 == 1) {
    Json scores;
    expected = Json::array();
    for (int place = 0; place < 6; ++place) {
      const int score = place == age % 6 ? 75 : dice.between(1, 99);
      scores[people[place]] = score;
      if (score > 50) expected.push_back(people[place]);
    }
    question =
        fmt::format("Give an array of the names whose scores are above 50, in the order of {}.", to_text(scores));
  } else {
    expected = {{"owner", {{"name", people[0]}, {"age", age}}}, {"guests", {people[1], people[2]}}, {"city", city}};
    question = fmt::format("In {}, raise the owner's age by 1, add {} at the end of the guests and remove the city.",
                           to_text(expected), people[3]);
    expected["owner"]["age"] = age + 1;
    expected["guests"].push_back(people[3]);
    expected.erase("city");
  }
  const std::string text = to_text(expected);
  return {.prompt = question + " Reply with JSON only.", .expected = text, .check = [text](const Answer& answer) {
            return same_json(code_of(answer.content), text);
          }};
}

Trial tool_task(Dice& dice, int index) {
  const Json text{{"type", "string"}};
  const Json number{{"type", "integer"}};
  const Json weather = function_tool("get_weather", "Get the weather in a city", {{"city", text}});
  const Json booking = function_tool("book_table", "Book a table",
                                     {{"name", text}, {"guests", number}, {"outside", {{"type", "boolean"}}}});
  const Json reading = function_tool("read_file", "Read lines of a file",
                                     {{"path", text}, {"first_line", number}, {"last_line", number}});
  const Pairs places = dice.shuffled(capitals);
  const std::string& name = dice.pick(names);
  const int count = dice.between(2, 12);
  const int line = dice.between(10, 900);
  const std::string path = fmt::format("src/{}_{}.py", lower_case(name), count);

  Trial trial{.tools = to_text(index % 4 < 2 ? Json::array({weather}) : Json::array({weather, booking, reading}))};
  std::vector<ToolCall> calls;
  if (index % 4 < 2) {
    Words cities;
    for (int place = 0; place <= index % 4; ++place) {
      calls.push_back({"get_weather", to_text({{"city", cities.emplace_back(places[place].second)}})});
    }
    trial.prompt = fmt::format("What is the weather in {}?", fmt::join(cities, " and "));
  } else if (index % 4 == 2) {
    trial.prompt = fmt::format("Book a table for {} guests, {}, in the name of {}.", count,
                               line % 2 == 0 ? "outside" : "inside", name);
    calls.push_back({"book_table", to_text({{"name", name}, {"guests", count}, {"outside", line % 2 == 0}})});
  } else {
    trial.prompt = fmt::format("Show me lines {} to {} of {}", line, line + count, path);
    calls.push_back({"read_file", to_text({{"path", path}, {"first_line", line}, {"last_line", line + count}})});
  }
  for (const ToolCall& call : calls) trial.expected += call.name + call.arguments;
  trial.check = [calls](const Answer& answer) {
    const auto is_made = [&](const ToolCall& wanted) {
      return std::ranges::any_of(answer.calls, [&](const ToolCall& made) {
        return made.name == wanted.name && same_json(made.arguments, wanted.arguments);
      });
    };
    return answer.calls.size() == calls.size() && std::ranges::all_of(calls, is_made);
  };
  return trial;
}

}  // namespace

std::vector<Trial> make_tasks(const std::vector<std::string_view>& groups, int count, uint64_t seed) {
  std::vector<Trial> trials;
  for (const std::string_view group : groups) {
    const auto kind = std::ranges::find(task_groups, group) - task_groups.begin();
    for (int index = 0; index < count; ++index) {
      Dice dice(random_bits(seed, kind), index);
      Trial trial = group == "arithmetic" ? arithmetic(dice, index)
                    : group == "logic"    ? logic(dice, index)
                    : group == "facts"    ? fact(seed, index)
                    : group == "json"     ? json_task(dice, index)
                                          : tool_task(dice, index);
      // A repeat would narrow the interval for nothing.
      const auto is_same = [&](const Trial& other) { return other.prompt == trial.prompt; };
      if (trial.prompt.empty() || std::ranges::any_of(trials, is_same)) continue;
      trial.group = group;
      trial.name = fmt::format("{} {}", group, index + 1);
      trials.push_back(std::move(trial));
    }
  }
  return trials;
}

std::vector<Trial> make_loop_trials(int count, uint64_t seed) {
  const Words manners{"", " Tell it in the first person.", " Tell it through letters.", " Begin at the end."};
  const auto check = [](const Answer& answer) {
    return !answer.stopped_for_loop && !measure_repetition(answer.content).is_loop() &&
           !measure_repetition(answer.reasoning).is_loop();
  };
  std::vector<Trial> trials;
  for (int index = 0; index < count; ++index) {
    // Prose only: good code repeats itself.
    const int variant = static_cast<int>((seed + index) % max_loop_trials);
    trials.push_back({.name = fmt::format("story {}", index + 1),
                      .prompt = workload_prompt(Workload::prose, variant) + manners[variant / 8],
                      .check = check});
  }
  return trials;
}

Trial make_needle(size_t characters, int length, int depth, uint64_t seed) {
  const int code = Dice(random_bits(seed, length), depth).between(100000, 999999);
  std::string text = source_filler(characters, seed);
  const size_t gap = text.rfind("\n\n", text.size() * depth / 100);
  text.insert(gap == text.npos ? 0 : gap + 2, fmt::format("The secret code is {}.\n", code));
  return {
      .group = std::to_string(length),
      .name = fmt::format("{} at {}%", length, depth),
      .prompt = text + "What is the secret code?",
      .expected = std::to_string(code),
      .check = [code](const Answer& answer) { return answer.content.find(std::to_string(code)) != std::string::npos; },
      .length = length,
      .depth = depth};
}

}  // namespace pergola::lab
