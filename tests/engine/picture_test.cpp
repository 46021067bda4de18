#include <gmock/gmock.h>

#include "backend/harness.h"
#include "core/error.h"
#include "engine/support/test_engine.h"

namespace pergola::testing {
namespace {

using ::testing::HasSubstr;
using Color = std::array<uint8_t, 3>;

constexpr Color red = {220, 30, 30};
constexpr Color blue = {30, 60, 220};

std::shared_ptr<const Image> square(Color color, int cells) {
  const int side = cells * cell_side;
  auto image = std::make_shared<Image>(ImageSize{side, side}, std::vector<uint8_t>(3 * side * side, 240));
  for (int y = side / 3; y < side - side / 3; ++y) {
    for (int x = side / 3; x < side - side / 3; ++x) std::ranges::copy(color, &image->pixels[3 * (y * side + x)]);
  }
  return image;
}

Request ask_color(const TestEngine& engine, Color color, int cells = 8) {
  std::string pads;
  for (int index = 0; index < cells * cells; ++index) pads += "<|image_pad|>";
  Request request = engine.request(question("<|vision_start|>" + pads + "<|vision_end|>What color is the square?"), 8);
  const auto first = std::ranges::find(request.prompt, engine.tokenizer().marker("<|image_pad|>"));
  request.pictures.push_back(
      {static_cast<int>(first - request.prompt.begin()), cells, cells, color[0], [=] { return square(color, cells); }});
  return request;
}

class PictureTest : public BackendTest {};

TEST_P(PictureTest, KeysTheCacheOnPicturesAndEncodesEachOnce) {
  TestEngine engine(small_options(kind()), tiny_model(), true);
  std::vector<Pending> pending;
  for (const Color color : {red, blue, red}) pending.push_back(engine.start(ask_color(engine, color)));
  for (size_t index = 0; index < pending.size(); ++index) {
    const Reply reply = pending[index].reply.get();
    EXPECT_EQ(engine.text(reply), index == 1 ? "blue" : "red") << reply.error;
  }
  Request uncached = ask_color(engine, blue);
  uncached.cache_prompt = false;
  EXPECT_EQ(engine.text(engine.run(uncached)), "blue");
  EXPECT_EQ(engine.settled_status().encoded_pictures, 2);
}

TEST_P(PictureTest, ShardsSeePictures) {
  TestEngine engine(sharded_options(kind()), tiny_model(), true);
  EXPECT_EQ(engine.text(engine.run(ask_color(engine, red))), "red");
  EXPECT_EQ(engine.text(engine.run(ask_color(engine, blue))), "blue");
}

TEST_P(PictureTest, OthersRunWhileAPictureIsUnderWayAndACancelledOneIsDropped) {
  TestEngine engine(small_options(kind()), tiny_model(), true);
  std::promise<void> started;
  std::promise<void> may_end;
  Request slow = ask_color(engine, red, 32);
  slow.pictures[0].pixels = [&, ending = may_end.get_future().share()] {
    started.set_value();
    ending.wait();
    return square(red, 32);
  };
  Pending pending = engine.start(slow);
  started.get_future().wait();
  EXPECT_EQ(engine.text(engine.run(engine.request(question("Count to 5.")))), "1, 2, 3, 4, 5");
  engine.engine().cancel(pending.id);
  may_end.set_value();
  EXPECT_EQ(pending.reply.get().reason, FinishReason::cancelled);
  EXPECT_EQ(engine.text(engine.run(ask_color(engine, blue))), "blue");
}

TEST_P(PictureTest, AFaultFailsOnlyItsOwnRequest) {
  TestEngine engine(small_options(kind()), tiny_model(), true);
  Request request = ask_color(engine, red);
  request.pictures[0].pixels = [] { return square(red, 7); };
  EXPECT_THAT(engine.run(request).error, HasSubstr("does not match"));
  request.pictures[0].pixels = []() -> std::shared_ptr<const Image> { fail("it is gone"); };
  EXPECT_EQ(engine.run(request).error, "it is gone");
  EXPECT_EQ(engine.text(engine.run(ask_color(engine, red))), "red");

  TestEngine blind(small_options(kind()));
  EXPECT_THAT(blind.run(ask_color(blind, red)).error, HasSubstr("no vision tower"));
}

ON_EVERY_BACKEND(PictureTest);

}  // namespace
}  // namespace pergola::testing
