#include <gmock/gmock.h>

#include "lab/soak/agreement.h"
#include "lab/soak/usage.h"

namespace pergola::lab {
namespace {

using ::testing::HasSubstr;

constexpr double tolerance = 0.5;

ReplyToken sure(Token id, double rival = -9) { return {id, 0, {0, rival}}; }
ReplyToken tied(Token id) { return {id, -0.7, {-0.7, -0.8}}; }

Answer answer(std::string text, std::vector<ReplyToken> tokens) {
  return {.content = std::move(text), .tokens = std::move(tokens)};
}

TEST(Agreement, TheSameTextFromAnotherStateIsWrong) {
  const Answer reference = answer("ab", {sure(1), sure(2)});
  const Agreement close = check_agreement(answer("ab", {sure(1), sure(2, -9.25)}), reference, tolerance);
  EXPECT_EQ(close.fault, "");
  EXPECT_EQ(close.drift, 0.25);
  EXPECT_THAT(check_agreement(answer("ab", {sure(1), sure(2, -7)}), reference, tolerance).fault, HasSubstr("token 1"));
}

TEST(Agreement, AnswersMayPartOnlyAtANearTie) {
  const Answer reference = answer("abc", {sure(1), tied(2), sure(3)});
  const auto parts = [&](const Answer& other) {
    const Agreement agreement = check_agreement(other, reference, tolerance);
    EXPECT_EQ(agreement.parted, agreement.fault.empty());
    return agreement.parted;
  };
  EXPECT_TRUE(parts(answer("axy", {sure(1), tied(7), sure(8, -2)})));
  EXPECT_TRUE(parts(answer("a", {sure(1)})));
  EXPECT_FALSE(parts(answer("xbc", {sure(7), tied(2), sure(3)})));
  EXPECT_FALSE(parts(answer("ab", {sure(1), tied(2)})));
  EXPECT_FALSE(parts(answer("garbled", reference.tokens)));
}

TEST(Agreement, WithoutScoresTheTextDecides) {
  EXPECT_EQ(check_agreement(answer("a", {}), answer("a", {sure(1)}), tolerance).fault, "");
  EXPECT_NE(check_agreement(answer("b", {}), answer("a", {sure(1)}), tolerance).fault, "");
  EXPECT_TRUE(check_agreement(answer("b", {}), answer("a", {tied(1)}), tolerance).parted);
}

TEST(Growth, FillingIsNoneAndASteadyRiseIs) {
  EXPECT_EQ(find_growth(std::vector<Usage>{{50}, {120}, {200}, {190}, {205}, {195}}), "");
  EXPECT_EQ(find_growth(std::vector<Usage>{{100}, {120}, {140}, {160}, {180}, {200}}),
            "from 160 to 200 MiB of host memory");
}

TEST(Growth, MemoryThatIsTakenShows) {
  const Usage before = read_usage();
  const std::vector<char> taken(size_t{128} << 20, 1);
  EXPECT_THAT(find_growth(std::vector{before, before, read_usage()}), HasSubstr("host memory"));
}

}  // namespace
}  // namespace pergola::lab
