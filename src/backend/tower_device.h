#pragma once

#include <algorithm>
#include <span>

#include "backend/device.h"
#include "core/image.h"
#include "formats/tower.h"

namespace pergola {

// A back end's side of the vision tower. It shares the back end's queue and thread.
//
// As in a step, rows flow through the fp32 *residual*, an *operand* and *products*. A row is a patch, except in the
// merger, where it is a cell. Ops work on the selected patches, with the matrices of the part that was entered.
class TowerDevice {
 public:
  virtual ~TowerDevice() = default;

  // Takes the parts in order, all before the first picture.
  virtual void load(size_t part) = 0;

  // Its sides are whole cells, and it must stay as it is until the embedding has run.
  virtual void begin(const Image& image) = 0;
  // Returns the most patches that may be selected at once: a multiple of patch_granule.
  virtual int enter(size_t part) = 0;
  // `first` is a multiple of patch_granule.
  virtual void select(int first, int count) = 0;

  // operand = pixel / 127.5 - 1; residual = the grid of positions, sampled bilinearly.
  virtual void embed() = 0;
  // products = the input matrices times LayerNorm(residual).
  virtual void project_inputs() = 0;
  // Keeps the products as queries, keys and values, the first two turned by their patch's place.
  virtual void keep_heads() = 0;
  // operand = attention over the whole picture, whose heads must all be kept by now.
  virtual void attend() = 0;
  // operand = GELU(product): the exact one in the merger, and otherwise the one by tanh.
  virtual void activate() = 0;
  // residual += the output matrix times the operand.
  virtual void add_output() = 0;
  // Waits, and gives the output matrix times the operand, as [row][output].
  virtual void emit_output(std::span<float> rows) = 0;

  // Returns when the ops so far are done.
  virtual void wait() = 0;
  // The tower may be using the memory of steps, so call this before one. The next `enter` goes on with the picture.
  virtual void make_way() = 0;
  // Whether a step may also come in the middle of a part.
  virtual bool pauses_within_parts() const = 0;
};

inline constexpr int patch_granule = 256;

// For WorkspaceShape::tower_bytes, with pictures of up to `max_tokens`. A pure function.
size_t tower_bytes(DeviceKind kind, const TowerWeights& tower, int max_tokens);

// A picture's patches are numbered cell by cell, and both cells and their patches row by row.
struct PatchGrid {
  int rows = 0;
  int columns = 0;

  static constexpr PatchGrid of(ImageSize size) { return {size.height / patch_side, size.width / patch_side}; }

  constexpr int count() const { return rows * columns; }
  constexpr int row(int patch) const { return patch / (2 * columns) * 2 + patch / 2 % 2; }
  constexpr int column(int patch) const { return patch % (2 * columns) / cell_patches * 2 + patch % 2; }

  // Where value `index` of a patch lies in Image::pixels.
  constexpr size_t pixel_offset(int patch, int index) const {
    constexpr int line = 3 * patch_side;
    return (static_cast<size_t>(row(patch) * patch_side + index / line) * columns + column(patch)) * line +
           index % line;
  }

  struct Tap {
    int place;
    float weight;
  };

  // One of the four places of the learned grid that make up a patch's position.
  constexpr Tap position_tap(int patch, int corner) const {
    const Tap y = axis_tap(row(patch), rows, corner / 2);
    const Tap x = axis_tap(column(patch), columns, corner % 2);
    return {y.place * position_side + x.place, y.weight * x.weight};
  }

  // Dimensions j and j + head_size / 2 turn by this times rotary_base^(-(j % quarter) / quarter), where a quarter is of
  // the head size.
  constexpr int rotary_position(int patch, int j, int quarter) const {
    return j < quarter ? row(patch) : column(patch);
  }
  static constexpr float rotary_base = 10000;

 private:
  static constexpr Tap axis_tap(int index, int length, int upper) {
    const int scaled = index * (position_side - 1);
    const float share = static_cast<float>(scaled % (length - 1)) / static_cast<float>(length - 1);
    return {std::min(scaled / (length - 1) + upper, position_side - 1), upper != 0 ? share : 1 - share};
  }
};

// The tanh form of GELU is x * sigmoid(x * (a + b x^2)).
inline constexpr float gelu_linear = 1.5957691216F;
inline constexpr float gelu_cubic = 0.0713548163F;

}  // namespace pergola
